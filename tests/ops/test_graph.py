import numpy as np
import pytest
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs
from threadpoolctl import threadpool_info, threadpool_limits

from keras_corel.ops.graph import build_linkage_graph
from keras_corel.ops.neighbors import find_nearest
from keras_corel.ops.threads import limit_threads

pytestmark = pytest.mark.one_backend


@pytest.mark.parametrize("offset", [0, 3000])
def test_linkage_graph_contains_the_minimum_spanning_tree(offset):
    points = make_blobs(900, 5, centers=12, cluster_std=0.3, random_state=0)[0] + offset
    trees = (
        minimum_spanning_tree(graph)
        for graph in (build_linkage_graph(points), cdist(points, points))
    )
    np.testing.assert_allclose(*(np.sort(tree.data) for tree in trees), atol=1e-3)


def test_duplicate_points_stay_connected():
    graph = build_linkage_graph(np.repeat([[0.0, 0.0], [3.0, 4.0]], 40, axis=0))
    edge_lengths = np.sort(minimum_spanning_tree(graph).data)
    np.testing.assert_allclose(edge_lengths, [0] * 78 + [5], atol=1e-2)


def test_limit_threads_uses_one_thread_for_small_workloads_and_restores_the_count():
    def get_thread_counts():
        return [pool["num_threads"] for pool in threadpool_info()]

    initial_counts = get_thread_counts()
    with limit_threads(1e15):
        assert get_thread_counts() == initial_counts
    with pytest.raises(KeyError), limit_threads(1), limit_threads(1):
        assert min(get_thread_counts()) == 1
        raise KeyError
    assert get_thread_counts() == initial_counts


@pytest.mark.parametrize("thread_count", [1, 3])
def test_find_nearest_is_exact_for_any_thread_count(thread_count):
    points = np.random.default_rng(0).normal(size=(3000, 4))
    with threadpool_limits(thread_count):
        squared_distances, _ = find_nearest(points, points, 3)
        assert {pool["num_threads"] for pool in threadpool_info()} == {thread_count}
    expected = np.sort(cdist(points, points, "sqeuclidean"))[:, :3]
    np.testing.assert_allclose(np.sort(squared_distances), expected, atol=1e-4)
