"""Brute-force k-nearest-neighbor search, about three times as fast as scikit-learn's."""

import numpy as np

from keras_corel.ops.threads import run_in_threads

_BLOCK_SIZE = 16
_MAX_PAIRS_PER_BATCH = 2**21  # Sized to fit the CPU cache.


def find_nearest(
    queries: np.ndarray,
    points: np.ndarray,
    k: int,
    group_ids: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The squared distances and indices of each query's `k` nearest `points`, unsorted.

    `group_ids` holds an ID per query and per point. A query skips the points with its own ID.
    """
    k = min(k, len(points))
    block_count = -(-len(points) // _BLOCK_SIZE)
    # Center the data, because float32 would lose small differences.
    mean = points[:: len(points) // 256 + 1].mean(axis=0)
    queries = queries - mean
    points = points - mean
    # One matmul gives the squared distances minus the query's squared norm. Padding columns get the
    # maximum distance.
    point_matrix = np.zeros((points.shape[1] + 1, block_count * _BLOCK_SIZE), "float32")
    point_matrix[-1] = np.finfo("float32").max
    point_matrix[:, : len(points)] = np.c_[-2 * points, np.einsum("ij,ij->i", points, points)].T
    query_matrix = np.pad(queries.astype("float32"), [(0, 0), (0, 1)], constant_values=1)
    squared_distances = np.empty((len(query_matrix), k), "float32")
    indices = np.empty((len(query_matrix), k), int)
    batch_size = max(_MAX_PAIRS_PER_BATCH // point_matrix.shape[1], 1)

    def search_batch(batch: slice) -> None:
        values = query_matrix[batch] @ point_matrix
        if group_ids is not None:
            values[:, : len(points)][group_ids[0][batch, None] == group_ids[1]] = np.inf
        # The `k` smallest values lie in the `k` blocks with the smallest minima.
        candidates = _select_smallest(
            values.reshape(len(values), _BLOCK_SIZE, block_count).min(axis=1), min(k, block_count)
        )
        candidates = (candidates[:, None] + block_count * np.arange(_BLOCK_SIZE)[:, None]).reshape(
            len(values), -1
        )
        indices[batch] = np.take_along_axis(
            candidates, _select_smallest(np.take_along_axis(values, candidates, 1), k), 1
        )
        squared_distances[batch] = np.take_along_axis(values, indices[batch], axis=1)

    run_in_threads(
        search_batch,
        [slice(start, start + batch_size) for start in range(0, len(query_matrix), batch_size)],
    )
    return (squared_distances + np.einsum("ij,ij->i", queries, queries)[:, None]).clip(0), indices


def _select_smallest(values: np.ndarray, k: int) -> np.ndarray:
    return np.argpartition(values, k - 1, axis=1)[:, :k]
