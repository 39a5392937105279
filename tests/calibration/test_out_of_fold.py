import keras
import numpy as np
import pytest

import keras_corel as kc
from keras_corel.calibration.out_of_fold import Calibrator
from keras_corel.data.batches import Batch
from keras_corel.data.splitting import make_folds
from keras_corel.engine.network import find_network
from tests.discriminant_helpers import (
    ReferenceDiscriminant,
    assert_matches_reference,
    assert_scores_close,
    build_discriminant_model,
    compute_features,
)
from tests.helpers import compute_class_means, make_blobs

pytestmark = pytest.mark.one_backend
X, Y = make_blobs(300, spread=1.5)
FOLDS = make_folds(Y, np.arange(len(Y)), 10, seed=0)


def calibrate_model(model, x, y, folds=(), validation=None):
    network = find_network(model)
    calibrator = Calibrator(network.layer, Batch(x, y, np.ones(len(y))), np.bincount(y))
    calibrator.add_folds(network, list(folds))
    if validation is not None:
        calibrator.add_validation(network, validation)
    return calibrator.fit(network, np.zeros(3, bool))


@pytest.fixture(scope="module")
def calibrated():
    model = build_discriminant_model()
    return model, calibrate_model(model, X, Y, FOLDS)


def test_each_fold_is_scored_as_by_a_refit_without_it(calibrated):
    model, scores = calibrated
    features = compute_features(model, X)
    expected = []
    for fold in FOLDS:
        reference = ReferenceDiscriminant(
            np.delete(features, fold, axis=0),
            np.delete(Y, fold),
            regularization=model.layers[-1].regularization,
        )
        expected.extend(reference.compute_similarities(features[fold])[range(len(fold)), Y[fold]])
    assert_scores_close(scores.target_scores, expected)


def test_the_final_model_includes_every_fold(calibrated):
    assert_matches_reference(calibrated[0], X, Y)


def test_the_threshold_gives_the_acceptance_rate_on_new_samples(calibrated):
    is_known = kc.answer(calibrated[0], make_blobs(2000, seed=1, spread=1.5)[0]).known
    assert is_known.mean() == pytest.approx(0.95, abs=0.035)


def test_confidence_matches_accuracy_on_new_samples(calibrated):
    x, y = make_blobs(2000, seed=1, spread=1.5)
    labels, confidence, _ = kc.answer(calibrated[0], x)
    assert confidence.mean() == pytest.approx(np.mean(labels == y), abs=0.04)


def test_prediction_sets_have_the_requested_coverage_on_new_samples(calibrated):
    x, y = make_blobs(2000, seed=1, spread=1.5)
    sets = kc.prediction_sets(calibrated[0], x, coverage=0.97)
    coverage = np.mean([label in labels for label, labels in zip(y, sets, strict=True)])
    assert coverage == pytest.approx(0.97, abs=0.025)


def test_noisy_labels_select_more_regularization_than_a_fine_boundary():
    noisy_model = build_discriminant_model()
    noisy_labels = np.where(np.arange(len(Y)) % 5 < 2, np.random.default_rng(0).permutation(Y), Y)
    calibrate_model(noisy_model, X, noisy_labels, FOLDS)
    # The classes differ only along a direction of very low variance.
    noise = 0.3 * np.random.default_rng(0).normal(size=(len(Y), 2))
    x = np.c_[np.ones(len(Y)), 0.01 * np.eye(3)[Y], noise]
    clean_model = build_discriminant_model()
    calibrate_model(clean_model, x.astype("float32"), Y, FOLDS)
    assert clean_model.layers[-1].regularization < noisy_model.layers[-1].regularization


def test_validation_samples_are_scored_and_not_learned():
    model = build_discriminant_model()
    validation = Batch(X[200:], Y[200:], np.ones(100))
    scores = calibrate_model(model, X[:200], Y[:200], validation=validation)
    assert_matches_reference(model, X[:200], Y[:200])
    similarities = keras.ops.convert_to_numpy(model(validation.x))
    assert_scores_close(scores.target_scores, similarities[range(100), validation.labels])


def test_without_folds_the_model_is_fitted_and_has_no_threshold():
    model = build_discriminant_model(regularization=0.7)
    assert calibrate_model(model, X[:3], Y[:3]) is None
    assert model.layers[-1].regularization == 0.7
    assert kc.answer(model, X[:3]).known is None
    assert_matches_reference(model, X[:3], Y[:3])


def test_too_few_scored_samples_give_no_threshold():
    model = build_discriminant_model()
    assert len(calibrate_model(model, X, Y, [np.arange(6)]).labels) == 6
    assert kc.answer(model, X[:3]).known is None


def test_another_similarity_scores_folds_against_the_remaining_samples():
    model = keras.Sequential([keras.Input((6,)), kc.CentroidLayer(3, "cosine")])
    scores = calibrate_model(model, X, Y, [np.arange(60)])
    means = compute_class_means(X[60:], Y[60:])[Y[:60]]
    norms = np.linalg.norm(X[:60], axis=1) * np.linalg.norm(means, axis=1)
    assert_scores_close(scores.target_scores, (X[:60] * means).sum(axis=1) / norms)
    assert_scores_close(model.layers[-1].centroids.numpy(), compute_class_means(X, Y))
