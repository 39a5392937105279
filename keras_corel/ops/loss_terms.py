"""The per-sample terms of the COREL loss (Eqs. 3 to 5)."""

import math
from collections.abc import Callable

import keras
from keras import ops

from keras_corel.ops.similarity import (
    ABSENT_SCORE,
    compute_dot_products,
    compute_squared_norm,
    is_present,
    normalize,
)
from keras_corel.type_aliases import Tensor

_MIN_CUSTOM_GRADIENT_CLASSES = 2048


def to_distance(scores: Tensor) -> Tensor:
    """Eq. 2: a cosine as a distance between 0 and 1."""
    return (1 - scores) / 2


def is_sparse(labels: Tensor) -> bool:
    """Whether `labels` are class indices, `(n,)` or `(n, 1)`, rather than one-hot vectors."""
    return len(labels.shape) == 1 or labels.shape[-1] == 1


def to_class_indices(labels: Tensor, num_classes: int) -> Tensor:
    """Converts sparse or one-hot `labels` to `(n,)` indices, clipped to the valid range."""
    if not is_sparse(labels):
        return ops.argmax(labels, axis=-1)
    return ops.clip(ops.cast(ops.reshape(labels, (-1,)), "int32"), 0, num_classes - 1)


def compute_label_penalty(labels: Tensor, num_classes: int) -> Tensor:
    """0 for a valid label and NaN for any other: a compiled step cannot raise an error."""
    if not is_sparse(labels):
        return 0.0
    values = ops.cast(ops.reshape(labels, (-1,)), "float32")
    valid = ops.equal(values, ops.cast(to_class_indices(labels, num_classes), "float32"))
    return ops.where(valid, 0.0, float("nan"))


def gather_target_scores(labels: Tensor, scores: Tensor) -> Tensor:
    """Each sample's score for its target class. Soft labels give a weighted mean."""
    if is_sparse(labels):
        target_indices = ops.expand_dims(to_class_indices(labels, scores.shape[-1]), 1)
        return ops.reshape(ops.take_along_axis(scores, target_indices, axis=1), (-1,))
    weights = labels * ops.cast(is_present(scores), "float32")
    total = ops.sum(weights, axis=1)
    return ops.where(
        total > 0, ops.sum(weights * scores, axis=1) / ops.maximum(total, 1e-9), ABSENT_SCORE
    )


def pool_negative_scores(
    scores: Tensor, target_scores: Tensor, inverse_temperature: float, weights: Tensor | None = None
) -> Tensor:
    """Pools each sample's scores for the negative classes.

    At `inverse_temperature=0` this is their mean, as in Eq. 4. Above 0 the mean over all classes
    becomes a log-mean-exp, from which the target's contribution is subtracted likewise. `weights`
    is `(n, k)`, with 1 for the target class.
    """
    # All samples have the same absent classes, so reading one saves a pass over `scores`.
    class_weights = ops.cast(is_present(scores[:1]), "float32")
    if weights is not None:
        class_weights = class_weights * weights
    total = ops.maximum(ops.sum(class_weights, axis=1), 1.0)
    if inverse_temperature == 0:
        pooled = ops.sum(class_weights * scores, axis=1) / total
    else:
        logits = inverse_temperature * scores
        if weights is not None:
            logits = logits + ops.log(weights)
        pooled = (ops.logsumexp(logits, axis=1) - ops.log(total)) / inverse_temperature
    # A sample with no negative class gets the constant 0.
    has_negative = ops.cast(total > 1, "float32")
    return has_negative * (total * pooled - target_scores) / ops.maximum(total - 1, 1e-6)


def compute_balanced_terms(
    class_indices: Tensor, scores: Tensor, inverse_temperature: float
) -> Tensor:
    """Target distance minus pooled negative distance, for `inverse_temperature > 0`.

    This is a scaled cross-entropy, which needs fewer `(n, k)` arrays. Those dominate the run time
    with many classes.
    """
    class_count = _count_present_classes(scores)
    present = is_present(gather_target_scores(class_indices, scores))
    entropy = _compute_cross_entropy(class_indices, scores, inverse_temperature)
    entropy_scale = _compute_entropy_scale(class_count, inverse_temperature)
    return ops.where(present, (entropy - ops.log(class_count)) * entropy_scale, 0.0)


def apply_label_noise(
    distance_differences: Tensor,
    scores: Tensor,
    inverse_temperature: float,
    noise_rate: float,
    noise_probability: Tensor,
) -> Tensor:
    """Adjusts `compute_balanced_terms` for labels that are random with probability `noise_rate`."""
    entropy_scale = _compute_entropy_scale(_count_present_classes(scores), inverse_temperature)
    log_likelihoods = [
        math.log1p(-noise_rate) - distance_differences / entropy_scale,
        ops.log(noise_rate * noise_probability * ops.ones_like(distance_differences)),
    ]
    return -entropy_scale * ops.logsumexp(ops.stack(log_likelihoods), axis=0)


def _count_present_classes(scores: Tensor) -> Tensor:
    return ops.maximum(ops.sum(ops.cast(is_present(scores[:1]), "float32")), 2.0)


def _compute_entropy_scale(class_count: Tensor, inverse_temperature: float) -> Tensor:
    """The factor that converts cross-entropy in nats to a difference of distances."""
    return class_count / (class_count - 1) / inverse_temperature / 2


def _compute_cross_entropy(class_indices: Tensor, scores: Tensor, scale: float) -> Tensor:
    """Cross-entropy of `scale * scores`. With many classes, TensorFlow's is 2x slower in XLA."""
    if keras.backend.backend() != "tensorflow" or scores.shape[-1] < _MIN_CUSTOM_GRADIENT_CLASSES:
        return ops.sparse_categorical_crossentropy(class_indices, scale * scores, from_logits=True)
    target_indices = ops.stack([ops.arange(ops.shape(class_indices)[0]), class_indices], axis=1)

    @ops.custom_gradient
    def compute_with_gradient(scores: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        max_scores = ops.max(scores, axis=1)
        exponentials = ops.exp((scores - max_scores[:, None]) * scale)
        totals = ops.sum(exponentials, axis=1)

        def compute_gradient(upstream: Tensor) -> Tensor:
            gradients = exponentials * (scale * upstream / totals)[:, None]
            return ops.scatter_update(
                gradients,
                target_indices,
                gather_target_scores(class_indices, gradients) - scale * upstream,
            )

        target_scores = gather_target_scores(class_indices, scores)
        return ops.log(totals) + scale * (max_scores - target_scores), compute_gradient

    return compute_with_gradient(scores)


def compute_compactness(target_scores: Tensor, scores: Tensor, log_sizes: Tensor) -> Tensor:
    """Each sample's target score minus half the prior-weighted mean of its scores.

    With priors, samples of a majority class are classified correctly while far from their centroid.
    The class stays diffuse, so its next mean differs from the centroid used in training. Rewarding
    this term prevents that. A factor of 0.5 beat 0 and 1 on nine tabular datasets.
    """
    present = is_present(scores[:1])
    priors = ops.softmax(ops.where(present, log_sizes, ABSENT_SCORE))
    return ops.where(
        is_present(target_scores), target_scores - ops.sum(priors * scores, axis=1) / 2, 0.0
    )


def compute_class_sums(
    representations: Tensor, labels: Tensor, weights: Tensor, num_classes: int
) -> tuple[Tensor, Tensor]:
    """The numerator and denominator of Eq. 1 for a batch: per-class weighted sums and weights."""
    sums = ops.segment_sum(representations * ops.expand_dims(weights, 1), labels, num_classes)
    return sums, ops.segment_sum(weights, labels, num_classes)


def compute_centroid_distance(
    centroids: Tensor, present: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Eq. 5 without its sign: the mean distance between the centroids of different classes."""
    present = ops.cast(present, "float32")
    if weights is not None:
        pair_weights = (
            ops.outer(present, present)
            * ops.convert_to_tensor(weights)
            * (1 - ops.eye(weights.shape[0]))
        )
        distances = to_distance(compute_dot_products(normalize(centroids), normalize(centroids)))
        return ops.sum(pair_weights * distances) / ops.maximum(ops.sum(pair_weights), 1e-9)
    # The sum over all pairs equals the squared norm of the sum, which avoids a `(k, k)` matrix.
    directions = normalize(centroids) * ops.expand_dims(present, 1)
    pair_sum = compute_squared_norm(ops.sum(directions, axis=0)) - ops.sum(ops.square(directions))
    class_count = ops.sum(present)
    return to_distance(pair_sum / ops.maximum(class_count * (class_count - 1), 1.0))
