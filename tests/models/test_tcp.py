import keras
import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.cluster import DBSCAN, KMeans
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_corel as kc
from tests.helpers import compute_class_means, compute_outputs, make_blobs, to_numpy

X, Y = make_blobs(400, 8, 10)
LABELLED, UNLABELLED = (X[Y < 3], Y[Y < 3]), X[Y >= 3]


def test_loss_is_softmax_cross_entropy_over_anchors_and_scaled_centroids():
    model = kc.TcpModel(kc.build_encoder(10, [8]), 3, scale=5)
    labels = np.array([0, 2, -1, -2, -1, 1, -2, -2])
    features, anchors = compute_outputs(model.encoder, X[:8]), model.anchors.get_weights()[0].T
    centroids = np.stack([features[labels == cluster_id].sum(0) for cluster_id in (-1, -2)])
    centroids *= np.linalg.norm(anchors, axis=1).mean() / np.linalg.norm(
        centroids, axis=1, keepdims=True
    )
    logits = 5 * features @ np.r_[anchors, centroids].T
    expected = (
        logsumexp(logits, 1) - logits[np.arange(8), np.where(labels < 0, 2 - labels, labels)]
    ).mean()
    loss = model.compute_loss(X[:8], labels, model(X[:8], training=True))
    assert float(to_numpy(loss)) == pytest.approx(expected, abs=1e-5)
    np.testing.assert_allclose(compute_outputs(model, X[:8]), logits[:, :3], atol=1e-5)
    assert model.count_params() == model.encoder.count_params() + anchors.size


def test_batches_exclude_noise_and_small_clusters():
    unlabelled = np.r_[UNLABELLED, np.full((3, 10), 50), np.full((1, 10), -50)]
    batches = kc.TcpBatches(
        *LABELLED, unlabelled, DBSCAN(2, min_samples=3), clusters=4, cluster_rows=5
    )
    for x, labels in (batches[i] for i in range(len(batches))):
        assert np.abs(x).max() < 50
        assert np.bincount(-labels[labels < 0]).tolist() == [0, 5, 5, 5, 5]
        true_labels = Y[[np.flatnonzero((sample == X).all(axis=1))[0] for sample in x]]
        np.testing.assert_array_equal(true_labels[labels >= 0], labels[labels >= 0])
        assert all(len(set(true_labels[labels == -cluster_id])) == 1 for cluster_id in range(1, 5))


def test_model_trains_reclusters_saves_and_converts(tmp_path):
    model = kc.TcpModel(kc.build_encoder(10, [16], keep_input=0), 3)
    model.compile(keras.optimizers.Adam(0.02), metrics=["accuracy"])
    batches = kc.TcpBatches(*LABELLED, UNLABELLED, KMeans(5, random_state=0), recluster_every=4)
    initial_cluster_labels, angle_callback = batches.cluster_labels, kc.AnchorAngles(*LABELLED)
    history = model.fit(
        batches, epochs=10, validation_data=LABELLED, callbacks=[angle_callback], verbose=0
    ).history
    assert history["accuracy"][-1] == history["val_accuracy"][-1] == 1
    assert history["loss"][-1] < history["loss"][0] / 3
    assert history["anchor_angle"][-1] < history["anchor_angle"][0] - 20
    assert batches.cluster_labels is not initial_cluster_labels
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(compute_outputs(loaded, X), compute_outputs(model, X), atol=1e-5)
    assert np.isfinite(loaded.fit(batches, verbose=0).history["loss"]).all()
    extended = kc.add_classes(kc.from_softmax(model, *LABELLED), X[3:8], Y[3:8])
    assert (compute_outputs(extended, X).argmax(1) == Y).mean() > 0.95


@pytest.mark.parametrize("functional", [False, True])
def test_anchor_angles_and_from_softmax_match_class_means(functional):
    hidden_layer, output_layer = keras.layers.Dense(16, "relu"), keras.layers.Dense(3)
    model = keras.Sequential(
        [keras.Input((10,)), hidden_layer, output_layer, keras.layers.Softmax()]
    )
    model = keras.Model(model.inputs[0], model.outputs[0]) if functional else model
    model.compile("adam", "sparse_categorical_crossentropy")
    angle_callback = kc.AnchorAngles(*LABELLED)
    model.fit(*LABELLED, epochs=2, callbacks=[angle_callback], verbose=0)
    means = compute_class_means(compute_outputs(hidden_layer, LABELLED[0]), LABELLED[1])
    centred_means, centred_anchors = (
        vectors - vectors.mean(0) for vectors in (means, output_layer.get_weights()[0].T)
    )
    cosines = (
        (centred_means * centred_anchors).sum(1)
        / np.linalg.norm(centred_means, axis=1)
        / np.linalg.norm(centred_anchors, axis=1)
    )
    np.testing.assert_allclose(angle_callback.angles[-1], np.degrees(np.arccos(cosines)), atol=0.01)
    converted = kc.from_softmax(model, *LABELLED, class_names=["a", "b", "c"])
    np.testing.assert_allclose(to_numpy(converted.layers[-2].centroids), means, atol=1e-5)
    assert hidden_layer not in converted.layers
    assert converted.evaluate(*LABELLED, verbose=0)[1] > 0.95


@pytest.mark.one_backend
def test_from_softmax_preserves_accuracy_and_rejects_held_out_digit():
    images, digits = load_digits(return_X_y=True)
    is_known, nines = digits < 9, images[digits == 9] / 16
    x, x_test, y, y_test = train_test_split(images[is_known] / 16, digits[is_known], random_state=0)
    model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dense(9, "softmax")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(x, y, epochs=20, verbose=0)
    converted = kc.from_softmax(model, x, y)
    softmax_accuracy, centroid_accuracy = (
        classifier.evaluate(x_test, y_test, verbose=0)[1] for classifier in (model, converted)
    )
    assert centroid_accuracy > softmax_accuracy - 0.01
    assert kc.calibrate(converted, x_test, y_test, out_of_scope=nines).let_through < len(nines) / 2


@pytest.mark.one_backend
def test_from_softmax_selects_mahalanobis_when_cosine_is_less_accurate():
    rng, y = np.random.default_rng(0), np.arange(600) % 2
    x = rng.normal(size=(600, 2)) * [0.1, 5] + np.outer(y, [1, 0])  # Two anisotropic classes.
    model = keras.Sequential([keras.Input((2,)), keras.layers.Identity(), keras.layers.Dense(2)])
    converted = kc.from_softmax(model, x, y)
    assert converted.layers[-2].similarity == "mahalanobis"
    assert (kc.answer(converted, x).label == y).all()
    assert (
        kc.from_softmax(model, *make_blobs(classes=2, width=2), covariance="class")
        .layers[-2]
        .covariance
        == "class"
    )


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda: kc.TcpBatches(*LABELLED, UNLABELLED[:0]), "at least one sample"),
        (lambda: kc.TcpBatches(X[:0], Y[:0], UNLABELLED), "at least one sample"),
        (lambda: kc.TcpBatches(*LABELLED, UNLABELLED[:, :3]), "sample shape of `x`"),
        (lambda: kc.TcpBatches(*LABELLED, UNLABELLED[:5]), "Lower `cluster_rows`"),
        (
            lambda: kc.TcpModel(kc.build_encoder(10), 2).fit(kc.TcpBatches(*LABELLED, UNLABELLED)),
            "0 to 1",
        ),
        (lambda: kc.TcpModel(kc.build_encoder(10), 3).compile("adam", "mse"), "its own loss"),
        (lambda: kc.from_softmax(kc.build_encoder(10), *LABELLED), "Dense layer"),
    ],
)
def test_invalid_input_raises(operation, message):
    with pytest.raises(ValueError, match=message):
        operation()
