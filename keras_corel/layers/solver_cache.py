"""Keeps a layer's matrix factorization between edits. It is never saved."""

from collections.abc import Mapping

import numpy as np

from keras_corel.ops.discriminant import DiscriminantSolver

# The coefficients depend on the second moment, and are much smaller to compare.
_KEY_VARIABLE_NAMES = ("centroids", "counts", "coefficients")


class SolverCache:
    """Holds a solver for as long as the layer has the class statistics that it was built from."""

    def __init__(self) -> None:
        self._entry: tuple[DiscriminantSolver, np.ndarray] | None = None

    def set_solver(self, solver: DiscriminantSolver, state: Mapping[str, np.ndarray]) -> None:
        self._entry = (solver, _make_key(state))

    def get_solver(self, state: Mapping[str, np.ndarray]) -> DiscriminantSolver | None:
        """None if `state` has changed in another way, such as through `set_weights`."""
        if self._entry is None:
            return None
        solver, expected = self._entry
        actual = _make_key(state)
        class_count = len(expected)
        if not np.array_equal(actual[:class_count], expected) or actual[class_count:].any():
            return None
        return solver.append_classes(len(actual) - class_count)


def _make_key(state: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.column_stack([state[name] for name in _KEY_VARIABLE_NAMES])
