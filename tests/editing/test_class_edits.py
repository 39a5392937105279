import keras
import numpy as np
import pytest

import keras_corel as kc
from tests.helpers import compute_outputs, fit_model, make_blobs, make_model
from tests.layers.test_centroid_layer import LAYER_OPTIONS

X, Y = make_blobs(400, 4, spread=1.5)
CLASS_NAMES = np.array(list("abcd"))
many_traces = pytest.mark.many_traces


def make_fitted_model(x=X, y=Y, **layer_options):
    model = make_model(4, hidden=(12,), class_names=CLASS_NAMES, **layer_options)
    kc.update_centroids(model, x, y)
    return model


@many_traces
@pytest.mark.parametrize("layer_options", [{}, *LAYER_OPTIONS])
def test_merge_maps_predictions_and_remove_examples_reverts_add_examples(layer_options):
    imbalanced_mask = (Y != 2) | (np.arange(400) < 80)  # Class imbalance gives non-uniform priors.
    model = make_fitted_model(X[imbalanced_mask], Y[imbalanced_mask], **layer_options)
    initial_labels = kc.answer(model, X).label
    kc.merge_classes(model, ["a", "c"], into="ac")
    expected = np.where(np.isin(initial_labels, ["a", "c"]), "ac", initial_labels)
    np.testing.assert_array_equal(kc.answer(model, X).label, expected)
    scores, (x, y) = compute_outputs(model, X), make_blobs(60, 4, seed=1)
    # Incorrect labels shift centroids enough to reassign samples between nearby sub-centroids.
    x, y = (x[:8], y[:8]) if "centroids_per_class" in layer_options else (x, np.roll(y, 1))
    kc.add_examples(model, x, CLASS_NAMES[y])
    assert np.abs(compute_outputs(model, X) - scores).max() > 1e-3
    kc.remove_examples(model, x, CLASS_NAMES[y])
    np.testing.assert_allclose(compute_outputs(model, X), scores, atol=1e-5)


def test_merge_applies_to_traced_predict_serving_and_training():
    model = make_fitted_model()
    kc.calibrate(model, X, Y)
    merged_labels = np.where(Y == 3, 1, Y)
    initial_labels, known = model.predict(X, verbose=0).argmax(axis=1), kc.answer(model, X).known
    kc.merge_classes(model, ["d"], into="b")
    expected = np.where(initial_labels == 3, 1, initial_labels)
    np.testing.assert_array_equal(model.predict(X, verbose=0).argmax(axis=1), expected)
    np.testing.assert_array_equal(compute_outputs(kc.serving_model(model), X), expected)
    np.testing.assert_array_equal(kc.answer(model, X).known, known)
    with pytest.warns(UserWarning, match="calibration"):
        kc.update_centroids(model, X, Y)
    fit_model(model, X, merged_labels, 5)
    accuracy = (compute_outputs(model, X).argmax(axis=1) == merged_labels).mean()
    assert accuracy > (expected == merged_labels).mean()
    assert model.layers[-2].counts.numpy().min() > 50  # Both merged centroids retain samples.


@many_traces
def test_fit_and_evaluate_reject_index_of_merged_class():
    model = make_fitted_model()
    kc.merge_classes(model, ["d"], into="b")
    np.testing.assert_array_equal(kc.class_numbers(model, list("abcd")), [0, 1, 2, 1])
    for operation in (lambda: fit_model(model, X, Y), lambda: model.evaluate(X, Y)):
        with pytest.raises(ValueError, match="merged"):
            operation()


@many_traces
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: kc.rename_class(model, "a", "b"), "taken"),
        (lambda model: kc.rename_class(model, "a", "d"), "removed or merged class keeps"),
        (lambda model: kc.rename_class(model, "a", 7), "names are text"),
        (lambda model: kc.rename_class(model, "d", "e"), "merged into 'c'"),
        (lambda model: kc.merge_classes(model, ["c", "d"], "e"), "two different classes"),
        (lambda model: kc.merge_classes(model, list("abc"), "e"), "fewer than the two"),
        (lambda model: kc.remove_examples(model, X[:100] + 1, ["a"] * 100), "not among them"),
    ],
)
def test_invalid_edit_raises_without_modifying_model(edit, message):
    model = make_fitted_model()
    kc.merge_classes(model, ["d"], "c")
    scores = compute_outputs(model, X)
    with pytest.raises(ValueError, match=message):
        edit(model)
    np.testing.assert_array_equal(compute_outputs(model, X), scores)
    assert model.layers[-2].class_names == list("abcd")


@many_traces
@pytest.mark.parametrize("coverage", [0.8, 0.95, 0.99])
def test_prediction_sets_match_split_conformal_reference(coverage):
    model, (x, y) = make_fitted_model(), make_blobs(8000, 4, seed=1, spread=2.5)
    kc.calibrate(model, x[:2000], y[:2000])
    probabilities = compute_outputs(kc.serving_model(model, "probabilities"), x).astype("float64")
    quantile = np.sort(probabilities[np.arange(2000), y[:2000]])[int(2001 * (1 - coverage)) - 1]
    expected = [
        [
            CLASS_NAMES[index]
            for index in np.argsort(-distribution)
            if distribution[index] >= quantile
        ]
        for distribution in probabilities[2000:]
    ]
    actual = kc.prediction_sets(model, x[2000:], coverage)
    matches = [a == b for a, b in zip(actual, expected, strict=True)]
    assert np.mean(matches) > 0.998
    empirical_coverage = np.mean(
        [CLASS_NAMES[index] in labels for index, labels in zip(y[2000:], actual, strict=True)]
    )
    assert empirical_coverage == pytest.approx(coverage, abs=0.02)


@many_traces
def test_prediction_sets_persist_after_merge_and_are_invalidated_by_other_edits(tmp_path):
    model = make_fitted_model()
    with pytest.raises(ValueError, match="Call `calibrate`"):
        kc.prediction_sets(model, X)
    kc.calibrate(model, X[:100], Y[:100])
    with pytest.raises(ValueError, match="at least 999 held-out"):
        kc.prediction_sets(model, X, 0.999)
    kc.merge_classes(model, ["a", "b"], "ab")
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    predicted_labels = {label for labels in kc.prediction_sets(model, X) for label in labels}
    assert predicted_labels == {"ab", "c", "d"}
    extended = kc.add_classes(model, -X[:3])
    updated = keras.saving.load_model(tmp_path / "model.keras")
    kc.add_examples(updated, X[:100], Y[:100])
    kc.remove_class(model, "c")
    for edited in (extended, updated, model):
        with pytest.raises(ValueError, match="Call `calibrate`"):
            kc.prediction_sets(edited, X)
