"""Single edits of a discriminant layer. `test_edit_sequences.py` combines them."""

import numpy as np
import pytest

import keras_corel as kc
from tests.discriminant_helpers import (
    ReferenceDiscriminant,
    assert_matches_reference,
    assert_scores_close,
    assert_weights_equal,
    compute_features,
    copy_weights,
    fit_discriminant_model,
)
from tests.helpers import compute_outputs, make_blobs

X, Y = make_blobs(120, 4)


def test_add_classes_matches_a_fit_on_all_samples():
    model = fit_discriminant_model(X[Y < 2], Y[Y < 2], class_count=2)
    assert_matches_reference(kc.add_classes(model, X[Y >= 2], Y[Y >= 2]), X, Y)
    assert_matches_reference(model, X[Y < 2], Y[Y < 2])


@pytest.mark.one_backend
def test_rounding_errors_do_not_accumulate_over_many_edits():
    model = fit_discriminant_model(X[:20], Y[:20], class_count=4)
    for index in range(20, 45):
        kc.add_examples(model, X[[index]], Y[[index]])
        kc.remove_examples(model, X[[index - 20]], Y[[index - 20]])
    assert_matches_reference(model, X[25:45], Y[25:45])


@pytest.mark.one_backend
def test_removing_every_sample_of_a_class_leaves_no_trace_of_it():
    model = fit_discriminant_model(X, Y, class_count=4)
    kc.remove_examples(model, X[Y == 1], Y[Y == 1])
    assert_matches_reference(model, X[Y != 1], Y[Y != 1])


@pytest.mark.one_backend
def test_remove_class_leaves_only_the_scatter_around_its_mean():
    model = fit_discriminant_model(X, Y, class_count=4)
    kc.remove_class(model, 1)
    features = compute_features(model, X)
    reference = ReferenceDiscriminant(features[Y != 1], Y[Y != 1])
    deviations = features[Y == 1] - features[Y == 1].mean(axis=0)
    reference.matrix += deviations.T @ deviations
    assert_scores_close(compute_outputs(model, X), reference.compute_similarities(features))


@pytest.mark.one_backend
def test_examples_of_a_merged_class_are_added_to_the_nearest_member():
    model = fit_discriminant_model(X[:100], Y[:100], class_count=4)
    kc.merge_classes(model, [0, 1], into=0)
    kc.add_examples(model, X[100:], np.where(Y == 1, 0, Y)[100:])
    features = compute_features(model, X)
    expected = ReferenceDiscriminant(features, Y).compute_similarities(features)
    assert_scores_close(compute_outputs(model, X)[:, 0], expected[:, :2].max(axis=1))


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[[0] * 31], [0] * 31, "not among those of class 0"),
        (X[Y == 1], [0] * 30, "not among those of class 0"),
        (-X[:1], [0], "not among those of"),
        (X[Y > 0], Y[Y > 0], "fewer than the two classes"),
    ],
    ids=["too many", "wrong label", "never added", "one class left"],
)
def test_an_invalid_removal_raises_and_changes_nothing(x, y, message):
    model = fit_discriminant_model(X, Y, class_count=4)
    weights = copy_weights(model)
    with pytest.raises(ValueError, match=message):
        kc.remove_examples(model, x, y)
    assert_weights_equal(model, weights)


@pytest.mark.one_backend
def test_emptying_and_restoring_a_class_keeps_its_prior():
    x, y = make_blobs(150, spread=3)
    is_kept = (y > 0) | (np.arange(150) < 20)
    x, y = x[is_kept], y[is_kept]
    model = fit_discriminant_model(x, y, priors="empirical")
    assert model.layers[-1].decision_rule.offsets.is_set
    expected = compute_outputs(model, x)
    kc.remove_examples(model, x[y == 0], y[y == 0])
    kc.add_examples(model, x[y == 0], y[y == 0])
    assert_scores_close(compute_outputs(model, x), expected)


@pytest.mark.one_backend
@pytest.mark.parametrize("sample_count", [15, 60])
def test_edits_are_exact_under_weak_regularization(sample_count):
    model = fit_discriminant_model(X[:sample_count], Y[:sample_count], 4, regularization=0.01)
    expected = compute_outputs(model, X)
    kc.add_examples(model, X[-12:], Y[-12:])
    kc.remove_examples(model, X[-12:], Y[-12:])
    assert_scores_close(compute_outputs(model, X), expected)
