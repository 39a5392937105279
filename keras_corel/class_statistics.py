"""Streaming class statistics, in memory independent of the sample count.

They need no gradient, so they are accumulated on the host in float64, identically on all backends.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
from scipy import sparse

from keras_corel.ops.grouping import group_indices
from keras_corel.ops.linear_system import add_outer_products, get_packed_size

Scatter = Literal["none", "trace", "shared", "packed", "class"]
_BLOCK_SIZE = 2048  # Samples per block, so that the float64 copy fits in the CPU cache.


class ClassStatistics:
    """Weighted counts, sums and second moments of each class's samples.

    `scatter` selects the stored second moment: none, its trace, one shared matrix, that matrix in
    packed float32 form, or one matrix per class. Only "none" and "packed" support subtraction.
    """

    def __init__(self, num_classes: int, width: int, scatter: Scatter = "none") -> None:
        self.scatter = scatter
        self.counts = np.zeros(num_classes)
        self.squared_weights = np.zeros(num_classes)
        self.sums = np.zeros((num_classes, width))
        shapes = {"shared": (1, width, width), "class": (num_classes, width, width)}
        self.second_moments = np.zeros(shapes.get(scatter, (1,)))
        if scatter == "packed":
            self.second_moments = np.zeros(get_packed_size(width), "float32")

    @property
    def effective_counts(self) -> np.ndarray:
        return compute_effective_counts(self.counts, self.squared_weights)

    def add(self, samples: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        """Add a batch, or subtract it if `weights` are negative. The cost is per sample."""
        for start in range(0, len(labels), _BLOCK_SIZE):
            self._add_block(
                *(part[start : start + _BLOCK_SIZE] for part in (samples, labels, weights))
            )

    def _add_block(self, samples: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        classes, class_indices = np.unique(labels, return_inverse=True)
        membership = sparse.csc_array((weights, class_indices, np.arange(len(labels) + 1)))
        if self.scatter == "packed":
            add_outer_products(self.second_moments, samples, weights)
        samples = samples.astype("float64")
        self.sums[classes] += membership @ samples
        self.counts[classes] += np.bincount(class_indices, weights)
        self.squared_weights[classes] += np.bincount(class_indices, weights * np.abs(weights))
        if self.scatter in ("none", "packed"):
            return
        samples *= np.sqrt(weights)[:, None]
        if self.scatter == "trace":
            self.second_moments += np.einsum("ij,ij->", samples, samples)
        elif self.scatter == "shared":
            self.second_moments[0] += samples.T @ samples
        else:
            for label, indices in group_indices(labels).items():
                members = samples[indices]
                self.second_moments[label] += members.T @ members

    def rescale_weights(self, factor: float) -> None:
        """Multiply every sample weight by `factor`."""
        self.counts *= factor
        self.squared_weights *= factor**2
        self.sums *= factor
        self.second_moments *= factor

    def all_reduce(self, sum_over_processes: Callable[[np.ndarray], np.ndarray]) -> None:
        """Replace each statistic with its sum over processes."""
        for name in ("counts", "squared_weights", "sums", "second_moments"):
            setattr(self, name, sum_over_processes(getattr(self, name)))

    def compute_class_means(self, out: np.ndarray | None = None) -> np.ndarray:
        """Class means (Eq. 1). An empty class gets zeros, or keeps its value in `out`."""
        if out is None:
            out = np.zeros_like(self.sums)
        counts = self.counts[:, None]
        return np.divide(self.sums, counts, out=out, where=counts > 0)

    def compute_mean(self) -> np.ndarray:
        return self.sums.sum(axis=0) / self.counts.sum()


def compute_effective_counts(weights: np.ndarray, squared_weights: np.ndarray) -> np.ndarray:
    """Kish's effective sample size, from sums of weights and of squared weights."""
    return weights**2 / np.where(weights > 0, squared_weights, 1)
