import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_corel as kc
from tests.discriminant_helpers import (
    SEEDS,
    assert_matches_reference,
    assert_weights_equal,
    build_discriminant_model,
    copy_weights,
    fit_discriminant_model,
)
from tests.helpers import compute_outputs, make_blobs, make_model

X, Y = make_blobs(150)
NAMES = ["cat", "dog", "owl"]


def predict_labels(model, x):
    return compute_outputs(model, x).argmax(axis=1)


def test_a_correction_holds_where_add_examples_does_not():
    model = fit_discriminant_model(X, Y)
    sample = 0.8 * X[:1] + 0.2 * X[1:2]
    kc.add_examples(model, sample, [2])
    assert predict_labels(model, sample).tolist() == [0]
    kc.correct_predictions(model, sample, [2])
    assert predict_labels(model, sample).tolist() == [2]
    assert np.mean(predict_labels(model, X) == Y) > 0.95


@pytest.mark.one_backend
def test_a_correctly_predicted_sample_is_added_once():
    model = fit_discriminant_model(X[3:], Y[3:])
    kc.correct_predictions(model, X[:3], Y[:3])
    assert_matches_reference(model, X, Y)


@pytest.mark.one_backend
def test_corrections_hold_or_else_raise_and_change_nothing():
    is_kept = (Y == 0) | (np.arange(len(Y)) < 30)
    model = fit_discriminant_model(X[is_kept], Y[is_kept], priors="empirical")
    weights = copy_weights(model)
    outcomes = set()

    @given(SEEDS, st.integers(1, 12), st.sampled_from([0.02, 3.0]))
    def check_corrections(seed, count, spread):
        model.set_weights(weights)
        x = make_blobs(count, seed=seed, spread=spread)[0]
        y = np.random.default_rng(seed).integers(3, size=count)
        try:
            kc.correct_predictions(model, x, y)
        except ValueError as error:
            assert "conflict" in str(error)
            assert_weights_equal(model, weights)
            outcomes.add("raised")
        else:
            np.testing.assert_array_equal(predict_labels(model, x), y)
            outcomes.add("applied")

    check_corrections()
    assert outcomes == {"raised", "applied"}


@pytest.mark.one_backend
def test_a_correction_does_not_restore_a_removed_class():
    model = fit_discriminant_model(X, Y)
    kc.remove_class(model, 0)
    with pytest.raises(ValueError, match="was removed or is empty"):
        kc.correct_predictions(model, X[:1], [0])


@pytest.mark.one_backend
def test_a_merged_label_is_corrected_to_the_merged_class():
    model = fit_discriminant_model(X, Y, class_names=NAMES)
    kc.merge_classes(model, ["cat", "dog"], into="pet")
    sample = 0.7 * X[2:3] + 0.3 * X[1:2]
    assert kc.answer(model, sample).label.tolist() == ["owl"]
    kc.correct_predictions(model, sample, ["dog"])
    assert kc.answer(model, sample).label.tolist() == ["pet"]


@pytest.mark.one_backend
def test_a_correction_survives_saving(tmp_path):
    model = fit_discriminant_model(X, Y)
    sample = 0.8 * X[:1] + 0.2 * X[1:2]
    kc.correct_predictions(model, sample, [2])
    model.save(tmp_path / "model.keras")
    assert predict_labels(keras.saving.load_model(tmp_path / "model.keras"), sample).tolist() == [2]


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[[0, 1, 0]], ["cat", "dog", "owl"], "Samples 0 and 2 conflict.*'cat' and 'owl'"),
        (np.r_[X[:1], X[:1] + 1e-3], ["cat", "owl"], r"Sample \d conflicts with similar samples"),
        (np.r_[X[:1], 0 * X[:1]], ["cat", "dog"], "Sample 1 is blank"),
        (X[:1], ["fox"], "No class is named 'fox'"),
        (X[:2], ["cat"], "lengths must be equal"),
        (X[:1], None, "Expected labels"),
    ],
    ids=["duplicates", "near-duplicates", "blank", "unknown label", "lengths", "no labels"],
)
def test_invalid_corrections_raise_and_change_nothing(x, y, message):
    model = fit_discriminant_model(X, Y, class_names=NAMES)
    weights = copy_weights(model)
    with pytest.raises(ValueError, match=message):
        kc.correct_predictions(model, x, y)
    assert_weights_equal(model, weights)


@pytest.mark.one_backend
def test_another_similarity_raises():
    model = make_model(hidden=(), similarity="cosine")
    kc.update_centroids(model, X, Y)
    with pytest.raises(ValueError, match="needs similarity='discriminant'"):
        kc.correct_predictions(model, X[:1], [1])


@pytest.mark.one_backend
def test_an_unfitted_model_raises():
    with pytest.raises(ValueError, match="has no centroids yet"):
        kc.correct_predictions(build_discriminant_model(), X[:1], [1])
