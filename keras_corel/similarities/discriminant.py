"""Linear discriminant scores against class means under a shared covariance."""

import numpy as np
from keras import ops

from keras_corel.class_statistics import Scatter
from keras_corel.ops.discriminant import MIN_RESIDUAL, SKETCH_SIZE
from keras_corel.ops.linear_system import get_packed_size
from keras_corel.ops.similarity import compute_squared_norm, normalize, normalize_numpy
from keras_corel.similarities.base import Similarity, Variables, VariableSpec
from keras_corel.type_aliases import Tensor


class Discriminant(Similarity):
    """Scores unit-length features. `engine/solver.py` computes its state from class statistics."""

    name = "discriminant"
    is_solved = True
    uses_only_means = False
    max_similarity = 1.0

    def get_variable_specs(self, width: int) -> dict[str, VariableSpec]:
        return {
            "second_moment": VariableSpec((get_packed_size(width),), False),
            "coefficients": VariableSpec((self.num_classes, width), True),
            "in_distribution_scales": VariableSpec((self.num_classes,), True),
            "sketch": VariableSpec((width, SKETCH_SIZE), False),
        }

    @property
    def scatter(self) -> Scatter:
        return "packed"

    def compute_kernel(self, state: Variables, points: Tensor) -> tuple[Tensor, Tensor]:
        return ops.transpose(state["coefficients"]), 0.0

    def compare(self, state: Variables, samples: Tensor, kernel: Tensor, training: bool) -> Tensor:
        return ops.matmul(normalize(samples), kernel)

    def score_in_distribution(
        self, state: Variables, samples: Tensor, similarities: Tensor
    ) -> Tensor:
        """The best class membership, over the residual that the training features leave."""
        membership = ops.max(similarities * state["in_distribution_scales"], axis=1)
        residual = compute_squared_norm(ops.matmul(normalize(samples), state["sketch"]))
        score = membership / (residual + MIN_RESIDUAL)
        # Rounding in `similarities` must not be amplified for a zero vector, such as a blank text.
        return score * ops.cast(residual > 0, "float32")

    def project(self, points: np.ndarray) -> np.ndarray:
        return normalize_numpy(points)
