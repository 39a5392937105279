"""Novel class discovery: clusters out-of-distribution samples (section 5)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from sklearn.cluster import HDBSCAN

from keras_corel.checks import check_count
from keras_corel.data.batches import concatenate_batches, hash_samples, slice_batch
from keras_corel.data.datasets import is_dataset
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import TrainedModel, find_network
from keras_corel.ops.graph import build_linkage_graph, reduce_dimensions
from keras_corel.ops.neighbors import find_nearest
from keras_corel.ops.similarity import select_top_k
from keras_corel.type_aliases import InputData, Tensor

_MAX_SAMPLE_COUNT = 10_000
_NEIGHBOR_COUNT = 8


class Proposal(NamedTuple):
    """A candidate class. Accept it with `add_classes(model, x[proposal.rows])`."""

    rows: np.ndarray  # Sample indices, the nearest to the cluster mean first.

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def typical(self) -> np.ndarray:
        return self.rows[:5]


@with_model_lock
def discover_classes(
    model: TrainedModel, x: InputData, min_size: int = 7, *, layer: str | None = None
) -> list[Proposal]:
    """Clusters the samples of `x` that a calibrated model rejects into classes, largest first.

    Args:
        model: A model or estimator on which `calibrate` has set a threshold.
        x: Unlabelled arrays. A very large pool is sampled: see docs/scale.md.
        min_size: The minimum number of samples per class. Only the first of duplicate samples is
            used.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        A list of proposals, each with its `rows` (the most typical first), their `size`, and the
        five most `typical`. Accept one with `add_classes(model, x[proposal.rows], ...)`.

    Examples:
        >>> _ = kc.calibrate(model, x_val, y_val)
        >>> pool = np.concatenate([x, -x[y == 0]])  # The last 40 samples are of a new class.
        >>> bool(kc.discover_classes(model, pool)[0].typical.min() >= len(x))
        True
    """
    check_count("min_size", min_size, minimum=2)
    network = find_network(model, layer)
    threshold = network.get_calibration().threshold
    if threshold is None:
        raise ValueError(
            "Discovery needs a rejection threshold, and the model has none. Call "
            "`calibrate(model, x_val, y_val)` first."
        )
    if is_dataset(x):
        raise ValueError(
            "`x` must be arrays, because discovery returns sample indices. Received a dataset."
        )
    adapter = DataAdapter(network, x, labelled=False)
    assert adapter.arrays is not None

    def score_batch(points: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        layer = network.layer
        scores = network.layer.compute_scores(points)
        return (
            *select_top_k(layer.decision_rule.compute_similarities(scores), 2),
            layer.score_in_distribution(points, scores),
        )

    scores, top_classes, in_distribution_scores, *_ = network.reduce(
        "discovery", score_batch, adapter
    )
    # Deduplicate, because duplicates would form a dense cluster.
    usable = np.zeros(len(in_distribution_scores), bool)
    usable[np.unique(hash_samples(adapter.arrays.x), return_index=True)[1]] = True
    usable &= adapter.arrays.weights > 0
    rejected = (in_distribution_scores < threshold) & usable
    # Subsample uniformly, to preserve the ratio of rejected to accepted samples.
    sampling_rate = min(
        _MAX_SAMPLE_COUNT / max(int(rejected.sum()), 1),
        4 * _MAX_SAMPLE_COUNT / max(int(usable.sum()), 1),
    )
    sampled = np.random.default_rng(0).random(len(rejected)) < sampling_rate
    selected = np.flatnonzero(sampled & usable)
    if rejected[selected].sum() < min_size:
        return []
    encoded = concatenate_batches(
        list(adapter.with_batch(slice_batch(adapter.arrays, selected)).iterate_encoded())
    ).x
    # Add the known classes nearest to the rejected samples as seed clusters. A new class must be
    # separable from them, and they let HDBSCAN find a single new cluster.
    nearby_classes = np.argsort(
        -np.bincount(top_classes[rejected, 0], minlength=network.layer.num_classes)
    )
    state = network.layer.get_state()
    max_class_count = _MAX_SAMPLE_COUNT // 4 // min_size + 1
    nearby_classes = nearby_classes[state["counts"][nearby_classes] > 0][:max_class_count]
    points, centroids = map(network.layer.project, (encoded, state["centroids"][nearby_classes]))
    clusters = _find_clusters(
        points, centroids, _NoveltyFilter(points, scores[selected], rejected[selected]), min_size
    )
    return [Proposal(selected[cluster]) for cluster in sorted(clusters, key=len, reverse=True)]


class _NoveltyFilter:
    """Selects novel samples by their top two scores and those of their neighbors."""

    def __init__(self, points: np.ndarray, scores: np.ndarray, rejected: np.ndarray) -> None:
        # A new class that resembles known ones has high scores but a small margin.
        self.margins = scores[:, 0] - scores[:, 1]
        fit_scores = scores[:, 0] + self.margins
        reference = ~rejected if not rejected.all() else rejected
        # Neighbor search dominates the run time, so query only rejected samples and the lowest
        # quartile.
        reduced = reduce_dimensions(points)
        queried = rejected | (fit_scores <= np.quantile(fit_scores[reference], 0.25))
        neighbors = find_nearest(reduced[queried], reduced, _NEIGHBOR_COUNT)[1]
        self.neighbor_fit_scores = fit_scores.copy()
        self.neighbor_rejection_rates = np.zeros(len(rejected))
        self.neighbor_fit_scores[queried] = fit_scores[neighbors].mean(1)
        self.neighbor_rejection_rates[queried] = rejected[neighbors].mean(1)
        self.fit_threshold = np.quantile(fit_scores[reference], 0.1)
        self.margin_threshold = 0.4 * np.median(self.margins[reference])
        fit_quantile = np.quantile(self.neighbor_fit_scores, min(1.3 * rejected.mean(), 1))
        self.candidates = np.flatnonzero(
            rejected | (self.neighbor_fit_scores < min(fit_quantile, self.fit_threshold))
        )

    def is_novel(self, indices: np.ndarray) -> bool:
        """Some samples of known classes are rejected too, but most of their neighbors are not."""
        has_low_margin = self.margins[indices].mean() < self.margin_threshold
        has_low_fit = self.neighbor_fit_scores[indices].mean() < self.fit_threshold
        return bool(
            self.neighbor_rejection_rates[indices].mean() > 0.5 or (has_low_margin and has_low_fit)
        )


def _find_clusters(
    points: np.ndarray, centroids: np.ndarray, novelty_filter: _NoveltyFilter, min_size: int
) -> Iterator[np.ndarray]:
    all_points = np.concatenate(
        [points[novelty_filter.candidates], np.repeat(centroids, min_size, axis=0)]
    )
    graph = build_linkage_graph(reduce_dimensions(all_points))
    labels = HDBSCAN(min_size, 1, metric="precomputed", copy=False).fit_predict(graph)
    for label in range(labels.max() + 1):
        members = novelty_filter.candidates[labels[: len(novelty_filter.candidates)] == label]
        if len(members) >= min_size and novelty_filter.is_novel(members):
            offsets = points[members] - points[members].mean(axis=0)
            yield members[np.argsort(np.square(offsets).sum(axis=1))]
