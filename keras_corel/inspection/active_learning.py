"""Active learning: selects the most informative unlabelled samples."""

import numpy as np
from keras import ops
from sklearn.cluster import KMeans

from keras_corel.checks import check_count
from keras_corel.data.batches import Batch, factorize_keys, hash_samples, slice_batch
from keras_corel.engine import value_checks
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import Network, TrainedModel, find_network
from keras_corel.engine.sample_order import iterate_in_fixed_order
from keras_corel.ops.graph import reduce_dimensions
from keras_corel.ops.grouping import select_per_class
from keras_corel.ops.similarity import select_top_k
from keras_corel.type_aliases import InputData, Tensor

MAX_COUNT = 10_000
_CANDIDATE_FRACTION = 0.3
_MAX_CANDIDATES = 5000
# Out-of-distribution candidates per low-margin one. A higher ratio costs accuracy when no class is
# missing.
_OUT_OF_DISTRIBUTION_RATIO = 0.2


@with_model_lock
def rows_to_label(
    model: TrainedModel, pool: InputData, count: int, *, seed: int = 0, layer: str | None = None
) -> np.ndarray:
    """Active learning: selects a diverse batch of the most informative samples to label.

    Candidates have a small margin between their top two classes, or a low in-distribution score.
    Empty samples and duplicates are never selected.

    Args:
        model: A trained model, or a fitted estimator.
        pool: Unlabelled samples, in a format that `update_centroids` accepts. A dataset must
            iterate in a fixed order.
        count: The maximum number of samples to return. At most 10,000.
        seed: The random seed.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        Indices into `pool`, the most uncertain sample first.

    Examples:
        >>> pool = np.r_[x_val, [(x[0] + x[1]) / 2]]  # The last sample is half cat and half dog.
        >>> len(x_val) in kc.rows_to_label(model, pool, 5)
        True
    """
    network = find_network(model, layer)
    seed = check_count("seed", seed, minimum=0)
    if check_count("count", count) > MAX_COUNT:
        raise ValueError(
            f"`count` must be at most {MAX_COUNT:,}. Received: {count=}. Label one batch, retrain, "
            "and call `rows_to_label` again."
        )
    adapter = DataAdapter(network, pool, labelled=False)
    ranked = _rank_by_uncertainty(network, adapter)
    if len(ranked) <= count:
        return ranked
    candidate_count = min(int(_CANDIDATE_FRACTION * len(ranked)), _MAX_CANDIDATES)
    candidates = ranked[: max(candidate_count, 3 * count)]
    return candidates[_select_diverse(_project_samples(adapter, candidates), count, seed)]


def _rank_by_uncertainty(network: Network, adapter: DataAdapter) -> np.ndarray:
    """The indices of the distinct, non-empty samples, the most uncertain first."""
    layer = network.layer
    hashes = []

    def compute_uncertainty(representations: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        scores = layer.compute_scores(representations)
        top_scores = select_top_k(scores, 2)[0]
        margins = ops.subtract(top_scores[:, 0], top_scores[:, 1])
        return margins, layer.score_in_distribution(representations, scores)

    def hash_and_mask(batch: Batch) -> Batch:
        hashes.append(hash_samples(batch.x))
        return batch._replace(weights=batch.weights * ~value_checks.find_empty_samples(batch.x))

    *results, _, weights = network.reduce(
        "uncertainty", compute_uncertainty, map(hash_and_mask, iterate_in_fixed_order(adapter))
    )
    indices = factorize_keys(np.concatenate(hashes))[0]
    indices = indices[weights[indices] > 0]
    margin_ranks, in_distribution_ranks = (
        x[indices].argsort(kind="stable").argsort() for x in results
    )
    ranks = np.minimum(margin_ranks, in_distribution_ranks / _OUT_OF_DISTRIBUTION_RATIO)
    return indices[ranks.argsort(kind="stable")]


def _project_samples(adapter: DataAdapter, indices: np.ndarray) -> np.ndarray:
    network = adapter.network
    sorted_indices = np.sort(indices)
    if adapter.arrays is not None:
        encoded = [
            batch.x
            for batch in adapter.with_batch(
                slice_batch(adapter.arrays, sorted_indices)
            ).iterate_encoded()
        ]
    else:
        encoded = []
        start = 0
        for batch in adapter:
            end = start + len(batch.labels)
            in_batch = (sorted_indices >= start) & (sorted_indices < end)
            if in_batch.any():
                encoded.append(network.encode(batch.x)[sorted_indices[in_batch] - start])
            start = end
    return network.layer.project(np.concatenate(encoded)[np.searchsorted(sorted_indices, indices)])


def _select_diverse(points: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The index of the point nearest each of `count` k-means centers. Early points weigh more."""
    weights = np.linspace(1, 0, len(points), endpoint=False) ** 2
    # Add jitter: distinct samples may have equal representations, which k-means cannot split.
    jitter = np.random.default_rng(seed).normal(0, 1e-6, (len(points), 1))
    points = reduce_dimensions(points) + jitter
    kmeans = KMeans(count, n_init=1, max_iter=10, random_state=seed)
    cluster_ids = kmeans.fit_predict(points, sample_weight=weights)
    distances = np.linalg.norm(points - kmeans.cluster_centers_[cluster_ids], axis=1)
    selected = np.zeros(len(points), bool)
    selected[select_per_class(cluster_ids, distances, 1)] = True
    return np.sort(np.argsort(~selected, kind="stable")[:count])  # A cluster may be empty.
