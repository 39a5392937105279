"""`CentroidLayer(similarity="discriminant")` in a Keras model."""

import keras
import numpy as np
import pytest

import keras_corel as kc
from keras_corel.engine.network import find_network
from keras_corel.engine.solver import SolvedStatistics
from keras_corel.inspection.prediction import score_in_distribution
from tests.discriminant_helpers import (
    FEATURE_COUNT,
    REGULARIZATION,
    ReferenceDiscriminant,
    assert_matches_reference,
    assert_scores_close,
    assert_weights_equal,
    build_discriminant_model,
    compute_features,
    copy_weights,
    fit_discriminant_model,
    normalize_samples,
)
from tests.helpers import compute_outputs, make_blobs

X, Y = make_blobs(90)


def test_update_centroids_is_a_complete_fit():
    """The classes are opposite quadrants, which no linear model separates."""
    x = np.random.default_rng(0).normal(size=(500, 2)).astype("float32")
    y = (x[:, 0] * x[:, 1] > 0).astype(int)
    encoder = keras.Sequential([keras.layers.Dense(4, kernel_initializer="orthogonal")])
    model = keras.Sequential(
        [encoder, kc.RandomFourierFeatures(128), kc.CentroidLayer(2, similarity="discriminant")]
    )
    kc.update_centroids(model, x[:300], y[:300])
    assert np.mean(model.predict(x[300:], verbose=0).argmax(axis=1) == y[300:]) > 0.9


def test_scores_match_the_formula_on_normalized_inputs():
    layer = kc.CentroidLayer(3, "discriminant", regularization=REGULARIZATION)
    model = keras.Sequential([keras.Input((6,)), layer])
    kc.update_centroids(model, X, Y)
    features = normalize_samples(X)
    expected = ReferenceDiscriminant(features, Y).compute_similarities(features)
    assert_scores_close(compute_outputs(model, 7 * X), expected)


@pytest.mark.one_backend
def test_only_the_ratios_of_sample_weights_matter():
    weights = np.random.default_rng(0).integers(4, size=len(Y)).astype(float)
    model = build_discriminant_model()
    kc.update_centroids(model, X, Y, 1000 * weights, batch_size=32)
    is_used = weights > 0
    relative_weights = weights[is_used] / weights[is_used].mean()
    assert_matches_reference(model, X[is_used], Y[is_used], relative_weights)


@pytest.mark.one_backend
def test_a_second_fit_replaces_the_statistics():
    model = fit_discriminant_model(X, Y)
    kc.update_centroids(model, -X[:30], Y[:30])
    assert_matches_reference(model, -X[:30], Y[:30])


@pytest.mark.one_backend
def test_a_second_fit_without_a_class_raises_and_changes_nothing():
    model = fit_discriminant_model(X, Y)
    weights = copy_weights(model)
    with pytest.raises(ValueError, match=r"none of \[2\]"):
        kc.update_centroids(model, X[Y < 2], Y[Y < 2])
    assert_weights_equal(model, weights)


@pytest.mark.one_backend
def test_empirical_priors_favor_the_frequent_class():
    x, y = make_blobs(300, spread=3)
    is_kept = (y == 0) | (np.arange(len(y)) < 30)
    model = fit_discriminant_model(x[is_kept], y[is_kept], priors="empirical")
    features = compute_features(model, x)
    similarities = ReferenceDiscriminant(features[is_kept], y[is_kept]).compute_similarities(
        features
    )
    offsets = compute_outputs(model, x) - similarities
    assert_scores_close(offsets - offsets[0], 0)
    assert offsets[0, 0] > offsets[0, 1:].max()


def test_in_distribution_scores_match_those_that_calibration_uses():
    model = fit_discriminant_model(X, Y)
    solver = SolvedStatistics.from_layer(model.layers[-1]).get_solver()
    x, y = make_blobs(30, seed=1, spread=2)
    expected = solver.score_samples(compute_features(model, x), y, np.ones(30), exclude=False)
    actual = score_in_distribution(find_network(model), x)
    np.testing.assert_allclose(actual, expected.in_distribution_scores, rtol=1e-3, atol=1e-3)


@pytest.mark.one_backend
def test_unseen_classes_and_zero_vectors_are_rejected():
    model = fit_discriminant_model(X, Y)
    kc.calibrate(model, *make_blobs(90, seed=1))
    x, y = make_blobs(300, 6, seed=2)
    is_known = kc.answer(model, np.r_[x, 0 * x[:1]]).known
    assert is_known[:-1][y < 3].mean() > 0.85
    assert is_known[:-1][y >= 3].mean() < 0.1
    assert not is_known[-1]


def test_a_model_loaded_in_safe_mode_scores_identically_and_can_be_edited(tmp_path):
    model = fit_discriminant_model(X[:60], Y[:60])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", safe_mode=True)
    np.testing.assert_array_equal(compute_outputs(loaded, X), compute_outputs(model, X))
    kc.add_examples(loaded, X[60:], Y[60:])
    kc.remove_examples(loaded, X[:10], Y[:10])
    assert_matches_reference(loaded, X[10:], Y[10:])


@pytest.mark.one_backend
def test_saved_size_is_independent_of_the_sample_count(tmp_path):
    model = fit_discriminant_model(X[:6], Y[:6])
    model.save(tmp_path / "small.keras")
    kc.add_examples(model, *make_blobs(3000))
    kc.add_examples(model, X[:20], Y[:20])  # A low-rank update, which only the cache stores.
    model.save(tmp_path / "large.keras")
    growth = (tmp_path / "large.keras").stat().st_size - (tmp_path / "small.keras").stat().st_size
    assert growth < 4 * FEATURE_COUNT  # The size of one sample's features.


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regularization": 0}, "regularization"),
        ({"regularization": -1.0}, "regularization"),
        ({"regularization": float("nan")}, "regularization"),
        ({"centroids_per_class": 2}, "centroids_per_class=2"),
        ({"weighting": "density"}, "weighting='density'"),
        ({"similarity": "cosine", "regularization": 1.0}, "needs similarity='discriminant'"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        kc.CentroidLayer(3, **{"similarity": "discriminant"} | options)


@pytest.mark.one_backend
def test_centroids_cannot_be_assigned():
    layer = kc.CentroidLayer(3, "discriminant")
    layer.build((None, 6))
    with pytest.raises(ValueError, match="cannot be assigned"):
        layer.centroids.assign(X[:3])
