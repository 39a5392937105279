"""Infers groups of near-duplicate samples, for data that comes without `groups`.

Repeated measurements, texts from one template and shots of one object get optimistic scores
if they lie on both sides of a split.
"""

from collections.abc import Iterator

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from scipy.stats import binom
from sklearn.metrics import euclidean_distances

from keras_corel.data.batches import factorize_keys, hash_samples
from keras_corel.ops.grouping import group_indices
from keras_corel.ops.neighbors import find_nearest

# Values of `radius`. Photos from one shoot can differ as much as those of the whole class.
TABLE_RADIUS = 0.05
EMBEDDING_RADIUS = 0.4
IMAGE_RADIUS = 1.0

_BLOCK_SIZE = 1024  # Clustering is quadratic, so a larger class is split into blocks.
_MAX_PROBE_COUNT = 2048
_SIGNIFICANCE = 0.005
# A sample that repeats this often is a common value, which new data will contain too.
_COMMON_COUNT = 10
_COMMON_FRACTION = 0.01


def infer_groups(x: np.ndarray, labels: np.ndarray, radius: float) -> np.ndarray:
    """A group index for each sample, by average-linkage clustering within each class.

    `radius` is the largest mean squared distance within a group, as a fraction of that within a
    typical class.
    """
    rng = np.random.default_rng(0)
    blocks = [
        block
        for indices in group_indices(labels).values()
        for block in _split_into_blocks(x, indices, rng)
        if len(block) > 1
    ]
    variances = [x[indices].var(axis=0, ddof=1).sum() for indices in blocks]
    max_distance = radius * 2 * float(np.median(variances or 0))
    singletons = np.arange(len(labels))
    groups = singletons.copy()
    for block in blocks:
        points = x[block] - x[block].mean(axis=0)
        distances = squareform(euclidean_distances(points, squared=True), checks=False)
        clusters = fcluster(linkage(distances, "average"), max_distance, "distance")
        first_indices, clusters = factorize_keys(clusters)
        groups[block] = block[first_indices[clusters]]

    _, values = factorize_keys(hash_samples(x))
    is_common = np.bincount(values)[values] > max(_COMMON_COUNT, _COMMON_FRACTION * len(x))
    # Holding out the majority of a class would leave too few samples to fit it.
    is_majority = 2 * np.bincount(groups)[groups] > np.bincount(labels)[labels]
    is_ungrouped = is_common | is_majority
    groups[is_ungrouped] = singletons[is_ungrouped]
    return groups if _groups_predict_each_other(x, labels, groups, rng) else singletons


def _split_into_blocks(
    x: np.ndarray, indices: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Bisects along random directions, which rarely separate two near-duplicates."""
    if len(indices) <= _BLOCK_SIZE:
        yield indices
        return
    projections = x[indices] @ rng.standard_normal(x.shape[1], "float32")
    for half in np.array_split(indices[np.argsort(projections)], 2):
        yield from _split_into_blocks(x, half, rng)


def _groups_predict_each_other(
    x: np.ndarray, labels: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> bool:
    """Whether a group's nearest other group predicts its class better than chance.

    If not, a model can only serve new samples of the same groups, such as the same products.
    """
    representatives = rng.permutation(np.unique(groups))[: 4 * _MAX_PROBE_COUNT]
    probes = representatives[np.bincount(groups)[representatives] > 1][:_MAX_PROBE_COUNT]
    if not len(probes):
        return False
    neighbors = find_nearest(x[probes], x[representatives], 1, (probes, representatives))[1][:, 0]
    correct_count = np.sum(labels[representatives[neighbors]] == labels[probes])
    chance = np.bincount(labels[representatives])[labels[probes]].mean() / len(representatives)
    return bool(binom.sf(correct_count - 1, len(probes), chance) < _SIGNIFICANCE)
