"""`PyDataset`s that batch in-memory samples for `fit`."""

import math

import keras
import numpy as np
from keras import tree

from keras_corel.data.batches import Batch, densify_batch, slice_batch, to_dense_array
from keras_corel.type_aliases import ArrayTree, Tensor


class PlannedBatches(keras.utils.PyDataset):
    """Batches of `x` in the order passed to `plan`. Indexing is deterministic."""

    def __init__(self, x: ArrayTree, steps: int) -> None:
        super().__init__()
        self.x = x
        self.steps = steps

    def set_epoch_order(self, indices: np.ndarray, *targets: np.ndarray) -> None:
        """Sets the next epoch's sample `indices`. `targets` are labels and optional weights."""
        self._epoch_arrays = [
            array.reshape(self.steps, -1, *array.shape[1:]) for array in (indices, *targets)
        ]

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> tuple[ArrayTree, *tuple[np.ndarray, ...]]:
        indices, *targets = (array[step] for array in self._epoch_arrays)
        x = tree.map_structure(lambda array: to_keras_input(to_dense_array(array[indices])), self.x)
        return (tuple(x) if isinstance(x, list) else x, *targets)


class SequentialBatches(keras.utils.PyDataset):
    """Consecutive batches of `samples`. Sparse inputs are densified per batch."""

    def __init__(self, samples: Batch, batch_size: int) -> None:
        super().__init__()
        self.samples = samples
        self.batch_size = batch_size

    def __len__(self) -> int:
        return math.ceil(len(self.samples.labels) / self.batch_size)

    def __getitem__(self, step: int) -> tuple[ArrayTree, np.ndarray, np.ndarray]:
        start = step * self.batch_size
        batch = slice_batch(self.samples, slice(start, start + self.batch_size))
        x, labels, weights = densify_batch(batch)
        return x, labels, weights.astype("float32")


def to_keras_input(array: np.ndarray) -> np.ndarray | Tensor:
    """Converts string arrays, which Keras accepts from a `PyDataset` only as tensors."""
    if array.dtype.kind in "OSU":
        return keras.ops.convert_to_tensor(array.tolist(), "string")
    return array
