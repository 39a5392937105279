import keras
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

import keras_corel as kc
from tests.discriminant_helpers import normalize_samples
from tests.helpers import make_blobs, to_numpy

X = make_blobs(30)[0]


def compute_features(x, *args, **kwargs):
    return to_numpy(kc.RandomFourierFeatures(*args, **kwargs)(x))


@pytest.mark.parametrize(("normalize", "gamma"), [(True, 0.5), (True, 3.0), (False, 0.05)])
def test_dot_products_approximate_the_gaussian_kernel(normalize, gamma):
    features = compute_features(X, 8192, gamma, normalize)
    expected = rbf_kernel(normalize_samples(X) if normalize else X, gamma=gamma)
    np.testing.assert_allclose(features @ features.T, expected, atol=4 / np.sqrt(8192))


@pytest.mark.one_backend
def test_the_kernel_is_approximated_with_fewer_frequencies_than_input_columns():
    x = make_blobs(30, width=300)[0]
    features = compute_features(x, 512, 1.0)
    expected = rbf_kernel(normalize_samples(x), gamma=1.0)
    np.testing.assert_allclose(features @ features.T, expected, atol=4 / np.sqrt(512))


@pytest.mark.parametrize("units", [2, 14])
def test_features_have_unit_length(units):
    features = compute_features(X, units)
    assert features.shape == (len(X), units)
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, atol=1e-5)


def test_a_zero_vector_has_zero_features():
    assert not compute_features(0 * X, 16).any()


@pytest.mark.one_backend
def test_only_the_seed_determines_the_frequencies():
    expected = compute_features(X, 16, seed=1)
    keras.utils.set_random_seed(5)
    np.testing.assert_array_equal(compute_features(X, 16, seed=1), expected)
    assert not np.allclose(compute_features(X, 16, seed=2), expected)


@pytest.mark.one_backend
def test_the_config_reproduces_the_features():
    layer = kc.RandomFourierFeatures(16, gamma=0.1, normalize=False, seed=3)
    clone = kc.RandomFourierFeatures.from_config(layer.get_config())
    np.testing.assert_array_equal(to_numpy(clone(X)), to_numpy(layer(X)))
    assert not layer.trainable_weights


def test_mixed_precision_does_not_change_the_features():
    expected = compute_features(X, 16)
    keras.config.set_dtype_policy("mixed_float16")
    np.testing.assert_array_equal(compute_features(X, 16), expected)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("name", "value"),
    [("units", 0), ("units", 7), ("units", 8.5), ("gamma", 0), ("gamma", np.inf), ("seed", -1)],
)
def test_invalid_arguments_are_named_in_the_error(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        kc.RandomFourierFeatures(**{name: value})


@pytest.mark.one_backend
@pytest.mark.parametrize("shape", [(None, 4, 4), (None, None)])
def test_inputs_must_be_vectors_of_known_width(shape):
    with pytest.raises(ValueError, match="one vector per sample"):
        kc.RandomFourierFeatures(8).build(shape)
