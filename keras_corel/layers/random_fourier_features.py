"""A fixed feature map whose dot products approximate a Gaussian kernel."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_corel.checks import check_count, check_number, require_float32
from keras_corel.ops.similarity import compute_squared_norm, normalize
from keras_corel.type_aliases import Config, Tensor


@keras.saving.register_keras_serializable("keras_corel")
class RandomFourierFeatures(keras.layers.Layer):
    """Maps vectors to features whose dot product approximates `exp(-gamma * distance ** 2)`.

    Put it before `CentroidLayer(similarity="discriminant")` to make the class boundaries nonlinear.
    It has no trainable weights and does not depend on the data.

    Args:
        units: The number of features. It must be even, because each frequency gives a cosine and
            a sine.
        gamma: The kernel coefficient. A higher value gives more local class boundaries.
        normalize: Whether to scale each input to unit length first, which suits embeddings. A zero
            vector then gives zero features. Otherwise set `gamma` to about one over the total
            variance of the inputs.
        seed: The seed of the random frequencies.

    Returns:
        A layer from `(n, width)` vectors to `(n, units)` features of unit length.

    Examples:
        >>> layers = [kc.RandomFourierFeatures(256), kc.CentroidLayer(3, "discriminant")]
        >>> model = keras.Sequential([keras.Input((6,)), *layers])
        >>> kc.update_centroids(model, x, y)
        >>> kc.answer(model, x_val[:3]).label.tolist()
        [0, 1, 2]
    """

    def __init__(
        self,
        units: int = 4096,
        gamma: float = 0.6,
        normalize: bool = True,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**require_float32(kwargs))
        self.units = check_count("units", units, minimum=2)
        if self.units % 2:
            raise ValueError(f"`units` must be even. Received: {units=}")
        self.gamma = check_number("gamma", gamma, allow_zero=False)
        self.normalize = bool(normalize)
        self.seed = check_count("seed", seed, minimum=0)

    def build(self, input_shape: Sequence[int | None]) -> None:
        if len(input_shape) != 2 or input_shape[1] is None:
            raise ValueError(
                "RandomFourierFeatures expects one vector per sample, of shape (n, width). "
                f"Received shape {input_shape}. Put a Flatten or pooling layer before it."
            )
        shape = (input_shape[1], self.units // 2)
        frequencies = _draw_orthogonal_gaussian(*shape, self.seed) * (2 * self.gamma) ** 0.5
        self.frequencies = self.add_weight(
            shape,
            lambda *_, **__: ops.convert_to_tensor(frequencies, "float32"),
            trainable=False,
            name="frequencies",
        )

    def call(self, inputs: Tensor) -> Tensor:
        scale = (self.units // 2) ** -0.5
        if self.normalize:
            inputs = normalize(inputs)
            scale = scale * ops.expand_dims(compute_squared_norm(inputs), 1)  # 1, or else 0.
        angles = ops.matmul(inputs, self.frequencies)
        return ops.concatenate([ops.cos(angles), ops.sin(angles)], axis=1) * scale

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, int]:
        return (input_shape[0], self.units)

    def get_config(self) -> Config:
        names = ("units", "gamma", "normalize", "seed")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def _draw_orthogonal_gaussian(width: int, count: int, seed: int) -> np.ndarray:
    """Standard normal columns that are orthogonal in blocks, which lowers the kernel's error."""
    rng = np.random.default_rng(seed)
    block_size = min(width, count)
    gaussian = rng.standard_normal((-(-count // block_size), width, block_size), "float32")
    directions = np.hstack(list(np.linalg.qr(gaussian).Q))[:, :count]
    return directions * np.sqrt(rng.chisquare(width, count), dtype="float32")
