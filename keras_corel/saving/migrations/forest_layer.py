"""The format 3 layer that evaluates an ensemble of decision trees."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_corel.checks import require_float32
from keras_corel.type_aliases import Config, Tensor


@keras.saving.register_keras_serializable("keras_corel")
class ForestVotes(keras.layers.Layer):
    """Sums the votes of the trees whose concatenated nodes its weights store."""

    def __init__(self, trees: int, nodes: int, outputs: int, depth: int, **kwargs: Any) -> None:
        super().__init__(**require_float32(kwargs))
        self.trees = trees
        self.nodes = nodes
        self.outputs = outputs
        self.depth = depth

    def build(self, input_shape: Sequence[int | None]) -> None:
        shapes = (self.trees,), (self.nodes, 3), (self.nodes, self.outputs)
        self.parts = [
            self.add_weight(shape, "zeros", trainable=False, name=name)
            for name, shape in zip(("roots", "nodes", "votes"), shapes, strict=True)
        ]

    def call(self, inputs: Tensor) -> Tensor:
        # A node is (feature, threshold, left child), and a leaf is its own child.
        roots, nodes, votes = map(ops.convert_to_tensor, self.parts)
        # Flat indexing, since `take_along_axis` would triple the size of TensorFlow's graph.
        ones = ops.ones_like(inputs[:, :1], "int32")
        flat_inputs = ops.reshape(inputs, (-1,))
        row_offsets = (ops.cumsum(ones, axis=0) - 1) * inputs.shape[1]
        indices = ones * ops.cast(roots, "int32")
        for _ in range(self.depth):
            feature, threshold, child = ops.unstack(ops.take(nodes, indices, axis=0), axis=2)
            values = ops.take(flat_inputs, row_offsets + ops.cast(feature, "int32"), axis=0)
            indices = ops.cast(child, "int32") + ops.cast(values > threshold, "int32")
        return ops.sum(ops.take(votes, indices, axis=0), axis=1)

    def compute_output_shape(self, shape: Sequence[int | None]) -> tuple[int | None, int]:
        return (shape[0], self.outputs)

    def get_config(self) -> Config:
        names = ("trees", "nodes", "outputs", "depth")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
