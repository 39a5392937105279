"""Layers that preprocess raw numeric columns, so that exported models accept raw tables."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_corel.checks import require_float32
from keras_corel.ops.input_validity import replace_nan
from keras_corel.type_aliases import Config, Tensor


@keras.saving.register_keras_serializable("keras_corel")
class TableColumns(keras.layers.Layer):
    """Selects, scales and imputes columns, and appends missing-value indicators.

    `centre`, `scale` and `fill` have one entry per `kept` column, and `fill` is already scaled.
    `flagged` holds the indices, into `kept`, of the columns that get an indicator. `limits`
    optionally holds each column's minimum and maximum scaled value.
    """

    def __init__(
        self,
        kept: ArrayLike,
        centre: ArrayLike,
        scale: ArrayLike,
        fill: ArrayLike,
        flagged: ArrayLike,
        limits: ArrayLike = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**require_float32(kwargs))
        self.kept = np.array(kept, "int32")
        self.flagged = np.array(flagged, "int32")
        self.centre = np.array(centre, "float32")
        self.scale = np.array(scale, "float32")
        self.fill = np.array(fill, "float32")
        self.limits = np.array(limits, "float32")

    def call(self, inputs: Tensor) -> Tensor:
        if len(self.kept) < inputs.shape[1]:
            inputs = ops.take(inputs, self.kept, axis=1)
        # Subtract first, which is exact even if a column's mean is large relative to its scale.
        values = ops.multiply(ops.subtract(inputs, self.centre), self.scale)
        values = replace_nan(values, self.fill)
        if len(self.limits):
            values = ops.minimum(ops.maximum(values, self.limits[0]), self.limits[1])
        if not len(self.flagged):
            return values
        flagged = ops.take(inputs, self.flagged, axis=1)
        return ops.concatenate([values, ops.cast(ops.not_equal(flagged, flagged), "float32")], 1)

    def transform_numpy(self, inputs: np.ndarray) -> np.ndarray:
        """NumPy equivalent of `call`, which needs no compilation."""
        inputs = inputs[:, self.kept]
        missing = np.isnan(inputs)
        values = np.where(missing, self.fill, (inputs - self.centre) * self.scale)
        values = values.clip(*self.limits) if len(self.limits) else values
        return np.concatenate([values, missing[:, self.flagged]], axis=1, dtype="float32")

    def compute_output_shape(self, shape: Sequence[int | None]) -> tuple[int | None, int]:
        return (shape[0], len(self.kept) + len(self.flagged))

    def get_config(self) -> Config:
        names = ("kept", "centre", "scale", "fill", "flagged", "limits")
        return {**super().get_config(), **{name: getattr(self, name).tolist() for name in names}}


@keras.saving.register_keras_serializable("keras_corel")
class Shift(keras.layers.Layer):
    """Subtracts a per-column `offset` in float64, then casts to float32, to keep precision."""

    def __init__(self, offset: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**require_float32(kwargs) | {"autocast": False})
        self.offset = np.array(offset, "float64")
        self.use_integer_arithmetic = False  # For LiteRT, which has no float64 arithmetic.

    def call(self, inputs: Tensor) -> Tensor:
        inputs = ops.cast(inputs, "float64")
        if not self.use_integer_arithmetic:
            return ops.cast(inputs - ops.convert_to_tensor(self.offset, "float64"), "float32")
        # Viewed as integers, nearby floats differ by their distance in ULPs.
        ulps = ops.view(inputs, "int64") - ops.convert_to_tensor(self.offset.view("int64"), "int64")
        exact = ops.cast(ulps, "float32") * np.spacing(self.offset).astype("float32")
        offset = self.offset.astype("float32")
        approximate = ops.cast(inputs, "float32") - offset
        return ops.where(ops.abs(approximate) < 1e-4 * np.abs(offset), exact, approximate)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, "float32")

    def get_config(self) -> Config:
        return {**super().get_config(), "offset": self.offset.tolist()}
