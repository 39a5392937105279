"""Estimators of covariance, whitening, class modes and density weights."""

import numpy as np

from keras_corel.class_statistics import ClassStatistics, compute_effective_counts
from keras_corel.ops.threads import limit_threads

_MIN_SAMPLES_PER_MODE = 5


def compute_total_variance(statistics: ClassStatistics) -> float:
    """The mean squared distance of the samples from their mean, or 1 if all are equal."""
    squares = statistics.second_moments
    trace = squares.sum() if statistics.scatter == "trace" else np.einsum("kii->", squares)
    mean_square = trace / statistics.counts.sum()
    variance = mean_square - np.square(statistics.compute_mean()).sum()
    return float(variance) if variance > 1e-12 * mean_square else 1.0


def compute_pooled_covariance(statistics: ClassStatistics) -> np.ndarray:
    """The within-class covariance, shrunk towards a scaled identity, more for fewer samples."""
    width = statistics.sums.shape[1]
    within = (
        statistics.second_moments.sum(axis=0) - statistics.sums.T @ statistics.compute_class_means()
    ) / statistics.counts.sum()
    degrees_of_freedom = statistics.effective_counts.sum() - np.count_nonzero(
        statistics.effective_counts
    )
    shrinkage = max(width / (width + degrees_of_freedom), 0.01)
    # Scale the shrinkage target by the total variance: the within-class variance can be zero.
    variance = compute_total_variance(statistics)
    return (1 - shrinkage) * within + shrinkage * np.eye(width) * variance / width


def compute_class_covariance(
    statistics: ClassStatistics, label: int, pooled: np.ndarray
) -> np.ndarray:
    """The covariance of class `label`, with `pooled` as a prior worth `width / 2` samples."""
    mean = statistics.sums[label] / statistics.counts[label]
    empirical = statistics.second_moments[label] / statistics.counts[label] - np.outer(mean, mean)
    degrees_of_freedom = (
        compute_effective_counts(statistics.counts[label], statistics.squared_weights[label]) - 1
    )
    weight = degrees_of_freedom / (degrees_of_freedom + len(mean) / 2)
    return weight * empirical + (1 - weight) * pooled


def compute_whitening(covariance: np.ndarray) -> tuple[np.ndarray, float]:
    """The whitening matrix of `covariance`, and the log determinant of `covariance`."""
    factor = np.linalg.cholesky(covariance)
    return np.linalg.inv(factor).T, 2 * np.log(np.diag(factor)).sum()


def compute_whitened_variance(statistics: ClassStatistics, pooled: np.ndarray) -> float:
    """The total variance after whitening with the `pooled` covariance."""
    offsets = (statistics.compute_class_means() - statistics.compute_mean()) @ compute_whitening(
        pooled
    )[0]
    return len(pooled) + float(
        np.average(np.square(offsets).sum(axis=1), weights=statistics.counts)
    )


def compute_whitening_axes(
    residuals: np.ndarray, weights: np.ndarray, max_rank: int, ridge: float = 1.0
) -> np.ndarray:
    """Return `A` such that `x - x @ A @ A.T` shrinks the principal components of `residuals`.

    This approximates, with rank `max_rank`, whitening with their covariance plus an identity whose
    trace is `ridge` times the covariance's.
    """
    from sklearn.utils.extmath import randomized_svd

    width = residuals.shape[1]
    axes = np.zeros((width, min(max_rank, width)), "float32")
    scaled = residuals * np.sqrt(weights / weights.sum()).astype("float32")[:, None]
    norm = np.linalg.norm(scaled)
    if norm > 0:
        with limit_threads(6 * max_rank * scaled.size):
            _, singular_values, components = randomized_svd(
                scaled / norm, max_rank, n_iter=2, transpose=False, flip_sign=False, random_state=0
            )
        variances = singular_values**2 + ridge / width
        axes[:, : len(components)] = components.T * np.sqrt(1 - np.sqrt(variances[-1] / variances))
    return axes


def compute_density_weights(points: np.ndarray, mode_count: int) -> np.ndarray:
    """A weight in (0, 1] per sample of one class: 1 in the denser half, near 0 for outliers."""
    from sklearn.metrics import euclidean_distances

    if len(points) < 3:
        return np.ones(len(points))
    neighbor_rank = max(len(points) // (4 * mode_count), 1)
    squared_distances = euclidean_distances(points - points.mean(axis=0), squared=True)
    knn_distances = np.partition(squared_distances, neighbor_rank, axis=1)[:, neighbor_rank].astype(
        "float64"
    )
    typical_distance = max(np.median(knn_distances), 1e-3 * knn_distances.mean(), 1e-30)
    return np.square(typical_distance / np.maximum(knn_distances, typical_distance))


def assign_modes(
    points: np.ndarray, weights: np.ndarray, max_modes: int, centers: np.ndarray
) -> np.ndarray:
    """Assign one class to at most `max_modes` by k-means, from `centers` if the counts match."""
    from sklearn.cluster import KMeans

    distinct_count = len({point.tobytes() for point in points})
    mode_count = min(max_modes, len(points) // _MIN_SAMPLES_PER_MODE, distinct_count)
    if mode_count < 2:
        return np.zeros(len(points), int)
    init = centers if len(centers) == mode_count else "k-means++"
    k_means = KMeans(mode_count, init=init, n_init=1, max_iter=20, random_state=0)
    return k_means.fit_predict(points, sample_weight=weights)
