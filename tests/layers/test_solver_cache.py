import pytest

import keras_corel as kc
from keras_corel.ops.linear_system import LinearSystem
from tests.discriminant_helpers import (
    assert_matches_reference,
    copy_weights,
    fit_discriminant_model,
)
from tests.helpers import make_blobs

pytestmark = pytest.mark.one_backend
X, Y = make_blobs(60)


def test_small_edits_do_not_refactorize(monkeypatch):
    model = fit_discriminant_model(X, Y)
    monkeypatch.setattr(LinearSystem, "factorize", lambda *_: pytest.fail("Refactorized."))
    kc.add_examples(model, X[:2], Y[:2])
    kc.remove_examples(kc.add_classes(model, -X[:2]), X[:2], Y[:2])


def test_set_weights_invalidates_the_cache():
    model = fit_discriminant_model(-X, Y)
    model.set_weights(fit_discriminant_model(X[:55], Y[:55]).get_weights())
    kc.add_examples(model, X[55:], Y[55:])
    assert_matches_reference(model, X, Y)


def test_restoring_only_another_second_moment_invalidates_the_cache():
    model = fit_discriminant_model(X[:55], Y[:55], class_count=4)
    checkpoint = copy_weights(model)
    # This restores the centroids and counts, and leaves the class's scatter in the second moment.
    kc.add_examples(model, -X[:6], [3] * 6)
    kc.remove_class(model, 3)
    model.set_weights(checkpoint)
    kc.add_examples(model, X[55:], Y[55:])
    assert_matches_reference(model, X, Y)


def test_a_model_and_its_extended_copy_are_edited_independently():
    model = fit_discriminant_model(X[:55], Y[:55])
    kc.add_examples(kc.add_classes(model, -X[:2]), -X[:3], Y[:3])
    kc.add_examples(model, X[55:], Y[55:])
    assert_matches_reference(model, X, Y)
