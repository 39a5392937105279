"""The format 3 layer that computes RBF kernel features of a table's rows."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_corel.backend.precision import use_full_precision
from keras_corel.checks import require_float32
from keras_corel.ops.similarity import compute_dot_products, compute_squared_norm
from keras_corel.type_aliases import Config, Tensor

_WEIGHT_NAMES = ("metric", "columns", "starts", "slopes", "means", "scales", "landmarks")


@keras.saving.register_keras_serializable("keras_corel")
class KernelFeatures(keras.layers.Layer):
    """Computes `exp(-distance ** 2)` to each landmark, in a projection of the inputs."""

    is_closed_form = True  # Gradient descent did not train the encoder that holds this layer.

    def __init__(self, bins: int, landmarks: int, **kwargs: Any) -> None:
        super().__init__(**require_float32(kwargs))
        self.bins = bins
        self.landmarks = landmarks

    def build(self, input_shape: Sequence[int]) -> None:
        width = input_shape[1]
        shapes = [(width, width), *[(self.bins,)] * 5, (self.landmarks, width + self.bins)]
        self.parts = [
            self.add_weight(shape, "zeros", trainable=False, name=name)
            for name, shape in zip(_WEIGHT_NAMES, shapes, strict=True)
        ]
        # The landmarks' squared norms, cached because they would dominate one-sample latency.
        self.lengths = self.add_weight((self.landmarks,), "zeros", trainable=False, name="lengths")

    def call(self, inputs: Tensor) -> Tensor:
        metric, columns, starts, slopes, means, scales, landmarks = self.parts
        binned = (ops.take(inputs, ops.cast(columns, "int32"), axis=1) - starts) * slopes
        binned = (ops.minimum(ops.maximum(binned, 0.0), 1.0) - means) * scales
        with use_full_precision(self):  # On JAX, this applies inside Keras's `predict` too.
            projected = ops.concatenate([ops.matmul(inputs, metric), binned], axis=1)
            products = compute_dot_products(projected, landmarks)
        squared_norms = ops.expand_dims(compute_squared_norm(projected), 1) + self.lengths
        return ops.exp(ops.minimum(2 * products - squared_norms, 0.0))

    def compute_output_shape(self, shape: Sequence[int | None]) -> tuple[int | None, int]:
        return (shape[0], self.landmarks)

    def get_config(self) -> Config:
        return {**super().get_config(), "bins": self.bins, "landmarks": self.landmarks}
