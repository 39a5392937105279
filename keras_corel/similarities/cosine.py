"""Cosine similarity between a representation and a centroid (Eq. 2)."""

import numpy as np
from keras import ops

from keras_corel.class_statistics import ClassStatistics
from keras_corel.ops.grouping import group_indices
from keras_corel.ops.similarity import normalize, normalize_numpy
from keras_corel.similarities import few_shot
from keras_corel.similarities.base import Similarity, State, Variables, VariableSpec
from keras_corel.type_aliases import Tensor


class Cosine(Similarity):
    """A class's entry of `logit_scales` is 1, unless it was added from few samples."""

    name = "cosine"
    max_similarity = 1.0

    def get_variable_specs(self, width: int) -> dict[str, VariableSpec]:
        return {"logit_scales": VariableSpec((self.num_classes,), True, 1.0)}

    def compute_kernel(self, state: Variables, points: Tensor) -> tuple[Tensor, Tensor]:
        return ops.transpose(normalize(points)), 0.0

    def compute_stored_kernel(self, state: Variables, points: Tensor) -> tuple[Tensor, Tensor]:
        kernel, bias = self.compute_kernel(state, points)
        return kernel * ops.repeat(state["logit_scales"], self.centroids_per_class), bias

    def compare(self, state: Variables, x: Tensor, kernel: Tensor, training: bool) -> Tensor:
        return ops.matmul(normalize(x), kernel)

    def project(self, points: np.ndarray) -> np.ndarray:
        return normalize_numpy(points)

    def estimate_classes(
        self, state: State, statistics: ClassStatistics, classes: np.ndarray
    ) -> None:
        state["logit_scales"][classes] = 1

    def rescale_new_classes(
        self, new: State, old: State, x: np.ndarray, labels: np.ndarray
    ) -> None:
        is_present = old["counts"] > 0
        max_cosines = few_shot.compute_max_cosines(
            normalize_numpy(self.whiten(old, new["centroids"])),
            normalize_numpy(self.whiten(old, old["centroids"][is_present])),
        )
        median_count = float(np.median(old["counts"][is_present]))
        x = self.whiten(old, x)
        for label, indices in group_indices(labels).items():
            scale = few_shot.compute_logit_scale(x[indices], max_cosines[label], median_count)
            new["logit_scales"][label] = scale

    def adjust_moved_classes(self, state: State, before: State, moved: np.ndarray) -> None:
        # The variance of the mean, which the scale corrects for, is proportional to 1 / count.
        noise = (
            (state["logit_scales"][moved] ** 2 - 1)
            * before["counts"][moved]
            / state["counts"][moved]
        )
        state["logit_scales"] = state["logit_scales"].copy()
        state["logit_scales"][moved] = np.minimum(np.sqrt(1 + noise), few_shot.MAX_LOGIT_SCALE)

    def update_from_running_averages(
        self, state: Variables, sums: Tensor, counts: Tensor, squares: Tensor
    ) -> None:
        state["logit_scales"].assign(ops.where(counts > 0, 1.0, state["logit_scales"].value))
