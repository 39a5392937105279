"""Similarities between representations and centroids. Higher always means closer."""

import inspect

import numpy as np
from keras import ops

from keras_corel.type_aliases import Tensor

# The score of a class with no centroid. Finite, so that sums and exported graphs stay finite.
ABSENT_SCORE = -1e9
_EPSILON = 1e-12
# Where `ops.top_k` has `is_stable`, its default makes torch sort all scores.
_TOP_K_OPTIONS = (
    {"is_stable": False} if "is_stable" in inspect.signature(ops.top_k).parameters else {}
)


def is_present(scores: Tensor) -> Tensor:
    """The mask of `scores` whose class has a centroid."""
    return scores > ABSENT_SCORE / 2


def compute_absence_bias(counts: Tensor) -> Tensor:
    """A score bias that excludes the centroids whose `counts` are 0."""
    return ops.cast(counts <= 0, "float32") * ABSENT_SCORE


def compute_squared_norm(vectors: Tensor) -> Tensor:
    return ops.sum(ops.square(vectors), axis=-1)


def normalize(vectors: Tensor) -> Tensor:
    """L2-normalizes the last axis. A zero vector stays zero and gets a zero gradient."""
    squared_norm = ops.sum(ops.square(vectors), axis=-1, keepdims=True)
    return vectors * ops.where(
        squared_norm > _EPSILON, ops.rsqrt(ops.maximum(squared_norm, _EPSILON)), 0.0
    )


def normalize_numpy(points: np.ndarray) -> np.ndarray:
    """`normalize` for NumPy arrays."""
    return points / np.maximum(np.linalg.norm(points, axis=-1, keepdims=True), _EPSILON)


def compute_dot_products(representations: Tensor, centroids: Tensor) -> Tensor:
    """`(n, width)` and `(k, width)` to `(n, k)`."""
    return ops.matmul(representations, ops.transpose(centroids))


def compute_mahalanobis_scores(
    representations: Tensor, whitened_centroids: Tensor, whitening: Tensor
) -> Tensor:
    """Minus half the squared Mahalanobis distance, per-class covariance, as `(n, k * m)`.

    `whitening` is `(k, width, width)`, and its product with its transpose is the class's inverse
    covariance. `whitened_centroids` is `(k * m, width)`, already multiplied by it.
    """
    num_classes, width, _ = whitening.shape
    # One wide matmul is faster than a batched one, and exports to every runtime.
    stacked_whitening = ops.reshape(
        ops.transpose(whitening, (1, 0, 2)), (width, num_classes * width)
    )
    whitened = ops.reshape(
        ops.matmul(representations, stacked_whitening), (-1, num_classes, 1, width)
    )
    squared_distances = compute_squared_norm(
        whitened - ops.reshape(whitened_centroids, (num_classes, -1, width))
    )
    return ops.reshape(squared_distances, (-1, whitened_centroids.shape[0])) / -2


def stop_scale_gradient(representations: Tensor) -> Tensor:
    """The identity, with no gradient along the global scale of `representations`.

    A distance-based loss would otherwise make the encoder's output grow without bound.
    """
    scale = ops.sqrt(ops.mean(ops.square(representations)) + _EPSILON)
    return representations * (ops.stop_gradient(scale) / scale)


def select_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` highest scores of each sample, and their class indices."""
    if k == 1:  # A tie goes to the first class, as in `predict`.
        return ops.max(scores, 1, keepdims=True), ops.argmax(scores, 1, keepdims=True)
    return tuple(ops.top_k(scores, k, **_TOP_K_OPTIONS))


def compute_argmax(scores: Tensor) -> Tensor:
    """`argmax` over classes, as int32. TensorFlow's uses an operation that ONNX does not have."""
    num_classes = scores.shape[-1]
    is_max = scores >= ops.max(scores, axis=-1, keepdims=True)
    return ops.cast(
        ops.min(ops.where(is_max, ops.arange(num_classes), num_classes), axis=-1), "int32"
    )
