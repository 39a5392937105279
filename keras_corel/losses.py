"""The COREL loss."""

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_corel.checks import check_number
from keras_corel.layers import wiring
from keras_corel.layers.decision_rule import DecisionRule
from keras_corel.ops import loss_terms
from keras_corel.ops.similarity import is_present
from keras_corel.similarities.base import DEFAULT_INVERSE_TEMPERATURE
from keras_corel.type_aliases import Config, Tensor

MAX_WEIGHTED_CLASSES = 5000
# The weight of `loss_terms.compute_compactness` once class sizes differ by a factor of e. Values up
# to 0.25 performed similarly.
_COMPACTNESS_WEIGHT = 0.1


@keras.saving.register_keras_serializable("keras_corel")
class CorelLoss(keras.losses.Loss):
    """Attracts each sample to its class centroid and repels it from the other centroids.

    It takes labels (class indices, one-hot or soft) and the scores of a `CentroidLayer`. A sample
    whose class has no centroid contributes 0. An invalid class index gives NaN. If the layer has
    priors, each log class size is added to its logit, so that the encoder need not learn the class
    frequencies.

    Args:
        attraction: The weight of the attraction to the target centroid.
        repulsion: The weight of the repulsion from the other centroids.
        centroid_repulsion: The weight of the repulsion between centroids. It requires
            `CorelModel(centroids="batch")`.
        hardness: The inverse temperature: higher values concentrate repulsion on the nearest
            negative classes, and 0 weights all equally. Defaults to the layer's: 8 to 16 by the
            number of classes, or 7 for a similarity other than `"whitened"`.
        repulsion_weights: A class-by-class matrix. Entry `[i, j]` weights the repulsion of class
            `i`'s samples from class `j`: 1 is the default, 0 disables it. The diagonal has no
            effect.
        reduction: As in any Keras loss.
        name: As in any Keras loss.
        doubt: The label noise rate: the probability, below 1, that a label was drawn at random.
            Above 0, samples whose labels the model finds unlikely are down-weighted.

    Returns:
        A loss for `compile`. It can be negative.

    Examples:
        >>> scores = np.array([[1.0, -1.0]], "float32")  # On its centroid, opposite the other.
        >>> float(kc.CorelLoss(hardness=0)(np.array([0]), scores))
        -1.0
    """

    def __init__(
        self,
        attraction: float = 1.0,
        repulsion: float = 1.0,
        centroid_repulsion: float = 0.0,
        hardness: float | None = None,
        repulsion_weights: ArrayLike | None = None,
        reduction: str | None = "sum_over_batch_size",
        name: str = "corel_loss",
        *,
        doubt: float = 0.0,
    ) -> None:
        # Labels are cast to the loss's dtype, and half precision cannot represent index 257.
        super().__init__(name=name, reduction=reduction, dtype="float32")
        self.attraction = check_number("attraction", attraction)
        self.repulsion = check_number("repulsion", repulsion)
        self.centroid_repulsion = check_number("centroid_repulsion", centroid_repulsion)
        self.hardness = None if hardness is None else check_number("hardness", hardness)
        self.repulsion_weights = _validate_repulsion_weights(repulsion_weights)
        self.doubt = check_number("doubt", doubt, below=1)
        if self.doubt and not (self.repulsion and self.hardness != 0):
            raise ValueError(
                f"`doubt` requires `hardness` and `repulsion` above 0. Received: {hardness=}, "
                f"{repulsion=}"
            )

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if self.centroid_repulsion:
            raise ValueError(
                f"centroid_repulsion={self.centroid_repulsion} has no gradient here, because the "
                "centroids are constants. Set it to 0, or train "
                "`CorelModel(model, centroids='batch')`."
            )
        return self.compute_from_output(
            ops.convert_to_tensor(y_true), ops.convert_to_tensor(y_pred)
        )

    def compute_from_output(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        """The per-sample loss, from a model's output scores."""
        self._check_inputs(y_true, y_pred)
        decision_rule = wiring.get_origin(y_pred).decision_rule
        if decision_rule is not None and decision_rule.offsets.is_set:
            y_pred = decision_rule.compute_similarities(y_pred)
        return self.compute_from_similarities(y_true, y_pred, decision_rule)

    def compute_from_similarities(
        self, y_true: Tensor, similarities: Tensor, decision_rule: DecisionRule | None
    ) -> Tensor:
        """Eq. 3 + Eq. 4 per sample, adjusted for the class sizes in `decision_rule`."""
        self._check_inputs(y_true, similarities)
        num_classes = similarities.shape[-1]
        inverse_temperature = self.get_inverse_temperature(decision_rule)
        extra_terms = loss_terms.compute_label_penalty(y_true, num_classes)
        classes = loss_terms.to_class_indices(y_true, num_classes)
        matrix = self.repulsion_weights
        if decision_rule is not None and self.uses_sizes(decision_rule):
            target_scores = loss_terms.gather_target_scores(y_true, similarities)
            extra_terms = extra_terms + self.compute_compactness_reward(
                target_scores, similarities, decision_rule.log_sizes.value, decision_rule
            )
            similarities = similarities + decision_rule.log_sizes / inverse_temperature
        balanced = self.attraction == self.repulsion and inverse_temperature > 0 and matrix is None
        if balanced and loss_terms.is_sparse(y_true) and not self.doubt:
            terms = loss_terms.compute_balanced_terms(classes, similarities, inverse_temperature)
            return self.attraction * terms + extra_terms
        weights = None if matrix is None else ops.take(matrix, classes, 0)
        target_scores = loss_terms.gather_target_scores(y_true, similarities)
        noise_probability = self.get_noise_probability(classes, decision_rule)
        losses = self.compute_from_scores(
            target_scores, similarities, weights, inverse_temperature, noise_probability
        )
        return losses + extra_terms

    def get_noise_probability(self, classes: Tensor, decision_rule: DecisionRule | None) -> Tensor:
        """The probability that a random label equals each of `classes`, relative to uniform."""
        if not self.doubt or decision_rule is None or not self.uses_sizes(decision_rule):
            return 1.0
        sizes = ops.exp(decision_rule.log_sizes)
        return ops.take(sizes, classes) / ops.mean(sizes)

    def get_inverse_temperature(self, decision_rule: DecisionRule | None) -> float:
        if self.hardness is not None:
            return self.hardness
        return (
            DEFAULT_INVERSE_TEMPERATURE
            if decision_rule is None
            else decision_rule.inverse_temperature
        )

    def uses_sizes(self, decision_rule: DecisionRule) -> bool:
        """At `hardness=0` the loss is linear, so class sizes cannot change its gradient."""
        return decision_rule.log_sizes.is_set and self.hardness != 0

    def compute_compactness_reward(
        self,
        target_scores: Tensor,
        similarities: Tensor,
        log_sizes: Tensor,
        decision_rule: DecisionRule,
    ) -> Tensor:
        """The compactness term. `log_sizes` has one entry per column of `similarities`."""
        imbalance = ops.minimum(
            ops.max(decision_rule.log_sizes) - ops.min(decision_rule.log_sizes), 1.0
        )
        weight = self.attraction * _COMPACTNESS_WEIGHT / 2  # A distance is half a similarity.
        compactness = loss_terms.compute_compactness(target_scores, similarities, log_sizes)
        return -weight * imbalance * compactness

    def compute_from_scores(
        self,
        target_scores: Tensor,
        scores: Tensor,
        weights: Tensor | None,
        inverse_temperature: float,
        noise_probability: Tensor,
    ) -> Tensor:
        """Eq. 3 + Eq. 4, given each sample's target score and its weight for every column."""
        negative_scores = loss_terms.pool_negative_scores(
            scores, target_scores, inverse_temperature, weights
        )
        target_distances = loss_terms.to_distance(target_scores)
        differences = target_distances - loss_terms.to_distance(negative_scores)
        if self.doubt:
            differences = loss_terms.apply_label_noise(
                differences, scores, inverse_temperature, self.doubt, noise_probability
            )
        losses = (
            self.repulsion * differences + (self.attraction - self.repulsion) * target_distances
        )
        return ops.where(is_present(target_scores), losses, 0.0)

    def _check_inputs(self, labels: Tensor, scores: Tensor) -> None:
        probabilities = wiring.get_origin(scores).probabilities
        if len(scores.shape) != 2 or scores.shape[-1] == 1 or probabilities:
            received = "probabilities" if probabilities else f"shape {scores.shape}"
            raise ValueError(
                f"CorelLoss needs scores of shape (n, num_classes). Received {received}. Train on "
                "`NearestCentroid()`, and get labels or probabilities from `serving_model`."
            )
        num_classes = scores.shape[-1]
        if tuple(labels.shape[1:]) not in ((), (1,), (num_classes,), (None,)):
            raise ValueError(
                f"CorelLoss needs labels of shape (n,), (n, 1) or (n, {num_classes}). "
                f"Received shape {labels.shape}. Check `num_classes`."
            )
        if self.repulsion_weights is not None and len(self.repulsion_weights) != num_classes:
            raise ValueError(
                f"`repulsion_weights` must have shape ({num_classes}, {num_classes}), a row and a "
                f"column for each class. Received shape {self.repulsion_weights.shape}."
            )

    def get_config(self) -> Config:
        matrix = self.repulsion_weights
        return {
            "name": self.name,
            "reduction": self.reduction,
            "attraction": self.attraction,
            "repulsion": self.repulsion,
            "centroid_repulsion": self.centroid_repulsion,
            "hardness": self.hardness,
            "repulsion_weights": None if matrix is None else matrix.tolist(),
            "doubt": self.doubt,
        }


def _validate_repulsion_weights(values: ArrayLike | None) -> np.ndarray | None:
    if values is None:
        return None
    shape = np.shape(values)
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] > MAX_WEIGHTED_CLASSES:
        raise ValueError(
            "`repulsion_weights` must be a square matrix with a row for each of at most "
            f"{MAX_WEIGHTED_CLASSES:,} classes. Received shape {shape}."
        )
    matrix = np.array(values, "float32")
    np.fill_diagonal(matrix, 1)
    invalid = matrix[~(np.isfinite(matrix) & (matrix >= 0))]
    if invalid.size:
        raise ValueError(
            f"`repulsion_weights` must be finite and at least 0. Received {invalid[0]}."
        )
    return matrix
