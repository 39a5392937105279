"""Means of small k-means clusters in each class, for the in-distribution score."""

import warnings

import numpy as np

from keras_corel.class_statistics import ClassStatistics
from keras_corel.ops.grouping import group_indices
from keras_corel.ops.similarity import normalize_numpy
from keras_corel.ops.threads import limit_threads

# These limits bound the file size and the inference time.
_MAX_PER_CLASS = 128
_MAX_PER_LAYER = 2048
_MAX_VALUES = 2**21
_MEAN_CLUSTER_SIZE = 5
_MIN_CLUSTER_SIZE = 3  # No training sample may be stored in the model.


def get_capacity(num_classes: int, width: int) -> int:
    """The maximum number of sub-centroids in a layer. It is non-decreasing in `num_classes`."""
    return max(min(_MAX_PER_CLASS * num_classes, _MAX_PER_LAYER, _MAX_VALUES // width), 1)


def get_samples_per_class(num_classes: int, width: int) -> int:
    """The sample count that fills the capacity per class, or 0 if that capacity is below 2."""
    capacity = get_capacity(num_classes, width) // num_classes
    return _MEAN_CLUSTER_SIZE * capacity if capacity > 1 else 0


def compute_sub_centroids(
    points: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Unit vectors and their labels, from at most `get_samples_per_class` points per class."""
    clusters = np.full(len(labels), -1)
    cluster_labels: list[int] = []
    for label, indices in group_indices(labels).items():
        # Deduplicate, because the mean of a cluster of duplicates is the sample itself.
        keys = (points[indices].round(4) + 0.0).view(f"V{points[0].nbytes}").ravel()
        _, unique, inverse = np.unique(keys, return_index=True, return_inverse=True)
        if len(unique) >= 2 * _MEAN_CLUSTER_SIZE:
            assigned = _assign_clusters(points[indices[unique]], len(unique) // _MEAN_CLUSTER_SIZE)
            clusters[indices] = len(cluster_labels) + assigned[inverse]
            cluster_labels += [label] * (assigned.max() + 1)
    is_assigned = clusters >= 0
    statistics = ClassStatistics(len(cluster_labels), points.shape[1])
    statistics.add(points[is_assigned], clusters[is_assigned], weights[is_assigned])
    return normalize_numpy(statistics.compute_class_means()), np.array(cluster_labels, int)


def compute_score_offsets(
    distances: np.ndarray, labels: np.ndarray, num_classes: int
) -> np.ndarray:
    """Offsets of the in-distribution score that compensate classes with few sub-centroids.

    `distances` are the cosine distances from sub-centroids to their centroids. The offset is their
    mean for a class with no sub-centroids, and 0 for the class with the most.
    """
    log_counts = np.log(np.maximum(np.bincount(labels, minlength=num_classes), 1))
    if not log_counts.any():
        return log_counts
    return distances.mean() * (1 - log_counts / log_counts.max())


def _assign_clusters(points: np.ndarray, count: int) -> np.ndarray:
    """K-means labels. Points of a cluster below `_MIN_CLUSTER_SIZE` go to the next nearest one."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    k_means = KMeans(count, init="random", n_init=1, max_iter=5, tol=0, random_state=0)
    allow_empty_clusters = warnings.catch_warnings(action="ignore", category=ConvergenceWarning)
    with limit_threads(count * points.size), allow_empty_clusters:
        distances = k_means.set_output(transform="default").fit_transform(points)
    is_large = np.bincount(distances.argmin(axis=1), minlength=count) >= _MIN_CLUSTER_SIZE
    return np.unique(distances[:, is_large].argmin(axis=1), return_inverse=True)[1]
