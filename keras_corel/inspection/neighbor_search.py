"""Streaming nearest-neighbor search over a user's samples."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from keras_corel.checks import check_count
from keras_corel.data import datasets
from keras_corel.data.batches import Batch, as_labels
from keras_corel.engine.data_adapter import DataAdapter, iterate_unlabelled_batches
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import Network, TrainedModel, find_network
from keras_corel.engine.sample_order import iterate_in_fixed_order
from keras_corel.ops.neighbors import find_nearest
from keras_corel.type_aliases import InputData

# The limit on queries times `k`, at which a search takes about 2 GiB.
MAX_RESULTS = 2**24


class Neighbors(NamedTuple):
    """Each field is `(queries, k)`, with the nearest sample first."""

    rows: np.ndarray  # Sample indices.
    similarity: np.ndarray
    labels: np.ndarray | None


@with_model_lock
def nearest_rows(
    model: TrainedModel,
    query: InputData,
    x: InputData,
    y: InputData | None = None,
    k: int = 5,
    *,
    layer: str | None = None,
) -> Neighbors:
    """Nearest-neighbor search: finds the samples of `x` most similar to each query.

    It reads `x` in batches and keeps only the top `k` per query, so `x` can have any length.

    Args:
        model: A trained model, or a fitted estimator.
        query: The samples to explain, in a format that `update_centroids` accepts.
        x: The samples to search. A dataset must iterate in a fixed order.
        y: The labels, if any, when `x` is not a dataset.
        k: The maximum number of neighbors per query.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        `rows`, the indices into `x`; their `similarity` to the query, by the layer's own measure;
        and their `labels`, or None. Each is `(queries, k)`, with the nearest first.

    Examples:
        >>> found = kc.nearest_rows(model, x[1:2], x, y, k=3)
        >>> int(found.rows[0, 0]), found.labels.tolist()
        (1, [['dog', 'dog', 'dog']])
    """
    network = find_network(model, layer)
    k = check_count("k", k)
    network.layer.require_centroids()
    state = network.layer.get_shared_state()
    similarity = network.layer.similarity_function

    def project_batch(batch: Batch) -> Batch:
        return batch._replace(x=network.layer.project(network.encode(batch.x), state))

    queries = np.concatenate(
        [project_batch(batch).x for batch in iterate_unlabelled_batches(network, query)]
    )
    if len(queries) * k > MAX_RESULTS:
        raise ValueError(
            f"Expected at most {MAX_RESULTS:,} results. Received {len(queries):,} queries and "
            f"{k=}. Pass fewer queries or a smaller `k`."
        )
    if network.estimator is not None:
        # A directory need not have one subdirectory per class.
        with contextlib.suppress(ValueError):
            x, y = network.estimator.preprocessor_.resolve_labels(x, y)
    dataset = DataAdapter(network, x, y, labelled=None) if datasets.is_dataset(x) else None
    # `DataAdapter` would hold a pretrained encoder's embeddings of all samples in memory.
    if dataset is None:
        batches = iterate_unlabelled_batches(network, x)
    else:
        batches = iterate_in_fixed_order(dataset)
    (squared_distances, indices, class_indices), sample_count = _search_batches(
        queries, map(project_batch, batches), k
    )
    labels = None
    if y is not None:
        labels = network.resolve_edited_labels(_gather_labels(indices, network, y, sample_count))
    if dataset is not None and dataset.labelled:
        labels = network.classes.decode_labels(class_indices)
    return Neighbors(indices, similarity.max_similarity - squared_distances / 2, labels)


def _gather_labels(
    indices: np.ndarray, network: Network, y: InputData, sample_count: int
) -> np.ndarray:
    labels = np.atleast_1d(as_labels(network.select_output(y)))
    if len(labels) != sample_count:
        raise ValueError(
            f"Expected a label for each of {sample_count} samples. Received {len(labels)}."
        )
    selected = labels.reshape(sample_count, -1)[indices]
    return selected[..., 0] if selected.shape[-1] == 1 else selected.argmax(axis=-1)  # One-hot.


def _search_batches(
    queries: np.ndarray, batches: Iterable[Batch], k: int
) -> tuple[list[np.ndarray], int]:
    """The top `k` squared distances, indices and labels, nearest first, and the sample count."""
    nearest = [np.empty((len(queries), 0), dtype) for dtype in ("float32", int, int)]
    start = 0
    for points, labels, weights in batches:
        if len(usable := np.flatnonzero(weights)):
            squared_distances, positions = find_nearest(queries, points[usable], k)
            candidates = squared_distances, start + usable[positions], labels[usable[positions]]
            merged = [np.c_[old, new] for old, new in zip(nearest, candidates, strict=True)]
            order = np.lexsort((merged[1], merged[0]))[:, :k]
            nearest = [np.take_along_axis(array, order, axis=1) for array in merged]
        start += len(labels)
    return nearest, start
