import pytest

import keras_corel as kc
from keras_corel.engine.network import find_network
from keras_corel.engine.transaction import roll_back_on_error
from tests.discriminant_helpers import (
    assert_matches_reference,
    assert_weights_equal,
    copy_weights,
    fit_discriminant_model,
)
from tests.helpers import make_blobs

X, Y = make_blobs(60)


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
def test_an_error_restores_the_weights_and_class_names(error_type):
    model = fit_discriminant_model(X, Y, class_names=["cat", "dog", "owl"])
    weights = copy_weights(model)
    with pytest.raises(error_type), roll_back_on_error(find_network(model)):
        kc.add_examples(model, X[:3], Y[:3])
        kc.merge_classes(model, ["cat", "dog"], into="pet")
        raise error_type
    assert_weights_equal(model, weights)
    assert kc.answer(model, X[:3]).label.tolist() == ["cat", "dog", "owl"]


@pytest.mark.one_backend
def test_edits_after_a_rollback_are_exact():
    model = fit_discriminant_model(X[:55], Y[:55])
    with pytest.raises(KeyboardInterrupt), roll_back_on_error(find_network(model)):
        kc.add_examples(model, -X[:5], Y[:5])
        raise KeyboardInterrupt
    kc.add_examples(model, X[55:], Y[55:])
    assert_matches_reference(model, X, Y)
