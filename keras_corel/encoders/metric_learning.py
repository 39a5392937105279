"""Learns a distance metric for a table, without gradient descent.

Each iteration fits kernel ridge regression to a subsample, and then stretches the space along the
directions in which that fit changes most. This is the recursive feature machine of Radhakrishnan
et al. (Science, 2024).
"""

import numpy as np
from scipy import linalg
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel

from keras_corel.data.batches import Batch
from keras_corel.layers.learned_metric import Metric
from keras_corel.ops.threads import limit_threads

KERNEL_GAMMA = 0.45  # The kernel coefficient for inputs with a total variance of 1.
_BIN_COUNT = 12
_ITERATIONS = 3
_SUBSAMPLE_SIZE = 1200
_RIDGE_PENALTY = 0.1
_GRADIENT_SAMPLES = 400
_GRADIENT_OUTPUTS = 8  # More classes are projected to this many random combinations.
_DIAGONAL_SHRINKAGE = 0.2
_SCALES = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
# Random features approximate a kernel with more degrees of freedom poorly.
_MAX_RELATIVE_DEGREES_OF_FREEDOM = 0.2
# The distance that a new value in a constant column adds, in units of the total standard deviation.
# It is enough to reject the sample or to learn a class from it, and leaves the label unchanged.
_CONSTANT_COLUMN_DISTANCE = 0.7


def learn_metric(samples: Batch, rng: np.random.Generator) -> Metric:
    """A metric for the scaled columns `samples.x`, to use with `KERNEL_GAMMA`."""
    x, labels, weights = samples
    # Oversample rare classes by `class_size ** -0.5`, so that their boundaries count.
    probabilities = weights * np.bincount(labels, weights)[labels] ** -0.5
    probabilities /= probabilities.sum()
    reference = x[:: len(x) // (4 * _SUBSAMPLE_SIZE) + 1]
    is_constant = np.ptp(x, axis=0) == 0
    metric = _standardize(_build_initial_metric(reference), reference)
    for _ in range(_ITERATIONS):
        indices = rng.choice(len(x), min(len(x), _SUBSAMPLE_SIZE), False, probabilities)
        with limit_threads(_SUBSAMPLE_SIZE**3):
            metric = _update_metric(metric, x[indices], labels[indices], rng)
        metric = _standardize(metric, reference)
    with limit_threads(_SUBSAMPLE_SIZE**3):
        metric = _scale_metric(metric, _select_scale(metric.transform(x[indices]), labels[indices]))
    metric.scales[is_constant[metric.columns]] = _CONSTANT_COLUMN_DISTANCE
    return metric


def _build_initial_metric(x: np.ndarray) -> Metric:
    """The columns and their quantile ramps, with equal total variance."""
    quantiles = np.quantile(x, np.linspace(0, 1, _BIN_COUNT + 1), axis=0).T
    edges = [np.unique(column) for column in quantiles]
    edges = [edge if len(edge) > 1 else edge + np.array([-1, 0, 1]) for edge in edges]
    columns = np.repeat(np.arange(x.shape[1]), [len(edge) - 1 for edge in edges])
    starts = np.concatenate([edge[:-1] for edge in edges])
    slopes = 1 / np.maximum(np.concatenate([np.diff(edge) for edge in edges]), 1e-6)
    metric = Metric(np.eye(x.shape[1]), columns, starts, slopes, np.ones(len(columns)))
    linear, ramps = np.split(metric.transform(x).var(axis=0), [x.shape[1]])
    return metric._replace(scales=metric.scales * np.sqrt(linear.sum() / (ramps.sum() or 1)))


def _standardize(metric: Metric, x: np.ndarray) -> Metric:
    scale = float(np.sqrt(metric.transform(x).var(axis=0, dtype="float64").sum())) or 1.0
    return _scale_metric(metric, 1 / scale)


def _scale_metric(metric: Metric, factor: float) -> Metric:
    return metric._replace(projection=metric.projection * factor, scales=metric.scales * factor)


def _select_scale(points: np.ndarray, labels: np.ndarray) -> float:
    """The factor with the lowest leave-one-out error. A higher one resolves finer detail."""
    distances = euclidean_distances(points - points.mean(axis=0), squared=True)
    targets = _encode_targets(labels)
    errors: dict[float, float] = {}
    for scale in _SCALES:
        kernel = np.exp(-np.minimum(KERNEL_GAMMA * scale**2 * distances, 30), dtype="float64")
        inverse = linalg.inv(kernel + _RIDGE_PENALTY * np.eye(len(kernel)), assume_a="pos")
        degrees_of_freedom = len(kernel) - _RIDGE_PENALTY * inverse.trace()
        if errors and degrees_of_freedom > _MAX_RELATIVE_DEGREES_OF_FREEDOM * len(kernel):
            break
        errors[scale] = np.square(inverse @ targets / inverse.diagonal()[:, None]).sum()
    return min(errors, key=errors.__getitem__)


def _encode_targets(labels: np.ndarray) -> np.ndarray:
    one_hot = labels[:, None] == np.unique(labels)
    return one_hot - one_hot.mean(axis=0)


def _update_metric(
    metric: Metric, x: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> Metric:
    """The square root of the mean outer product of a regression's gradients."""
    points = metric.transform(x).astype("float64")
    points -= points.mean(axis=0)
    kernel = rbf_kernel(points, gamma=1)
    targets = _encode_targets(labels)
    if targets.shape[1] > _GRADIENT_OUTPUTS:
        targets = targets @ rng.standard_normal((targets.shape[1], _GRADIENT_OUTPUTS))
    factor = linalg.cho_factor(kernel + _RIDGE_PENALTY * np.eye(len(x)))
    width = x.shape[1]
    outer_products = np.zeros((width, width))
    ramp_squares = np.zeros(len(metric.scales))
    for coefficients in linalg.cho_solve(factor, targets).T:
        terms = kernel[:_GRADIENT_SAMPLES] * coefficients
        gradients = terms @ points - terms.sum(axis=1, keepdims=True) * points[:_GRADIENT_SAMPLES]
        column_gradients = gradients[:, :width] @ metric.projection.T
        outer_products += column_gradients.T @ column_gradients
        ramp_squares += np.square(gradients[:, width:] * metric.scales).sum(axis=0)
    if not outer_products.any():
        return metric
    diagonal = np.diag(outer_products.diagonal())
    values, vectors = np.linalg.eigh(
        outer_products + _DIAGONAL_SHRINKAGE * (diagonal - outer_products)
    )
    projection = vectors * np.sqrt(values.clip(0)) @ vectors.T
    return metric._replace(projection=projection, scales=np.sqrt(ramp_squares))
