"""Per-sample input validation for served models. Some runtimes drop NaN inside the encoder."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_corel.type_aliases import Tensor

type Inputs = Sequence[Tensor] | None


def find_valid_samples(
    complete_inputs: Inputs, imputed_inputs: Inputs
) -> tuple[Tensor | None, Tensor | None]:
    """Masks of the valid samples and of the valid, non-empty ones. None if there are no inputs.

    Infinity is always invalid. NaN is valid only in `imputed_inputs`, where the encoder replaces
    it.
    """
    if not complete_inputs and not imputed_inputs:
        return None, None
    invalid_count = nonempty_count = 0.0
    # Use comparisons, because a converter may constant-fold `x * 0`.
    for x in complete_inputs or ():
        invalid_count = (
            invalid_count
            + 1
            - ops.min(_flatten_mask(ops.abs(ops.cast(x, "float32")) < np.inf), axis=1)
        )
    for x in imputed_inputs or ():
        magnitude = ops.abs(ops.cast(x, "float32"))
        invalid_count = invalid_count + ops.max(
            _flatten_mask(magnitude > np.finfo("float32").max), axis=1
        )
        nonempty_count = nonempty_count + ops.max(_flatten_mask(magnitude < np.inf), axis=1)
    valid = ops.less(invalid_count, 0.5)
    return valid, valid if complete_inputs else ops.logical_and(
        valid, ops.greater(nonempty_count, 0.5)
    )


def replace_nan(values: Tensor, fill_value: Tensor) -> Tensor:
    """LiteRT has no `isnan`, and the ONNX converter keeps NaN in any other form of `where`."""
    return ops.where(ops.not_equal(values, values), fill_value, values)


def _flatten_mask(mask: Tensor) -> Tensor:
    """Casts `mask` to float32 and flattens all axes but the batch axis."""
    mask = ops.cast(mask, "float32")
    return ops.reshape(mask, (ops.shape(mask)[0], -1))
