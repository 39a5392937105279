"""The closed-form solution of the discriminant similarity.

With unit-length features `f`, class weights `n`, class means `m` and `G = sum(outer(f, f))`:

    A = G - sum((1 - share) * n * outer(m, m)) + regularization * I
    d = f @ inverse(A) @ m        q = m @ inverse(A) @ m        similarity ~ d / sqrt(q)
    residual = regularization * inverse(A) @ f
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from keras_corel.ops.likelihood import MAX_SCORED_CLASSES, ScoredSamples
from keras_corel.ops.linear_system import LinearSystem, Precision
from keras_corel.ops.similarity import ABSENT_SCORE

# `share` is the part of a class's between-class scatter that stays in `A`. It rises with the class
# weight, because whitening along a noisy mean costs accuracy.
_MAX_BETWEEN_CLASS_SHARE = 0.2
_MIN_BETWEEN_CLASS_SHARE = 0.025
_HALF_SHARE_WEIGHT = 20
# The residual's norm is estimated from this many random directions, instead of all `width`.
SKETCH_SIZE = 256
# A smaller class weight is the rounding error of a subtraction.
MIN_CLASS_WEIGHT = 1e-4
MIN_RESIDUAL = 1e-12


class Solution(NamedTuple):
    """The arrays that score features. Those of an empty class are zero."""

    coefficients: np.ndarray  # `(num_classes, width)`. Their product with `f` is the similarity.
    inverse_peaks: np.ndarray  # One over the similarity of each class mean to its own class.
    probe_residuals: np.ndarray  # The residual of each probe, as a column.

    def compute_similarities(self, features: np.ndarray) -> np.ndarray:
        similarities = features @ self.coefficients.T
        similarities[:, self.inverse_peaks == 0] = ABSENT_SCORE
        return similarities


@dataclass(frozen=True)
class DiscriminantSolver:
    """Class statistics in solved form. Adding or subtracting samples is a low-rank update.

    The targets of `system` are the class sums, and then probe vectors. With the default random
    probes, `f @ probe_residuals` is a sketch of the residual of `f`, because `A` is symmetric.
    """

    system: LinearSystem
    class_weights: np.ndarray

    @classmethod
    def from_statistics(
        cls,
        class_weights: np.ndarray,
        sums: np.ndarray,
        second_moment: np.ndarray | None,
        regularization: float,
        dtype: Precision = "float64",
    ) -> DiscriminantSolver:
        targets = np.hstack([sums.T, _make_sketch_directions(sums.shape[1])], dtype="float32")
        system = LinearSystem.factorize(second_moment, regularization, targets, dtype)
        return cls(system, class_weights.astype("float64"))

    @classmethod
    def make_empty(cls, num_classes: int, width: int, regularization: float) -> DiscriminantSolver:
        sums = np.zeros((num_classes, width), "float32")
        return cls.from_statistics(np.zeros(num_classes), sums, None, regularization)

    def update(
        self,
        features: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray,
        solved_features: np.ndarray | None = None,
    ) -> DiscriminantSolver:
        """Adds the samples, or subtracts them if `weights` are negative."""
        system = self.system.update(features, weights, labels, solved_features)
        class_weights = self.class_weights + np.bincount(labels, weights, len(self.class_weights))
        return DiscriminantSolver(system, class_weights)

    def append_classes(self, count: int) -> DiscriminantSolver:
        """Appends `count` empty classes."""
        if not count:
            return self
        positions = [len(self.class_weights)] * count
        targets = np.insert(self.system.targets, positions, 0, axis=1)
        solution = np.insert(self.system.solution, positions, 0, axis=1)
        system = replace(self.system, targets=targets, solution=solution)
        return DiscriminantSolver(system, np.pad(self.class_weights, (0, count)))

    def solve(self) -> Solution:
        class_count = len(self.class_weights)
        present = np.flatnonzero(self.class_weights > MIN_CLASS_WEIGHT)
        weights = self.class_weights[present]
        sums = self.system.targets[:, present]
        shares = _MAX_BETWEEN_CLASS_SHARE * weights / (weights + _HALF_SHARE_WEIGHT)
        solution = self.system.update(
            sums.T,
            (shares.clip(_MIN_BETWEEN_CLASS_SHARE) - 1) / weights,
            solved_vectors=self.system.solution[:, present],
        ).solution
        directions = solution[:, present]
        q = np.einsum("dk,dk->k", sums, directions, dtype="float64") / weights**2
        peaks = np.sqrt(q.clip(1e-30))
        # `q` falls as samples are added. This factor keeps a typical peak at 1 regardless.
        # A harmonic mean, so that the large `q` of a small class has little effect on it.
        scale = np.average(peaks**-2, weights=weights) ** -0.5
        coefficients = np.zeros((class_count, len(sums)), "float32")
        coefficients[present] = (directions / (weights * peaks * scale).astype("float32")).T
        inverse_peaks = np.zeros(class_count, "float32")
        inverse_peaks[present] = scale / peaks
        residuals = (self.system.regularization * solution[:, class_count:]).astype("float32")
        return Solution(coefficients, inverse_peaks, residuals)

    def score_samples(
        self, features: np.ndarray, labels: np.ndarray, weights: np.ndarray, exclude: bool
    ) -> ScoredSamples:
        """The scores that the layer would give, for the samples of non-empty classes.

        With `exclude`, the samples are first subtracted from the statistics, exactly.
        """
        solver = self
        if exclude:
            # For a small fold, solving for its features is cheaper than updating the sketch.
            count = len(self.class_weights)
            solved = self.system.solve(features.T)
            targets = np.hstack([self.system.targets[:, :count], features.T])
            solution = np.hstack([self.system.solution[:, :count], solved])
            solver = replace(self, system=replace(self.system, targets=targets, solution=solution))
            solver = solver.update(features, labels, -weights, solved)
        result = solver.solve()
        if exclude:
            sketches = result.probe_residuals.T @ _make_sketch_directions(features.shape[1])
        else:
            sketches = features @ result.probe_residuals
        similarities = result.compute_similarities(features)
        memberships = (similarities * result.inverse_peaks).max(axis=1)
        in_distribution = memberships / (np.square(sketches).sum(axis=1) + MIN_RESIDUAL)
        classes = np.argsort(-similarities, axis=1)[:, :MAX_SCORED_CLASSES]
        top_scores = np.take_along_axis(similarities, classes, axis=1)
        target_scores = similarities[np.arange(len(labels)), labels]
        scores = (top_scores, classes, target_scores, in_distribution, labels, weights)
        return ScoredSamples(*(array[result.inverse_peaks[labels] > 0] for array in scores))

    def compute_ridge_outputs(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs of ridge regression on one-hot labels, and each sample's leverage."""
        leverages = np.einsum("nd,dn->n", features, self.system.solve(features.T))
        return features @ self.system.solution[:, : len(self.class_weights)], leverages


@functools.lru_cache(4)
def _make_sketch_directions(width: int) -> np.ndarray:
    # `RandomState`, unlike `Generator`, draws the same values in every NumPy version.
    directions = np.random.RandomState(0).standard_normal((width, SKETCH_SIZE))
    return (directions / SKETCH_SIZE**0.5).astype("float32")
