"""Converts between class statistics and the state of a layer with `similarity="discriminant"`.

Fitting, editing and cross-validating such a layer all change the statistics and then solve.
"""

import copy
import itertools
import math
from collections.abc import Iterable
from typing import Self

import numpy as np

from keras_corel.class_statistics import ClassStatistics
from keras_corel.data.batches import Batch, concatenate_batches, slice_batch
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.ops.discriminant import MIN_CLASS_WEIGHT, DiscriminantSolver
from keras_corel.ops.linear_system import Precision
from keras_corel.ops.similarity import normalize_numpy

# float32 rounds the second moment in proportion to the total weight. Less regularization than this
# share of that weight could leave the matrix indefinite.
_MIN_RELATIVE_REGULARIZATION = 2e-6
# A class added from few samples covers little of its region, so its samples leave large residuals.
# Its in-distribution score is multiplied by a power of its relative peak similarity. The exponent
# rises from 1 with the size of the fitted classes, because their residuals fall with that size.
_MAX_EXTRA_EXPONENT = 0.5
_HALF_EXPONENT_CLASS_SIZE = 50
_MAX_ADDED_CLASS_SCALE = 12.0


def normalize_features(batch: Batch) -> Batch:
    """The samples that have weight, with unit-length float32 features."""
    if not batch.weights.all():
        batch = slice_batch(batch, batch.weights > 0)
    return batch._replace(x=normalize_numpy(batch.x.astype("float32", copy=False)))


class SolvedStatistics:
    """`ClassStatistics` of unit-length features, with a solver that follows them lazily.

    Small changes are low-rank updates of the solver. Larger ones factorize the statistics again.
    """

    def __init__(
        self,
        statistics: ClassStatistics,
        regularization: float,
        solver: DiscriminantSolver | None = None,
    ) -> None:
        self.statistics = statistics
        self.regularization = regularization
        self.dtype: Precision = "float64"
        self._solver = solver
        self._pending: list[Batch] = []  # Changes that `_solver` lacks.

    @classmethod
    def make_empty(cls, num_classes: int, width: int, regularization: float) -> Self:
        solver = DiscriminantSolver.make_empty(num_classes, width, regularization)
        return cls(ClassStatistics(num_classes, width, "packed"), regularization, solver)

    @classmethod
    def from_layer(cls, layer: CentroidLayer) -> Self:
        """An independent copy of the layer's statistics."""
        assert layer.regularization is not None
        statistics = ClassStatistics(layer.num_classes, layer.width)
        statistics.scatter = "packed"
        state = layer.get_state()
        statistics.counts = state["counts"].astype("float64")
        statistics.sums = state["centroids"] * statistics.counts[:, None]
        statistics.second_moments = state["second_moment"]
        solver = layer.solver_cache.get_solver(state)
        return cls(statistics, layer.regularization, solver)

    def with_regularization(self, regularization: float, dtype: Precision = "float64") -> Self:
        """A view of the same statistics. Call it before `get_solver`, to keep the dual form."""
        view = copy.copy(self)
        view.regularization = regularization
        view.dtype = dtype
        view._pending = list(self._pending)
        if self._solver is not None and not self._solver.class_weights.any():
            view._solver = DiscriminantSolver.make_empty(
                *self.statistics.sums.shape, regularization
            )
        return view

    def add(self, batch: Batch) -> None:
        """Adds unit-length features, or subtracts them if all weights are negative."""
        self.statistics.add(*batch)
        if self._solver is None or not len(batch.labels):
            return
        self._pending.append(batch)
        rank = self._solver.system.update_rank + sum(len(part.labels) for part in self._pending)
        if 2 * rank > self.statistics.sums.shape[1]:
            self._solver = None
            self._pending = []

    def add_batches(self, batches: Iterable[Batch]) -> Self:
        for batch in batches:
            self.add(normalize_features(batch))
        return self

    def get_solver(self) -> DiscriminantSolver:
        """Raises `numpy.linalg.LinAlgError` if more was subtracted than had been added."""
        statistics = self.statistics
        minimum = _MIN_RELATIVE_REGULARIZATION * max(statistics.counts.sum(), 1)
        # A power of two changes rarely, so most edits keep the factorization.
        regularization = max(self.regularization, 2.0 ** math.ceil(math.log2(minimum)))
        if self._solver is None or self._solver.system.regularization != regularization:
            self._solver = DiscriminantSolver.from_statistics(
                statistics.counts,
                statistics.sums,
                statistics.second_moments.copy(),
                regularization,
                self.dtype,
            )
        else:  # The weights of one update must share a sign.
            for _, batches in itertools.groupby(self._pending, lambda part: part.weights.sum() > 0):
                self._solver = self._solver.update(*concatenate_batches(list(batches)))
        self._pending = []
        return self._solver

    def write_to(self, layer: CentroidLayer, is_added: np.ndarray | None = None) -> None:
        """Solves and sets the layer's state. `is_added` marks the classes added after fitting."""
        solver = self.get_solver()
        solution = solver.solve()
        is_present = self.statistics.counts > MIN_CLASS_WEIGHT
        scales = solution.inverse_peaks.copy()
        is_added = is_present & (False if is_added is None else is_added)
        if is_added.any() and (is_fitted := is_present & ~is_added).any():
            ratios = np.median(scales[is_fitted]) / scales[is_added]
            size = np.median(self.statistics.counts[is_fitted])
            exponent = 1 + _MAX_EXTRA_EXPONENT * size / (size + _HALF_EXPONENT_CLASS_SIZE)
            scales[is_added] *= (ratios**exponent).clip(1, _MAX_ADDED_CLASS_SCALE)
        counts = (self.statistics.counts * is_present).astype("float32")
        centroids = (self.statistics.compute_class_means() * is_present[:, None]).astype("float32")
        state = {
            "centroids": centroids,
            "counts": counts,
            "second_moment": self.statistics.second_moments,
            "coefficients": solution.coefficients,
            "in_distribution_scales": scales,
            "sketch": solution.probe_residuals,
        }
        layer.set_state(state)
        layer.solver_cache.set_solver(solver, state)
