"""`CorelClassifier` on numeric data, alone and inside scikit-learn's meta-estimators."""

import pickle
import random

import keras
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.datasets import load_wine
from sklearn.metrics import recall_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import keras_corel as kc
from tests.helpers import compute_outputs, make_blobs

WINE_TABLE, WINE_INDICES = load_wine(return_X_y=True, as_frame=True)
WINE_LABELS = np.array(["red", "white", "rosé"])[WINE_INDICES]
IS_TRAINING = np.random.default_rng(0).permutation(178) < 100


def build_small_encoder(width):
    return kc.build_encoder(width, [16], keep_input=0)


def get_global_random_state():
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), key.copy(), position


@pytest.fixture(scope="module")
def wine_model():
    return kc.CorelClassifier(random_state=0).fit(WINE_TABLE[IS_TRAINING], WINE_LABELS[IS_TRAINING])


@pytest.mark.xdist_group("wine")
class TestDefaults:
    def test_small_table_of_mixed_scales_is_learned(self, wine_model):
        assert wine_model.score(WINE_TABLE[~IS_TRAINING], WINE_LABELS[~IS_TRAINING]) > 0.93
        assert 0.85 < wine_model.predict_proba(WINE_TABLE).max(axis=1).mean() < 0.9999

    def test_default_similarity_is_discriminant(self, wine_model):
        assert wine_model.similarity is None
        assert wine_model.model_.layers[-2].similarity == "discriminant"

    def test_probabilities_do_not_depend_on_batch(self, wine_model):
        expected = wine_model.predict_proba(WINE_TABLE)[::-3]
        np.testing.assert_allclose(wine_model.predict_proba(WINE_TABLE[::-3]), expected, atol=1e-4)

    def test_fit_neither_reads_nor_advances_global_random_state(self, wine_model):
        random.seed(5)
        state = get_global_random_state()
        model = kc.CorelClassifier(random_state=0)
        model.fit(WINE_TABLE[IS_TRAINING].values.tolist(), list(WINE_LABELS[IS_TRAINING]))
        np.testing.assert_equal(get_global_random_state(), state)
        expected = wine_model.predict_proba(WINE_TABLE)
        np.testing.assert_allclose(model.predict_proba(WINE_TABLE.values), expected, atol=1e-5)

    def test_pickle_preserves_predictions(self, wine_model):
        loaded = pickle.loads(pickle.dumps(wine_model))
        np.testing.assert_array_equal(loaded.predict(WINE_TABLE), wine_model.predict(WINE_TABLE))


def fit_imbalanced(**parameters):
    """Two classes of 3,000 samples, and one of 30."""
    x, y = make_blobs(9000, 3, 20, spread=3)
    mask = (y < 2) | (np.arange(9000) < 90)
    return kc.CorelClassifier(random_state=0, **parameters).fit(x[mask], y[mask])


@pytest.fixture(scope="module")
def imbalanced_model():
    return fit_imbalanced()


@pytest.mark.many_traces
@pytest.mark.xdist_group("imbalanced")
class TestImbalancedClasses:
    x, y = make_blobs(3000, 3, 20, seed=1, spread=3)
    common_x, common_y = x[y < 2], y[y < 2]

    def test_uniform_priors_recall_rare_class(self):
        predicted = fit_imbalanced(priors="uniform").predict(self.x)
        assert recall_score(self.y, predicted, average=None).min() > 0.5

    def test_empirical_priors_suit_training_distribution(self, imbalanced_model):
        assert imbalanced_model.score(self.x, self.y, np.where(self.y < 2, 1, 0.01)) > 0.97
        assert recall_score(self.y, imbalanced_model.predict(self.x), average=None).min() > 0.1

    def test_confidence_matches_accuracy(self, imbalanced_model):
        confidence = imbalanced_model.predict_proba(self.common_x).max(axis=1).mean()
        accuracy = imbalanced_model.score(self.common_x, self.common_y)
        assert confidence == pytest.approx(accuracy, abs=0.02)

    def test_default_acceptance_rate(self, imbalanced_model):
        assert imbalanced_model.is_known(self.common_x).mean() == pytest.approx(0.95, abs=0.03)

    def test_calibrate_sets_threshold_of_estimator_and_served_model(self, imbalanced_model):
        model, x = pickle.loads(pickle.dumps(imbalanced_model)), self.common_x
        is_known = model.calibrate(x, self.common_y, accept=0.8).is_known(x)
        assert is_known.mean() == pytest.approx(0.8, abs=0.01)
        served = compute_outputs(kc.serving_model(model.model_, reject=True), x)
        np.testing.assert_array_equal(served, np.where(is_known, model.predict(x), -1))


@pytest.mark.many_traces
def test_uninformative_columns_predict_class_priors():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(4000, 5)), rng.random(4000) < 0.05
    model = kc.CorelClassifier(build_small_encoder, epochs=2, random_state=0)
    model.fit(x[:3000], y[:3000])
    assert model.predict_proba(x[3000:])[:, 1].mean() == pytest.approx(0.05, abs=0.02)
    assert model.score(x[3000:], y[3000:]) > 0.93


@pytest.mark.many_traces
def test_fit_leaves_encoder_parameter_unchanged():
    encoder = build_small_encoder(6)
    weights = encoder.get_weights()
    kc.CorelClassifier(encoder, similarity="whitened", epochs=1).fit(*make_blobs())
    np.testing.assert_equal(encoder.get_weights(), weights)


@pytest.mark.usefixtures("few_features")
def test_added_labels_keep_columns_sorted():
    x, y = make_blobs(200, 5, 20)
    labels = np.array([7, -1, 30, 0, -5])[y]
    model = kc.CorelClassifier(build_small_encoder, epochs=2, random_state=0)
    centroids = model.fit(x[y < 3], labels[y < 3]).centroids_
    # Neither failure may change the estimator.
    with pytest.raises(ValueError, match="Mix of label"):
        model.add_classes(x[:2], ["a", "b"])
    with pytest.raises(ValueError, match="two classes"):
        model.fit(x[:, :3], y * 0)
    model.add_classes(x[y == 3][:5], labels[y == 3][:5]).add_classes(x[2:5], labels[2:5])
    assert model.classes_.tolist() == [-5, -1, 0, 7, 30]
    np.testing.assert_array_equal(model.centroids_[[1, 3]], centroids[:2])
    assert model.score(x, labels) > 0.95
    np.testing.assert_array_equal(
        model.classes_[model.predict_proba(x).argmax(1)], model.predict(x)
    )
    assert model.model_.layers[-2].class_names == ["-1", "7", "30", "0", "-5"]


@pytest.mark.one_backend
@pytest.mark.filterwarnings("error:The number of unique classes:UserWarning")
def test_integer_regression_target_warns_before_fitting(monkeypatch):
    def fail_if_called(*args):
        pytest.fail("Expected the warning before the encoder is fitted.")

    monkeypatch.setattr("keras_corel.estimators.base.fit_classifier", fail_if_called)
    x = np.random.default_rng(0).normal(size=(3000, 5))
    with pytest.raises(UserWarning, match="regression"):
        kc.CorelClassifier().fit(x, (1000 * x[:, 0]).astype(int))


@pytest.mark.many_traces
def test_grid_search_runs_in_two_processes():
    x, y = make_blobs(90, 2)
    encoder = keras.Sequential([keras.Input((6,)), keras.layers.Dense(8)])
    pipeline = make_pipeline(
        StandardScaler(), kc.CorelClassifier(encoder, epochs=2, random_state=0)
    )
    search = GridSearchCV(pipeline, {"corelclassifier__hardness": [0, 7]}, cv=2, n_jobs=2)
    assert search.fit(pd.DataFrame(x), y == 1).best_score_ > 0.9
    assert search.predict(x).dtype == bool


@pytest.mark.one_backend
@pytest.mark.usefixtures("few_features")
def test_best_estimator_with_metadata_requests_is_saved(tmp_path):
    x, y = make_blobs(16, 2)
    with sklearn.config_context(enable_metadata_routing=True):
        model = kc.CorelClassifier(random_state=0).set_fit_request(sample_weight=True)
        model.set_score_request(sample_weight=True)
        search = GridSearchCV(model, {"priors": ["uniform"]}, cv=[(np.arange(4), np.arange(4, 16))])
        search.fit(x, y, sample_weight=1 + y)
        search.best_estimator_.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(kc.load(tmp_path / "model.keras").predict(x), y)
