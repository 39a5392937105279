import keras
import numpy as np
import pytest
from scipy.special import expit, softmax

import keras_corel as kc
from tests.helpers import compute_outputs, fit_model, make_blobs, make_model


def make_calibrated_model(**layer_options):
    model = make_model(hidden=(32,), **layer_options)
    kc.update_centroids(model, *make_blobs())
    kc.calibrate(model, *make_blobs(seed=1), accept=0.9)
    return model


def test_probabilities_are_calibrated_and_acceptance_rate_matches_accept():
    model = make_model(10, hidden=(), similarity="euclidean")
    kc.update_centroids(model, *make_blobs(2000, 10, spread=2))
    temperature, _ = kc.calibrate(model, *make_blobs(2000, 10, seed=1, spread=2), accept=0.8)
    x, y = make_blobs(4000, 10, seed=2, spread=2)
    probabilities = compute_outputs(kc.serving_model(model, "probabilities"), x)
    np.testing.assert_allclose(
        probabilities, softmax(compute_outputs(model, x) / temperature, 1), atol=1e-4
    )
    accuracy = (probabilities.argmax(1) == y).mean()
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.03)
    rejecting_model = kc.serving_model(model, reject=True)
    assert (compute_outputs(rejecting_model, x) >= 0).mean() == pytest.approx(0.8, abs=0.03)
    assert (compute_outputs(rejecting_model, x + 30) == -1).all()


def test_ten_class_confidence_is_high_even_if_calibration_data_omits_classes():
    model = make_model(10, 30, hidden=())
    x, y = make_blobs(300, 10, 30)
    kc.update_centroids(model, x, y)

    def predict_confidence():
        return compute_outputs(kc.serving_model(model, "probabilities"), x).max(1)

    assert predict_confidence().min() > 0.45
    indices = np.r_[np.flatnonzero(y < 2), 2]  # One sample of class 2, none of classes 3 to 9.
    assert kc.calibrate(model, x[indices], y[indices]).temperature > 0.01
    assert 0.9 < predict_confidence().mean() < 0.9999


def test_rare_class_probability_is_not_overestimated(tmp_path):
    """Two unit-variance Gaussians with means at distance 1 have a closed-form posterior."""
    rng = np.random.default_rng(0)
    y = (rng.random(9000) < 0.05).astype(int)
    x = (rng.normal(size=(9000, 2)) + np.c_[y, 0 * y]).astype("float32")
    model = make_model(2, 2, hidden=(), similarity="euclidean")
    kc.update_centroids(model, x[:3000], y[:3000])
    kc.calibrate(model, x[3000:], y[3000:])
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    probabilities = compute_outputs(kc.serving_model(model, "probabilities"), x)
    expected = expit(x[:, 0] - 0.5 + np.log(0.05 / 0.95))
    assert np.abs(probabilities[:, 1] - expected).mean() < 0.01
    np.testing.assert_array_equal(
        compute_outputs(kc.serving_model(model), x), probabilities.argmax(1)
    )
    extended = kc.add_classes(model, x[:5] + 9)
    np.testing.assert_array_equal(extended.layers[-1].offsets, [*model.layers[-1].offsets, 0])
    balanced_indices = np.r_[np.flatnonzero(y), np.flatnonzero(y == 0)[: y.sum()]]
    # The class frequencies of the held-out samples must not replace the priors.
    kc.calibrate(model, x[balanced_indices], y[balanced_indices])
    assert compute_outputs(kc.serving_model(model, "probabilities"), x)[:, 1].mean() < 0.07


def test_failed_fit_preserves_calibration():
    corel_model = kc.CorelModel(make_calibrated_model())
    corel_model.compile("adam", kc.CorelLoss())
    x, y = make_blobs()
    with pytest.raises(ValueError, match="cardinality"):
        corel_model.fit(x, y[:5])
    assert corel_model.model.layers[-1].threshold is not None
    corel_model.fit(x, y, verbose=0)
    assert corel_model.model.layers[-1].threshold is None


def test_invalid_arguments_and_missing_state_raise():
    model = make_model()
    x, y = make_blobs()
    with pytest.raises(ValueError, match="no centroids"):
        kc.calibrate(model, x, y)
    kc.update_centroids(model, x, y)
    with pytest.raises(ValueError, match="at least 999 held-out samples. Received 120"):
        kc.calibrate(model, x, y, accept=0.999)
    with pytest.raises(ValueError, match="below 1"):
        kc.calibrate(model, x, y, accept=95)
    with pytest.raises(ValueError, match="never calibrated"):
        kc.serving_model(model, reject=True)
    with pytest.raises(ValueError, match="needs a threshold"):
        kc.NearestCentroid("labels", reject=True)(keras.ops.ones((2, 3)))


def test_training_invalidates_calibration_but_not_serving_model():
    model, (x, y) = make_calibrated_model(), make_blobs()
    rejecting_model = kc.serving_model(model, reject=True)
    predictions = compute_outputs(rejecting_model, x)
    with pytest.warns(UserWarning, match="calibration was cleared"):
        fit_model(model, x, y)
    assert model.layers[-1].threshold is None
    np.testing.assert_array_equal(compute_outputs(rejecting_model, x), predictions)
    kc.calibrate(model, x, y)
    model.fit(x, y, verbose=0)  # Invalidates the calibration without `CentroidUpdate` too.
    with pytest.raises(ValueError, match="has trained since"):
        kc.serving_model(model, reject=True)


def test_training_invalidates_calibration_of_model_with_shared_layers():
    model, (x, y) = make_model(), make_blobs()
    fit_model(model, x, y)
    shared_model = keras.Sequential(
        [keras.Input((6,)), *model.layers[:-1], kc.NearestCentroid("labels", True)]
    )
    kc.calibrate(shared_model, x, y)
    assert (compute_outputs(shared_model, x) == y).mean() > 0.8
    with pytest.warns(UserWarning, match="calibration was cleared"):
        fit_model(model, x, y)
    with pytest.raises(ValueError, match="needs a threshold"):
        compute_outputs(shared_model, x)
    with pytest.raises((ValueError, RuntimeError), match="needs a threshold"):
        shared_model.predict(x, verbose=0)
    assert (compute_outputs(model, x).argmax(1) == y).mean() > 0.9


def test_calibration_persists_after_saving_and_adding_classes(tmp_path):
    model, x = make_calibrated_model(), make_blobs(200, 8)[0]
    extended = kc.add_classes(model, x[3::8])
    assert extended.layers[-1].threshold == model.layers[-1].threshold
    rejecting_model = kc.serving_model(extended, reject=True)
    rejecting_model.save(tmp_path / "model.keras")
    predictions = keras.saving.load_model(tmp_path / "model.keras").predict(x, verbose=0)
    np.testing.assert_array_equal(predictions, compute_outputs(rejecting_model, x))
    assert set(predictions) == {-1, 0, 1, 2, 3}
