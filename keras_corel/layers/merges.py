"""The mapping from merged classes to their target classes."""

import numpy as np
from keras import ops

from keras_corel.ops.grouping import group_indices
from keras_corel.ops.similarity import ABSENT_SCORE
from keras_corel.type_aliases import Tensor


class MergeMapping:
    """Maps each column to its merge target, which is the column itself if it is not merged.

    The mean of two dissimilar classes is far from both, so each member column keeps its centroid
    and the merged class scores the maximum over its members.
    """

    def __init__(self, num_classes: int) -> None:
        self.set(np.zeros(num_classes))

    def set(self, shifts: np.ndarray) -> None:
        """Set the mapping from `shifts`, each column's `target - column`, as saved in files."""
        self.key = shifts.tobytes() if shifts.any() else b""  # Traced steps depend on it.
        self.targets = np.arange(len(shifts)) + shifts.astype(int)
        self.is_merged = shifts != 0
        grouped = np.flatnonzero(np.isin(self.targets, self.targets[self.is_merged]))
        self._members = {
            target: grouped[i] for target, i in group_indices(self.targets[grouped]).items()
        }

    def __bool__(self) -> bool:
        return bool(self._members)

    def get_members(self, target: int) -> np.ndarray:
        return self._members.get(target, np.array([target]))

    def sum_members(self, values: np.ndarray) -> np.ndarray:
        """Sum per-column `values` into their target columns."""
        return np.bincount(self.targets, values, len(self.targets)) if self else values

    def distribute_totals(self, totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Invert `sum_members`, splitting `totals` in proportion to the members' `counts`."""
        target_counts = self.sum_members(counts)[self.targets]
        fractions = np.divide(
            counts, target_counts, out=1.0 - self.is_merged, where=target_counts > 0
        )
        return totals[self.targets] * fractions

    def reduce_scores(self, scores: Tensor) -> Tensor:
        """Give each target its members' maximum score, and other members `ABSENT_SCORE`."""
        if not self:
            return scores
        num_classes = len(self.targets)
        max_member_count = max(map(len, self._members.values()))
        members = np.array(
            [np.resize(columns, max_member_count) for columns in self._members.values()], "int32"
        )
        member_scores = ops.reshape(ops.take(scores, members.ravel(), axis=1), (-1, *members.shape))
        candidates = [
            scores,
            ops.max(member_scores, axis=2),
            ops.zeros_like(scores[:, :1]) + ABSENT_SCORE,
        ]
        sources = np.where(self.is_merged, num_classes + len(members), np.arange(num_classes))
        sources[list(self._members)] = num_classes + np.arange(len(members))
        return ops.take(ops.concatenate(candidates, axis=1), sources.astype("int32"), axis=1)
