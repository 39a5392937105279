"""The format 3 layers between a pretrained encoder's embeddings and the centroids.

Both map a zero vector, which is the embedding of a blank text, to a zero vector.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_corel.checks import require_float32
from keras_corel.ops.similarity import compute_dot_products, compute_squared_norm, normalize
from keras_corel.type_aliases import Config, Tensor


@keras.saving.register_keras_serializable("keras_corel")
class EvenedDirections(keras.layers.Layer):
    """Partial whitening: centers, shrinks along `axes` directions, and L2-normalizes."""

    is_closed_form = True  # As in `KernelFeatures`.

    def __init__(self, axes: int, **kwargs: Any) -> None:
        super().__init__(**require_float32(kwargs))
        self.axes = axes

    def build(self, input_shape: Sequence[int]) -> None:
        self.centre = self.add_weight(input_shape[1:], "zeros", name="centre")
        self.shrinking = self.add_weight(
            (input_shape[1], self.axes), "zeros", trainable=False, name="shrinking"
        )

    def call(self, inputs: Tensor) -> Tensor:
        centered = normalize(inputs) - self.centre
        shrinkage = compute_dot_products(ops.matmul(centered, self.shrinking), self.shrinking)
        return normalize(centered - shrinkage) * _compute_nonzero_mask(inputs)

    def compute_output_shape(self, shape: Sequence[int | None]) -> Sequence[int | None]:
        return shape

    def get_config(self) -> Config:
        return {**super().get_config(), "axes": self.axes}


@keras.saving.register_keras_serializable("keras_corel")
class KernelRegression(keras.layers.Layer):
    """RBF kernel regression on landmarks, concatenated with the input times `scale`."""

    def __init__(self, landmarks: int, outputs: int, scale: float, **kwargs: Any) -> None:
        super().__init__(**require_float32(kwargs))
        self.landmarks = landmarks
        self.outputs = outputs
        self.scale = scale

    def build(self, input_shape: Sequence[int]) -> None:
        shape = (self.landmarks, input_shape[1])
        self.points = self.add_weight(shape, "zeros", trainable=False, name="points")
        self.kernel = self.add_weight((self.landmarks, self.outputs), "zeros", name="kernel")
        self.bias = self.add_weight((self.outputs,), "zeros", name="bias")
        # The landmarks' squared norms, cached because they would dominate one-sample latency.
        self.lengths = self.add_weight(shape[:1], "zeros", trainable=False, name="lengths")

    def call(self, inputs: Tensor) -> Tensor:
        squared_norms = ops.expand_dims(compute_squared_norm(inputs), 1) + self.lengths
        features = ops.exp(2 * compute_dot_products(inputs, self.points) - squared_norms)
        outputs = (ops.matmul(features, self.kernel) + self.bias) * _compute_nonzero_mask(inputs)
        return ops.concatenate([outputs, inputs * self.scale], axis=1)

    def compute_output_shape(self, shape: Sequence[int]) -> tuple[int | None, int]:
        return (shape[0], self.outputs + shape[1])

    def get_config(self) -> Config:
        names = ("landmarks", "outputs", "scale")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def _compute_nonzero_mask(inputs: Tensor) -> Tensor:
    return ops.cast(ops.max(ops.abs(inputs), axis=1, keepdims=True) > 0, "float32")
