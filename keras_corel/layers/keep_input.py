"""The layer that concatenates input features with learned ones."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_corel.checks import check_number, require_float32
from keras_corel.ops.similarity import normalize
from keras_corel.type_aliases import Config, Tensor


@keras.saving.register_keras_serializable("keras_corel")
class KeepInput(keras.layers.Layer):
    """Concatenates `[learned, kept]` features, weighting `kept` by `share` in cosine similarity.

    Args:
        share: Weight of the kept features, in the open interval (0, 1).
        radius: Constant feature appended to `kept`, so that its norm affects the cosine. If the
            norm is informative, as in a standardised table, pass its typical value.

    Returns:
        A layer from two `(n, width)` tensors to one unit-norm vector per sample.

    Examples:
        >>> inputs = keras.Input((8,))
        >>> kc.KeepInput(0.3)([keras.layers.Dense(4)(inputs), inputs]).shape
        (None, 12)
    """

    def __init__(self, share: float = 0.5, radius: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**require_float32(kwargs))
        self.share = check_number("share", share, below=1, allow_zero=False)
        self.radius = check_number("radius", radius)

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        learned, kept = (ops.cast(part, "float32") for part in inputs)
        if self.radius:
            kept = ops.pad(kept, [[0, 0], [0, 1]], constant_values=self.radius)
        parts = [normalize(learned) * (1 - self.share) ** 0.5, normalize(kept) * self.share**0.5]
        return ops.concatenate(parts, axis=-1)

    def compute_output_shape(self, shapes: Sequence[Sequence[int]]) -> tuple[int | None, int]:
        return (shapes[0][0], shapes[0][1] + shapes[1][1] + bool(self.radius))

    def get_config(self) -> Config:
        return {**super().get_config(), "share": self.share, "radius": self.radius}
