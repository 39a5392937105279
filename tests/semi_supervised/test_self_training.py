import keras
import numpy as np
import pytest

import keras_corel as kc
from keras_corel.ops.graph import shrink_class_sizes
from tests.callbacks.test_tensorboard import read_scalars
from tests.helpers import (
    compute_class_means,
    compute_outputs,
    encode_samples,
    get_centroids,
    make_blobs,
    make_model,
)

X, Y = make_blobs(300, spread=0.6)


@pytest.mark.parametrize("method", ["graph", "hard", "soft"])
def test_each_method_converges_from_one_label_per_class(method, tmp_path):
    model = make_model(optimizer=keras.optimizers.Adam(1e-3), hidden=(32,))
    labels = np.eye(3) if method == "soft" else Y[:3]
    callbacks = [kc.CorelTensorBoard(tmp_path, 0)] if method == "graph" else []
    result = kc.self_train(
        model, X[:3], labels, X[3:], method=method, callbacks=callbacks, verbose=0
    )
    assert result.reason == "converged"
    assert (result.labels == Y[3:]).mean() > 0.95
    assert (compute_outputs(model, X).argmax(1) == Y).mean() > 0.95
    assert result.history["changed"][0] == result.history["assigned"][0] == 297
    assert result.history["changed"][-1] == 0
    if callbacks:
        logged_scalars = read_scalars(tmp_path / "train")
        assert logged_scalars["fit/confidence"] == pytest.approx(result.history["confidence"])


def test_hard_em_with_frozen_weights_equals_one_k_means_step():
    model = make_model(optimizer=keras.optimizers.SGD(0.0))
    x, y = make_blobs(100, spread=2)
    kc.update_centroids(model, x[:30], y[:30])
    expected = np.r_[y[:30], compute_outputs(model, x[30:]).argmax(1)]
    result = kc.self_train(model, x[:30], y[:30], x[30:], method="hard", epochs=1, verbose=0)
    assert result.reason == "max_epochs"
    np.testing.assert_array_equal(result.labels, expected[30:])
    np.testing.assert_allclose(
        get_centroids(model), compute_class_means(encode_samples(model, x), expected), atol=1e-5
    )


@pytest.mark.many_traces
def test_priors_exclude_pseudo_labels():
    model, unlabelled = make_model(), np.r_[X[Y == 0], X[Y > 0][:10]]
    kc.self_train(model, X[:6], Y[:6], unlabelled, epochs=1, verbose=0)
    assert not model.layers[-1].offsets.any()


@pytest.mark.many_traces
def test_out_of_distribution_cluster_is_excluded_and_samples_beyond_pool_size_are_predicted():
    x, y = make_blobs(800, 4, 20)
    model = make_model(width=20, hidden=(64,), optimizer=keras.optimizers.Adam(1e-4))
    result = kc.self_train(model, x[:3], y[:3], x, epochs=1, pool_size=400, verbose=0)
    assert result.history["assigned"][0] == pytest.approx(300, abs=25)
    np.testing.assert_array_equal(result.labels[y < 3], y[y < 3])


@pytest.mark.one_backend
def test_class_sizes_are_equalized_only_when_nearly_balanced():
    rng = np.random.default_rng(0)
    for concentration, expected_ratio in (([1.2, 1, 0.8], 1), ([10, 3, 1], 9)):
        probabilities = rng.dirichlet(concentration, 2000).astype("float32")
        class_sizes = shrink_class_sizes(probabilities).sum(axis=0)
        assert class_sizes[0] / class_sizes[2] == pytest.approx(expected_ratio, rel=0.15)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X[:3], Y[:3], X[:0]), "empty"),
        ((X[:0], Y[:0], X), "empty"),
        ((X[:3], Y[:3], X[:, :4]), r"shape \(None, 6\)"),
        ((X[:3], Y[:3], np.r_[X, X[:1] * np.nan]), "NaN"),
    ],
)
def test_invalid_data_raises_without_modifying_weights(data, message):
    model = make_model()
    initial_weights = model.get_weights()
    with pytest.raises(ValueError, match=message):
        kc.self_train(model, *data, verbose=0)
    np.testing.assert_equal(model.get_weights(), initial_weights)


@pytest.mark.one_backend
def test_string_inputs_are_supported():
    texts = np.array(["red apple", "blue car", "apple pie", "car park", "ripe apple"] * 4, object)
    vectorizer = keras.layers.TextVectorization(output_mode="multi_hot")
    vectorizer.adapt(texts)
    model = keras.Sequential(
        [keras.Input((), dtype="string"), vectorizer, keras.layers.Dense(64), kc.CentroidLayer(2)]
    )
    model.compile("adam", kc.CorelLoss())
    result = kc.self_train(
        model, texts[:2], [0, 1], list(texts), method="hard", epochs=1, verbose=0
    )
    assert result.labels.tolist() == [0, 1, 0, 1, 0] * 4
