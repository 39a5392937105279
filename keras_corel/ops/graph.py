"""Nearest-neighbor graphs in the latent space, and label propagation over them."""

import warnings

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn import config_context
from sklearn.decomposition import PCA
from sklearn.metrics import cohen_kappa_score

from keras_corel.ops.grouping import select_per_class
from keras_corel.ops.neighbors import find_nearest
from keras_corel.ops.threads import limit_threads

_MAX_DIMENSIONS = 64
_EPSILON = 1e-12
_NEIGHBOR_COUNT = 12
_DAMPING_FACTOR = 0.97  # The fraction of label mass propagated per step.
_MIN_STEPS = 30
_MAX_STEPS = 300
_MAX_MIXING = 0.03
_MIN_KAPPA_RATIO = 0.92
# The standard deviation of log class sizes that prediction errors cause in a balanced pool.
_LOG_SIZE_NOISE = 0.2


@config_context(transform_output="default")
def reduce_dimensions(points: np.ndarray) -> np.ndarray:
    """Projects `points` to at most `_MAX_DIMENSIONS` by PCA, to speed up neighbor search."""
    if min(points.shape) <= _MAX_DIMENSIONS or not np.ptp(points, axis=0).any():
        return points
    subsample = points[:: max(len(points) // 4000, 1)]
    with limit_threads(16 * _MAX_DIMENSIONS * subsample.size):
        pca = PCA(_MAX_DIMENSIONS, svd_solver="randomized", random_state=0)
        return pca.fit(subsample).transform(points)


def build_neighbor_graph(points: np.ndarray) -> tuple[sparse.csr_array, float]:
    """Builds a symmetric, degree-normalized k-nearest-neighbor affinity matrix.

    Also returns the median squared distance to the k-th neighbor, relative to the mean squared
    distance between any two points.
    """
    points = reduce_dimensions(points)
    point_count = len(points)
    k = min(_NEIGHBOR_COUNT, len(points) - 1)
    squared_distances, neighbor_indices = _find_neighbors(points, k)
    # Use the k-th neighbor's distance as a local bandwidth, to be invariant to density.
    weights = np.exp(-4 * squared_distances / squared_distances[:, -1:]).astype("float32")
    row_offsets = np.arange(point_count + 1) * k
    graph = sparse.csr_array(
        (weights.ravel(), neighbor_indices.ravel(), row_offsets), shape=(point_count, point_count)
    )
    graph = graph + graph.T
    scale = sparse.diags_array(graph.sum(axis=1) ** -0.5)
    mean_squared_distance = 2 * points.var(axis=0).sum() + 1e-12
    relative_edge_length = np.median(squared_distances[:, -1]) / mean_squared_distance
    return (scale @ graph @ scale).tocsr(), float(relative_edge_length)


def build_linkage_graph(points: np.ndarray) -> sparse.csr_array:
    """Builds a k-nearest-neighbor distance graph, with the shortest edges that connect it.

    Single-linkage clustering on it approximates that on the full distance matrix.
    """
    point_count = len(points)
    squared_distances, ends = _find_neighbors(points, min(_NEIGHBOR_COUNT, point_count - 1))
    edges = [
        (squared_distances.ravel(), np.arange(point_count).repeat(ends.shape[1]), ends.ravel())
    ]
    while True:
        squared_distances, starts, ends = map(np.concatenate, zip(*edges, strict=True))
        graph = sparse.csr_array(
            (np.sqrt(squared_distances, dtype="float64"), (starts, ends)),
            (point_count, point_count),
        )
        component_count, component_ids = connected_components(graph, directed=False)
        if component_count == 1:
            return graph.maximum(graph.T)
        # Boruvka step: add the shortest outgoing edge of every component except the largest.
        query_indices = np.flatnonzero(component_ids != np.bincount(component_ids).argmax())
        squared_distances, ends = find_nearest(
            points[query_indices], points, 1, (component_ids[query_indices], component_ids)
        )
        shortest = select_per_class(component_ids[query_indices], squared_distances[:, 0], 1)
        edges.append(
            (squared_distances[shortest, 0] + _EPSILON, query_indices[shortest], ends[shortest, 0])
        )


def _find_neighbors(points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The positive squared distances and indices of each point's `k` neighbors, nearest first."""
    squared_distances, indices = find_nearest(points, points, k + 1)
    order = np.lexsort((squared_distances, indices != np.arange(len(points))[:, None]))[:, 1:]
    squared_distances = np.take_along_axis(squared_distances, order, 1) + _EPSILON
    return squared_distances, np.take_along_axis(indices, order, 1)


def propagate_labels(graph: sparse.csr_array, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """The mass of each class at each node, given the `labels` of the first nodes."""
    mass = np.zeros((graph.shape[0], num_classes), "float32")
    seeds = (np.arange(len(labels)), labels)
    transition = (graph * _DAMPING_FACTOR).astype("float32")
    reached = np.zeros(len(mass), "float32")
    reached[: len(labels)] = 1
    for step in range(_MAX_STEPS):
        mass[seeds] += 1
        mass = transition @ mass
        previous_count = reached.sum()
        reached = np.sign(reached + transition @ reached)
        # Elongated classes need more steps to be covered.
        if step >= _MIN_STEPS and reached.sum() == previous_count:
            break
    return mass


def is_propagation_reliable(
    graph: sparse.csr_array, predictions: np.ndarray, mass: np.ndarray, strict: bool
) -> bool:
    """Whether the label `mass` of the last nodes is reliable, given the model's `predictions`.

    It is if classes barely mix or, unless `strict`, if its Cohen's kappa with `predictions` is
    close to that between adjacent nodes' predictions. Otherwise, as when a majority class forms no
    cluster, training on it costs up to a fifth of the accuracy.
    """
    reached = mass.any(axis=1)
    chance_level = 1 / mass.shape[1]
    reached_predictions = predictions[-len(mass) :][reached]
    mass = mass[reached]
    min_purity = 1 - _MAX_MIXING * (1 - chance_level)
    if not len(mass) or (mass.max(axis=1) / mass.sum(axis=1)).mean() > min_purity:
        return True
    if strict:
        return False
    # Kappa is NaN for a single class.
    with warnings.catch_warnings(action="ignore"):
        edge_kappa = cohen_kappa_score(*(predictions[ends] for ends in graph.nonzero()))
        kappa = cohen_kappa_score(reached_predictions, mass.argmax(axis=1))
        return not kappa < _MIN_KAPPA_RATIO * edge_kappa


def shrink_class_sizes(probabilities: np.ndarray) -> np.ndarray:
    """Rescales `probabilities` by James-Stein shrinkage of the log class sizes.

    This equalizes sizes whose differences prediction errors can explain, and leaves an imbalanced
    pool almost unchanged.
    """
    sizes = probabilities.sum(axis=0, dtype="float64")
    present = sizes > 0.5
    if present.sum() < 2:
        return probabilities
    offsets = np.log(sizes[present]) - np.log(sizes[present]).mean()
    target_sizes = np.exp(offsets * max(1 - _LOG_SIZE_NOISE**2 / max(offsets.var(), 1e-9), 0))
    target_sizes *= sizes[present].sum() / target_sizes.sum()
    scale = np.ones(len(sizes), "float32")
    for _ in range(10):
        totals = scale * ((1 / (probabilities @ scale)) @ probabilities)
        # Clip the scale, so that a class never absorbs samples that clearly belong to another.
        scale[present] = np.clip(scale[present] * target_sizes / totals[present], 1e-2, 1e2)
    return probabilities * scale / (probabilities @ scale)[:, None]
