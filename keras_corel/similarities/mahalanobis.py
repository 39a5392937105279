"""Euclidean distance after whitening with a shared or per-class covariance."""

import numpy as np
from keras import ops

from keras_corel.class_statistics import ClassStatistics, Scatter
from keras_corel.ops.similarity import compute_mahalanobis_scores
from keras_corel.similarities import covariance_estimation
from keras_corel.similarities.base import State, Variables, VariableSpec
from keras_corel.similarities.euclidean import Euclidean
from keras_corel.type_aliases import Tensor


class Mahalanobis(Euclidean):
    name = "mahalanobis"
    has_covariance = True
    uses_only_means = False

    @property
    def _is_shared(self) -> bool:
        return self.covariance == "shared"

    def get_variable_specs(self, width: int) -> dict[str, VariableSpec]:
        matrix_shape = (width, width)
        specs = super().get_variable_specs(width) | {"pooled": VariableSpec(matrix_shape, False)}
        if self._is_shared:
            return specs | {"whitening": VariableSpec(matrix_shape, False)}
        return specs | {
            "whitening": VariableSpec((self.num_classes, *matrix_shape), True),
            "log_dets": VariableSpec((self.num_classes,), True),
        }

    @property
    def scatter(self) -> Scatter:
        return "shared" if self._is_shared else "class"

    def get_values_per_score(self, width: int) -> int:
        return 1 if self._is_shared else width

    def compute_kernel(self, state: Variables, points: Tensor) -> tuple[Tensor, Tensor]:
        if self._is_shared:
            return super().compute_kernel(state, points)
        width = points.shape[1]
        by_class = ops.reshape(points - state["mean"], (self.num_classes, -1, width))
        points = ops.reshape(ops.matmul(by_class, state["whitening"]), (-1, width))
        log_determinants = ops.repeat(state["log_dets"], self.centroids_per_class)
        return ops.transpose(points), -log_determinants / (2 * state["variance"])

    def compare(self, state: Variables, samples: Tensor, kernel: Tensor, training: bool) -> Tensor:
        if self._is_shared:
            return super().compare(state, samples, kernel, training)
        samples = self._subtract_mean(state, samples, training)
        return (
            compute_mahalanobis_scores(samples, ops.transpose(kernel), state["whitening"])
            / state["variance"]
        )

    def whiten(self, state: State, points: np.ndarray) -> np.ndarray:
        """Whiten with the pooled covariance, because `points` have no labels."""
        if self._is_shared:
            whitening = state["whitening"]
        else:
            whitening = covariance_estimation.compute_whitening(state["pooled"])[0]
        return super().whiten(state, points) @ whitening

    def estimate_shared(self, statistics: ClassStatistics) -> State:
        pooled = covariance_estimation.compute_pooled_covariance(statistics)
        variance = np.array(covariance_estimation.compute_whitened_variance(statistics, pooled))
        state = {"mean": statistics.compute_mean(), "variance": variance, "pooled": pooled}
        if self._is_shared:
            state["whitening"] = covariance_estimation.compute_whitening(pooled)[0]
        return state

    def estimate_classes(
        self, state: State, statistics: ClassStatistics, classes: np.ndarray
    ) -> None:
        if self._is_shared:
            return
        for label in classes.tolist():
            covariance = covariance_estimation.compute_class_covariance(
                statistics, label, state["pooled"]
            )
            state["whitening"][label], state["log_dets"][label] = (
                covariance_estimation.compute_whitening(covariance)
            )
        # Relative to the pooled log determinant, so that scores are invariant to feature scale.
        state["log_dets"][classes] -= np.linalg.slogdet(state["pooled"].astype("float64"))[1]

    def _apply_whitening(self, state: Variables, points: Tensor) -> Tensor:
        return ops.matmul(points, state["whitening"])
