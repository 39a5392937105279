"""Negative half squared Euclidean distance, divided by the total variance."""

import numpy as np
from keras import ops

from keras_corel.class_statistics import ClassStatistics, Scatter
from keras_corel.ops.similarity import compute_squared_norm, stop_scale_gradient
from keras_corel.similarities import covariance_estimation
from keras_corel.similarities.base import Similarity, State, Variables, VariableSpec
from keras_corel.type_aliases import Tensor


class Euclidean(Similarity):
    """Dividing by the total variance gives distances the range of cosine similarities.

    The data mean is subtracted first, which preserves float32 precision far from the origin.
    """

    name = "euclidean"

    def get_variable_specs(self, width: int) -> dict[str, VariableSpec]:
        return {
            "mean": VariableSpec((width,), False),
            "variance": VariableSpec((), False, initial_value=1.0),
        }

    @property
    def scatter(self) -> Scatter:
        return "trace"

    def compute_kernel(self, state: Variables, points: Tensor) -> tuple[Tensor, Tensor]:
        points = self._apply_whitening(state, points - state["mean"])
        return ops.transpose(points), -compute_squared_norm(points) / (2 * state["variance"])

    def compare(self, state: Variables, samples: Tensor, kernel: Tensor, training: bool) -> Tensor:
        samples = self._apply_whitening(state, self._subtract_mean(state, samples, training))
        half_squared_norms = ops.expand_dims(compute_squared_norm(samples), 1) / 2
        return (ops.matmul(samples, kernel) - half_squared_norms) / state["variance"]

    def whiten(self, state: State, points: np.ndarray) -> np.ndarray:
        return (points - state["mean"]) / np.sqrt(state["variance"])

    def estimate_shared(self, statistics: ClassStatistics) -> State:
        return {
            "mean": statistics.compute_mean(),
            "variance": np.array(covariance_estimation.compute_total_variance(statistics)),
        }

    def update_from_running_averages(
        self, state: Variables, sums: Tensor, counts: Tensor, squares: Tensor
    ) -> None:
        total = ops.maximum(ops.sum(counts), 1e-30)
        mean = ops.sum(sums, axis=0) / total
        variance = squares / total - compute_squared_norm(mean)
        state["mean"].assign(mean)
        state["variance"].assign(ops.where(variance > 1e-5 * squares / total, variance, 1.0))

    def _subtract_mean(self, state: Variables, samples: Tensor, training: bool) -> Tensor:
        centered = samples - state["mean"]
        return stop_scale_gradient(centered) if training else centered

    def _apply_whitening(self, state: Variables, points: Tensor) -> Tensor:
        return points
