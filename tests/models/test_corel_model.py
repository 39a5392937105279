import keras
import numpy as np
import pytest

import keras_corel as kc
from tests.helpers import (
    assert_centroids_equal_class_means,
    compute_class_means,
    compute_outputs,
    fit_model,
    get_centroids,
    make_blobs,
    make_model,
)


def wrap_and_compile(model, loss=None, optimizer=None, **arguments):
    corel_model = kc.CorelModel(model, **arguments)
    corel_model.compile(
        optimizer or keras.optimizers.Adam(0.01), loss or kc.CorelLoss(), metrics=["accuracy"]
    )
    return corel_model


def compute_reference_loss(kernel, x, y):
    """Compute the report's Eqs. 1 to 5 for a linear encoder, with all three lambdas equal to 1."""
    features = x @ kernel
    unit_features, unit_centroids = (
        vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        for vectors in (features, compute_class_means(features, y))
    )
    distances, is_true_class = (1 - unit_features @ unit_centroids.T) / 2, np.eye(3, dtype=bool)[y]
    centroid_distances = ((1 - unit_centroids @ unit_centroids.T) / 2)[~np.eye(3, dtype=bool)]
    return (
        distances[is_true_class].mean()
        - distances[~is_true_class].mean()
        - centroid_distances.mean()
    )


def test_gradient_flows_through_batch_centroids():
    x, y = make_blobs(30)
    dense = keras.layers.Dense(4, use_bias=False)
    model = keras.Sequential([keras.Input((6,)), dense, kc.CentroidLayer(3, "cosine")])
    kernel = dense.get_weights()[0].astype("float64")
    corel_model = wrap_and_compile(
        model, kc.CorelLoss(1, 1, 1, hardness=0), keras.optimizers.SGD(1.0)
    )
    loss = corel_model.fit(x, y, batch_size=30, verbose=0).history["loss"][0]
    assert loss == pytest.approx(compute_reference_loss(kernel, x, y), abs=1e-5)
    perturbations = np.eye(24).reshape(24, 6, 4) * 1e-5
    numerical_gradient = [
        (
            compute_reference_loss(kernel + delta, x, y)
            - compute_reference_loss(kernel - delta, x, y)
        )
        / 2e-5
        for delta in perturbations
    ]
    np.testing.assert_allclose(
        (kernel - dense.get_weights()[0]).ravel(), numerical_gradient, atol=1e-4
    )


@pytest.mark.parametrize("similarity", ["cosine", "euclidean"])
def test_running_centroids_equal_class_means_of_last_epoch(similarity):
    x, y = make_blobs()
    order = np.argsort(y)
    x, y = x[order], y[order]  # Sorted by label, so most batches omit most classes.
    model = make_model(hidden=(8,), similarity=similarity)
    corel_model = wrap_and_compile(model, optimizer=keras.optimizers.SGD(0.0), centroids="running")
    corel_model.fit(x + 5, y, shuffle=False, verbose=0)
    corel_model.fit(x, y, epochs=2, shuffle=False, validation_data=(x * 3, y), verbose=0)
    assert_centroids_equal_class_means(model, x, y)
    scores = compute_outputs(model, x)
    kc.update_centroids(model, x, y)
    np.testing.assert_allclose(scores, compute_outputs(model, x), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"centroids": "batch"}, {"centroids": "running"}, {"centroids": "stored", "rivals": 4}],
)
def test_each_centroid_mode_trains_saves_and_resumes(tmp_path, options):
    x, y = make_blobs(240, 12, spread=0.7)
    corel_model = wrap_and_compile(make_model(12, hidden=(32, 16)), **options)
    history = fit_model(corel_model, x, y, 8, validation_data=(x, y))
    assert history["val_loss"][-1] < history["val_loss"][0] - 0.002
    assert history["val_accuracy"][-1] > 0.9
    assert_centroids_equal_class_means(corel_model.model, x, y)
    corel_model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(
        compute_outputs(loaded, x), compute_outputs(corel_model, x), atol=1e-6
    )
    fit_model(loaded, x, y, 1)
    assert not np.allclose(get_centroids(loaded.model), get_centroids(corel_model.model))


def test_labels_do_not_leak_into_metrics():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(400, 300)).astype("float32"), rng.integers(0, 4, 400)
    corel_model = wrap_and_compile(make_model(4, 300, hidden=(128,)))
    history = corel_model.fit(x, y, validation_split=0.5, verbose=0).history
    assert max(history["accuracy"] + history["val_accuracy"]) < 0.36


def test_unsupported_configurations_raise():
    with pytest.raises(ValueError, match="no gradient"):
        wrap_and_compile(make_model(), kc.CorelLoss(centroid_repulsion=1), centroids="running")
    with pytest.raises(ValueError, match="one unweighted mean per class"):
        wrap_and_compile(make_model(similarity="mahalanobis"))
    with pytest.raises(ValueError, match="needs `loss=CorelLoss"):
        wrap_and_compile(make_model(), "mse")
    with pytest.raises(ValueError, match="below the 3 classes"):
        wrap_and_compile(make_model(), rivals=3)
    with pytest.raises((ValueError, RuntimeError), match="CentroidUpdate"):
        wrap_and_compile(make_model(), centroids="stored").fit(*make_blobs(), verbose=0)
