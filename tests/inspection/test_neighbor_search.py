import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import keras_corel as kc
from keras_corel.ops.neighbors import find_nearest
from tests.helpers import fit_reference_whitening
from tests.inspection.helpers import CLASS_NAMES, X, Y, make_dataset, make_fitted_model


@pytest.mark.many_traces
@given(st.integers(1, 300), st.integers(1, 40))
def test_find_nearest_matches_brute_force_search(sample_count, k):
    squared_distances, indices = find_nearest(X[:9] + 0.1, X[:sample_count], k)
    expected = cdist(X[:9] + 0.1, X[:sample_count], "sqeuclidean")
    np.testing.assert_allclose(np.sort(squared_distances), np.sort(expected)[:, :k], atol=1e-4)
    np.testing.assert_allclose(
        squared_distances, np.take_along_axis(expected, indices, 1), atol=1e-4
    )


@pytest.mark.many_traces
@pytest.mark.parametrize("similarity", ["whitened", "cosine", "euclidean"])
def test_nearest_rows_ranks_by_layer_similarity(similarity):
    model, query = make_fitted_model(similarity=similarity, class_names=CLASS_NAMES), X[:4] + 0.3
    expected = {
        "whitened": fit_reference_whitening(X, Y)(query) @ fit_reference_whitening(X, Y)(X).T,
        "cosine": 1 - cdist(query, X, "cosine"),
        "euclidean": -cdist(query, X, "sqeuclidean") / 2 / X.var(axis=0).sum(),
    }[similarity]
    for data in [(X, CLASS_NAMES[Y]), (make_dataset(X, Y),)]:
        indices, similarities, labels = kc.nearest_rows(model, query, *data, k=10)
        np.testing.assert_allclose(similarities, -np.sort(-expected)[:, :10], atol=1e-4)
        np.testing.assert_allclose(
            similarities, np.take_along_axis(expected, indices, 1), atol=1e-4
        )
        np.testing.assert_array_equal(labels, CLASS_NAMES[Y[indices]])
    unlabelled_result = kc.nearest_rows(model, query, make_dataset(X[:3]))
    assert unlabelled_result.labels is None and unlabelled_result.rows.shape == (4, 3)
    with pytest.raises(ValueError, match="each of 300 samples. Received 299"):
        kc.nearest_rows(model, query, X, Y[1:])


@pytest.mark.many_traces
def test_nearest_rows_does_not_copy_samples():
    model, x = make_fitted_model(), np.tile(X, (3000, 1))
    tracemalloc.start()
    result = kc.nearest_rows(model, X[:2], x)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30 * len(x) and (result.rows % 300 == [[0], [1]]).all()


@pytest.mark.many_traces
def test_nearest_rows_rejects_shuffled_dataset():
    model = make_fitted_model()
    with pytest.raises(ValueError, match="shuffle=False"):
        kc.nearest_rows(model, X[:1], make_dataset(X).shuffle(50), k=5)
