import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import lapack

from keras_corel.class_statistics import ClassStatistics
from tests.discriminant_helpers import SEEDS, make_features

pytestmark = pytest.mark.one_backend


@given(st.integers(0, 999), st.integers(1, 40))
def test_statistics_are_independent_of_batch_size(seed, batch_size):
    rng = np.random.default_rng(seed)
    samples, labels, weights = rng.normal(size=(50, 3)), rng.integers(0, 4, 50), rng.random(50)
    statistics = ClassStatistics(5, 3, "class")
    for start in range(0, 50, batch_size):
        statistics.add(*(array[start : start + batch_size] for array in (samples, labels, weights)))
    expected_sums, expected_second_moments = np.zeros((5, 3)), np.zeros((5, 3, 3))
    for sample, label, weight in zip(samples, labels, weights, strict=True):
        expected_sums[label] += weight * sample
        expected_second_moments[label] += weight * np.outer(sample, sample)
    np.testing.assert_allclose(statistics.sums, expected_sums, atol=1e-12)
    np.testing.assert_allclose(statistics.second_moments, expected_second_moments, atol=1e-12)
    assert not statistics.compute_class_means()[4].any()


def accumulate_statistics(samples, labels, weights, scatter="packed"):
    statistics = ClassStatistics(4, samples.shape[1], scatter)
    statistics.add(samples, labels, weights)
    return statistics


def assert_statistics_close(actual, expected):
    for name in ("counts", "sums", "second_moments"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-5)


def test_every_form_of_the_second_moment_matches_the_dense_product():
    samples, labels, weights = make_features(0, sample_count=5000, width=5)
    expected = samples.T * weights @ samples
    moments = {
        scatter: accumulate_statistics(samples, labels, weights, scatter).second_moments
        for scatter in ("trace", "shared", "class", "packed")
    }
    np.testing.assert_allclose(moments["trace"], expected.trace())
    np.testing.assert_allclose(moments["shared"][0], expected)
    np.testing.assert_allclose(moments["class"].sum(axis=0), expected)
    unpacked = lapack.stfttr(5, moments["packed"])[0]
    np.testing.assert_allclose(np.triu(unpacked), np.triu(expected), atol=1e-2)


@given(SEEDS, st.integers(1, 39))
def test_negative_weights_subtract_samples(seed, count):
    samples, labels, weights = make_features(seed)
    statistics = accumulate_statistics(samples, labels, weights)
    statistics.add(samples[:count], labels[:count], -weights[:count])
    expected = accumulate_statistics(samples[count:], labels[count:], weights[count:])
    assert_statistics_close(statistics, expected)


def test_rescaling_is_equivalent_to_scaling_the_weights():
    samples, labels, weights = make_features(0)
    statistics = accumulate_statistics(samples, labels, weights)
    statistics.rescale_weights(0.3)
    expected = accumulate_statistics(samples, labels, 0.3 * weights)
    assert_statistics_close(statistics, expected)
    np.testing.assert_allclose(statistics.squared_weights, expected.squared_weights)


def test_effective_counts_follow_kish():
    labels = np.array([0, 0, 0, 1, 1])
    statistics = accumulate_statistics(np.eye(5), labels, np.array([5.0, 5, 5, 1, 3]), "none")
    np.testing.assert_allclose(statistics.effective_counts, [3, 16 / 10, 0, 0])
