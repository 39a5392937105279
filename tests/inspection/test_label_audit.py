import pickle

import keras
import numpy as np
import pytest

import keras_corel as kc
from tests.helpers import make_blobs, make_model
from tests.inspection.helpers import CLASS_NAMES, X, Y, make_dataset, make_fitted_model


def test_suspect_rows_scores_label_errors_and_suggests_true_labels():
    y = np.where(np.arange(300) % 10 == 0, (Y + 1) % 3, Y)
    result = kc.suspect_rows(make_fitted_model(y=y, class_names=CLASS_NAMES), X, y, k=40)
    np.testing.assert_array_equal(np.sort(result[:30]), np.arange(0, 300, 10))
    assert result.score[:30].mean() > 0.7 and result.score[30] < 0.1
    np.testing.assert_array_equal(result.suggested, CLASS_NAMES[Y[result]])
    assert (np.diff(result.score) <= 0).all()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result[:3])).score, result.score[:3])
    sorted_result = result.copy()
    sorted_result.sort()
    np.testing.assert_array_equal(sorted_result.score, result.score[np.argsort(result)])


@pytest.mark.many_traces
def test_suspect_rows_excludes_each_sample_from_its_centroid():
    """With 3 samples per class in 500 dimensions, each is nearest to its label's centroid."""
    x, true_labels = make_blobs(60, 20, width=500, spread=4)
    y = np.r_[true_labels[[1, 0]], true_labels[2:]]
    model = make_fitted_model(x, y, 20, similarity="cosine")
    assert (kc.answer(model, x).label == y).all()
    result = kc.suspect_rows(model, x, y, k=2)
    assert set(result) == {0, 1} and (result.suggested == true_labels[result]).all()


@pytest.mark.many_traces
def test_suspect_rows_detects_label_errors_memorized_by_encoder():
    y = np.where(np.arange(300) % 10 == 0, (Y + 1) % 3, Y)
    x = np.c_[X, np.random.default_rng(0).normal(size=(300, 60))].astype("float32")
    model = make_model(3, 66, hidden=(256,))
    model.fit(x, y, 50, 40, verbose=0, callbacks=[kc.CentroidUpdate()])
    assert (kc.answer(model, x).label == y)[::10].mean() > 0.7
    for data in [(x, y), (make_dataset(x, y),)]:
        assert (kc.suspect_rows(model, *data, k=30) % 10 == 0).mean() > 0.9


@pytest.mark.many_traces
def test_suspect_rows_treats_token_ids_as_bag_of_words():
    """The encoder is untrained, so its single output feature is uninformative."""
    rng, y = np.random.default_rng(0), np.where(np.arange(300) % 10 == 0, (Y + 1) % 3, Y)
    x = rng.permuted(
        np.c_[3 * rng.integers(1, 9, (300, 4)) + Y[:, None], np.zeros((300, 3))], axis=1
    )
    encoder_layers = [keras.layers.Embedding(30, 1), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((7,)), *encoder_layers, kc.CentroidLayer(3)])
    kc.update_centroids(model, x, y)
    assert (kc.suspect_rows(model, x, y, k=30) % 10 == 0).mean() > 0.9


def test_suspect_rows_returns_mislabelled_indices():
    model, (x, y) = make_model(hidden=(), class_names=["a", "b", "c"]), make_blobs(spread=0.2)
    y[[5, 17]] = 0
    kc.update_centroids(model, x, y)
    assert set(kc.suspect_rows(model, x, y, k=2)) == {5, 17}
