"""The layer that maps a table's columns to the space in which its kernel measures distance."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_corel.checks import require_float32
from keras_corel.type_aliases import Config, Tensor


class Metric(NamedTuple):
    """A linear map of the columns, concatenated with one scaled ramp per quantile bin.

    A ramp rises from 0 to 1 as its entry of `columns` goes from `starts` to `starts + 1 / slopes`.
    """

    projection: np.ndarray
    columns: np.ndarray
    starts: np.ndarray
    slopes: np.ndarray
    scales: np.ndarray

    def transform(self, x: np.ndarray) -> np.ndarray:
        """What `LearnedMetric` computes, in NumPy."""
        ramps = ((x[:, self.columns] - self.starts) * self.slopes).clip(0, 1)
        return np.hstack([x @ self.projection, ramps * self.scales], dtype="float32")


@keras.saving.register_keras_serializable("keras_corel")
class LearnedMetric(keras.layers.Layer):
    """Its weights are the fields of a `Metric`."""

    def __init__(self, ramp_count: int, **kwargs: Any) -> None:
        super().__init__(**require_float32(kwargs))
        self.ramp_count = ramp_count

    @classmethod
    def from_metric(cls, metric: Metric) -> LearnedMetric:
        layer = cls(len(metric.columns))
        layer.build((None, len(metric.projection)))
        layer.set_weights(metric)
        return layer

    def build(self, input_shape: Sequence[int | None]) -> None:
        shapes = [(input_shape[1],) * 2, *[(self.ramp_count,)] * 4]
        self.fields = [
            self.add_weight(shape, "zeros", trainable=False, name=name)
            for name, shape in zip(Metric._fields, shapes, strict=True)
        ]

    def call(self, inputs: Tensor) -> Tensor:
        projection, columns, starts, slopes, scales = self.fields
        ramps = (ops.take(inputs, ops.cast(columns, "int32"), axis=1) - starts) * slopes
        ramps = ops.minimum(ops.maximum(ramps, 0.0), 1.0)
        return ops.concatenate([ops.matmul(inputs, projection), ramps * scales], axis=1)

    def compute_output_shape(self, input_shape: Sequence[int]) -> tuple[int | None, int]:
        return (input_shape[0], input_shape[1] + self.ramp_count)

    def get_config(self) -> Config:
        return {**super().get_config(), "ramp_count": self.ramp_count}
