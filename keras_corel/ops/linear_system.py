"""A regularised least-squares system that supports low-rank updates.

Symmetric matrices are float32 vectors in LAPACK's rectangular full packed format. It halves their
size, and its routines are as fast as those for full matrices. Solving in float64 is ten times as
accurate as in float32, and half as fast.
"""

import functools
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import lapack

type Precision = Literal["float32", "float64"]


def get_packed_size(width: int) -> int:
    return width * (width + 1) // 2


def add_outer_products(packed: np.ndarray, vectors: np.ndarray, weights: np.ndarray) -> None:
    """Adds `weight * outer(vector, vector)` in place. All `weights` must have the same sign."""
    if len(vectors):
        scaled = np.multiply(vectors, np.sqrt(np.abs(weights))[:, None], dtype="float32")
        count, width = scaled.shape
        lapack.ssfrk(width, count, np.sign(weights.sum()), scaled.T, 1, packed, overwrite_c=True)


class _Update(NamedTuple):
    """One term of the Woodbury identity."""

    vectors: np.ndarray
    weights: np.ndarray
    solved_vectors: np.ndarray  # `inverse(matrix) @ vectors.T`, before this update.
    capacitance_factor: np.ndarray

    def apply(self, solution: np.ndarray) -> np.ndarray:
        """Converts a solution for the matrix before this update to one for the matrix after."""
        coefficients = linalg.cho_solve(
            (self.capacitance_factor, True), self.vectors @ solution, check_finite=False
        )
        coefficients *= np.sign(self.weights.sum())
        correction = self.solved_vectors @ coefficients.astype(self.solved_vectors.dtype)
        return np.subtract(solution, correction, out=correction)


@dataclass(frozen=True)
class LinearSystem:
    """The `solution` of `(second_moment + regularization * I) @ solution = targets`.

    It is immutable. Methods raise `LinAlgError` if the matrix is not positive definite.
    """

    regularization: float
    targets: np.ndarray
    solution: np.ndarray
    second_moment: np.ndarray | None = None  # Without `updates`. None stands for zeros.
    factor: np.ndarray | None = None
    updates: tuple[_Update, ...] = ()

    @classmethod
    def factorize(
        cls,
        second_moment: np.ndarray | None,
        regularization: float,
        targets: np.ndarray,
        dtype: Precision = "float64",
    ) -> LinearSystem:
        width = len(targets)
        factor = None
        if second_moment is not None:
            matrix = second_moment.astype(dtype)
            matrix[_find_diagonal(width)] += regularization
            cholesky = lapack.get_lapack_funcs("pftrf", dtype=dtype)
            factor, status = cholesky(width, matrix, overwrite_a=True)
            if status:
                raise np.linalg.LinAlgError("The second moment is not positive definite.")
        system = cls(regularization, targets, targets, second_moment, factor)
        return replace(system, solution=system.solve(targets))

    @property
    def update_rank(self) -> int:
        return sum(len(update.weights) for update in self.updates)

    def solve(self, targets: np.ndarray) -> np.ndarray:
        if self.factor is None:
            # Updates cancel most of this quotient, which would leave float32 with too few digits.
            solution = targets / np.float64(self.regularization)
        else:
            solve_factored = lapack.get_lapack_funcs("pftrs", dtype=self.factor.dtype)
            solution = solve_factored(len(targets), self.factor, targets)[0]
        for update in self.updates:
            solution = update.apply(solution)
        return solution

    def update(
        self,
        vectors: np.ndarray,
        weights: np.ndarray,
        target_columns: np.ndarray | None = None,
        solved_vectors: np.ndarray | None = None,
    ) -> LinearSystem:
        """Adds `weight * outer(vector, vector)` to the matrix. `weights` share one sign.

        Each `weight * vector` is also added to its entry of `target_columns`, if those are given.
        `solved_vectors` is `solve(vectors.T)`, for a caller that already has it.
        """
        targets = _add_to_columns(self.targets, vectors.T, weights, target_columns)
        if 2 * len(vectors) > len(targets):  # From this rank on, a new factorization is faster.
            return self._refactorize(vectors, weights, targets)
        if solved_vectors is None:
            solved_vectors = self.solve(vectors.T)
        vectors = vectors.astype(solved_vectors.dtype, copy=False)
        capacitance = np.diag(1 / weights) + vectors @ solved_vectors
        factor = linalg.cholesky(np.sign(weights.sum()) * capacitance, True, check_finite=False)
        update = _Update(vectors, weights, solved_vectors, factor)
        solution = _add_to_columns(self.solution, solved_vectors, weights, target_columns)
        return replace(
            self, targets=targets, solution=update.apply(solution), updates=(*self.updates, update)
        )

    def _refactorize(
        self, vectors: np.ndarray, weights: np.ndarray, targets: np.ndarray
    ) -> LinearSystem:
        second_moment = np.zeros(get_packed_size(len(targets)), "float32")
        if self.second_moment is not None:
            second_moment += self.second_moment
        for update in self.updates:
            add_outer_products(second_moment, update.vectors, update.weights)
        add_outer_products(second_moment, vectors, weights)
        dtype: Precision = "float32" if self.solution.dtype == "float32" else "float64"
        return LinearSystem.factorize(second_moment, self.regularization, targets, dtype)


def _add_to_columns(
    matrix: np.ndarray, vectors: np.ndarray, weights: np.ndarray, columns: np.ndarray | None
) -> np.ndarray:
    """A copy of `matrix` with `weights[i] * vectors[:, i]` added to column `columns[i]`."""
    if columns is None:
        return matrix
    distinct, indices = np.unique(columns, return_inverse=True)
    membership = sparse.csc_array((weights, indices, np.arange(len(weights) + 1)))
    matrix = matrix.copy()
    matrix[:, distinct] += (membership @ vectors.T).T
    return matrix


@functools.lru_cache(4)
def _find_diagonal(width: int) -> np.ndarray:
    """The indices of the diagonal in a packed matrix."""
    return np.flatnonzero(lapack.strttf(np.eye(width, dtype="float32").T)[0])
