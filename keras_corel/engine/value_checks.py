"""Detects input values that would silently produce wrong predictions.

Checking the representations is not enough: on a CPU, TensorFlow's ReLU maps NaN to 0.
"""

import functools
from typing import cast

import numpy as np
from keras import ops, tree
from scipy import sparse

from keras_corel.backend import execution
from keras_corel.data.batches import Array, to_dense_array
from keras_corel.engine.network import Network
from keras_corel.layers.table_columns import TableColumns
from keras_corel.type_aliases import ArrayTree

_FLOAT32_MAX = float(np.finfo("float32").max)
# The next three limits were measured at the output of a Dense layer.
_MAX_REPRESENTATION_MAGNITUDE = 1e11  # Above this, gradients underflow.
MIN_TRAINING_MAGNITUDE = 1e-3  # Below this, one bias update exceeds the inputs.
MIN_SCORING_MAGNITUDE = 1e-5  # Below this, a representation is treated as a zero vector.
_LARGE_INPUT_MAGNITUDE = 1e5  # Above this, one column, such as a timestamp, can dominate.
_PROBE_SAMPLE_COUNT = 16


def check_finite(network: Network, x: ArrayTree, location: str = "") -> None:
    """Raises for NaN and infinity, except in columns where the encoder replaces them."""
    for input_index, array in enumerate(_get_float_arrays(x)):
        values = cast(sparse.csr_array, array).data if sparse.issparse(array) else array
        if not values.size or _compute_max_abs(values) <= _FLOAT32_MAX:
            continue
        for kind, mask in (("nan", np.isnan(values)), ("inf", np.abs(values) > _FLOAT32_MAX)):
            if kind == "nan" and _has_table_imputation(network):
                continue
            verified_columns = network.get_cached(("replaces", kind, input_index), set)
            for column, index in _find_first_invalid_samples(array, mask).items():
                if column in verified_columns:
                    continue
                if not encoder_replaces_non_finite(network, _take_samples(x, [index])):
                    _raise_non_finite_error(to_dense_array(array[[index]])[0], index, location)
                verified_columns.add(column)


def encoder_replaces_non_finite(network: Network, sample: ArrayTree) -> bool:
    """Whether the encoder replaces the non-finite values of `sample` before using them.

    If a later layer only masks them, some weight has a non-finite gradient.
    """
    if _has_table_imputation(network):
        return not any(np.isinf(array).any() for array in _get_float_arrays(sample))
    if not np.isfinite(network.encode(sample, checked=False)).all():
        return False
    model = network.model
    weights = [weight for weight in model.weights if "float" in weight.dtype]
    make_function = functools.partial(
        execution.make_gradient_function, lambda x: ops.sum(network.forward(x)), model, weights
    )
    gradients = network.get_cached("gradient", make_function)(sample)
    return all(np.isfinite(gradient).all() for gradient in gradients)


def _has_table_imputation(network: Network) -> bool:
    return any(isinstance(layer, TableColumns) for layer in network.model.layers[:3])


def _find_first_invalid_samples(array: Array, mask: np.ndarray) -> dict[int, int]:
    """Maps each last-axis index where `mask` is set to the first such sample's index."""
    if sparse.issparse(array):
        matrix = cast(sparse.csr_array, array)
        indices = np.searchsorted(matrix.indptr, np.flatnonzero(mask), "right") - 1
        return dict(zip(matrix.indices[mask][::-1].tolist(), indices[::-1].tolist(), strict=True))
    column_count = mask.shape[-1] if mask.ndim > 1 else 1
    cells = np.asarray(mask.reshape(len(mask), -1, column_count).any(axis=1))
    return {int(column): int(cells[:, column].argmax()) for column in np.flatnonzero(cells.any(0))}


def _raise_non_finite_error(values: np.ndarray, index: int, location: str) -> None:
    invalid = np.flatnonzero(~(np.abs(values) <= np.float64(_FLOAT32_MAX)))
    columns = f" in the columns {invalid[:5].tolist()}" if values.ndim == 1 else ""
    raise ValueError(
        f"Sample {index}{location} contains {np.ravel(values)[invalid[0]]}{columns}. Expected "
        "finite float32 numbers, with no NaN. Impute or drop such values, or use CorelClassifier, "
        "which accepts missing values."
    )


def find_empty_samples(x: ArrayTree) -> np.ndarray:
    """Returns a mask of the all-NaN samples in dense `x`, which imputation would conceal."""
    arrays = _get_float_arrays(x)
    is_empty = np.ones(len(tree.flatten(x)[0]), bool)
    for array in arrays:
        missing = np.isnan(array.reshape(len(array), -1)[:, :1]).all(axis=1)
        missing[missing] = np.isnan(array[missing]).all(axis=tuple(range(1, array.ndim)))
        is_empty &= missing
    return is_empty & bool(arrays)


def check_scale(network: Network, x: ArrayTree, min_magnitude: float) -> None:
    """Raises if `x` is so large or small that its representations are indistinguishable."""
    arrays = [array for array in _get_float_arrays(x) if not sparse.issparse(array) and array.size]
    if not arrays:
        return
    array = max(arrays, key=_compute_max_abs)
    indices = np.unique(np.linspace(0, len(array) - 1, _PROBE_SAMPLE_COUNT).astype(int))
    maximum = _compute_max_abs(array)
    median = float(np.median([_compute_max_abs(np.atleast_1d(array[i])) for i in indices]))
    is_small = 0 < median < min_magnitude and len(arrays) == len(tree.flatten(x))
    if not (is_small or maximum > _LARGE_INPUT_MAGNITUDE):
        return
    largest_index = np.abs(array).argmax() // array[0].size
    encoded = network.encode(_take_samples(x, [largest_index, *indices]), checked=False)
    if not _compute_max_abs(encoded) <= _MAX_REPRESENTATION_MAGNITUDE:
        problem = f"The largest input value is {maximum:.1e}, in sample {largest_index}"
    elif np.ptp(array[indices], axis=0).any() and _is_collapsed(
        network, encoded[1:], min_magnitude
    ):
        problem = f"A typical sample's largest value is {median:.1e}"
    else:
        return
    raise ValueError(
        f"{problem}, and the encoder cannot distinguish such samples in float32. Expected values "
        "of about 1 in every column. Scale the inputs, or use CorelClassifier, which scales them."
    )


def _is_collapsed(network: Network, encoded: np.ndarray, min_magnitude: float) -> bool:
    """Whether most representations nearly coincide, before or after projection."""
    projected = network.layer.similarity_function.project(encoded.astype("float64"))
    deviation, projected_deviation = (
        np.median(np.abs(x - np.median(x, axis=0)).max(axis=1)) for x in (encoded, projected)
    )
    return deviation < min_magnitude / 2 or projected_deviation < 1e-5 * _compute_max_abs(projected)


def _compute_max_abs(values: np.ndarray) -> float:
    """Returns the largest magnitude, or NaN, without copying `values`."""
    return float(np.maximum(-values.min(), values.max()))


def _get_float_arrays(x: ArrayTree) -> list[Array]:
    return [array for array in tree.flatten(x) if array.dtype.kind == "f"]


def _take_samples(x: ArrayTree, indices: list[int | np.integer]) -> ArrayTree:
    return tree.map_structure(lambda array: to_dense_array(array[indices]), x)
