import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_corel.data.batches import Batch, slice_batch, split_batch
from keras_corel.engine.solver import SolvedStatistics, normalize_features
from tests.discriminant_helpers import (
    REGULARIZATION,
    SEEDS,
    ReferenceDiscriminant,
    assert_scores_close,
    make_features,
)

pytestmark = pytest.mark.one_backend
PROBES = make_features(10_000)[0]


def make_statistics():
    return SolvedStatistics.make_empty(4, 24, REGULARIZATION)


def assert_matches_refit(statistics, samples, regularization=REGULARIZATION):
    expected = ReferenceDiscriminant(*samples, regularization).compute_similarities(PROBES, 4)
    assert_scores_close(statistics.get_solver().solve().compute_similarities(PROBES), expected)


def test_normalize_features_drops_samples_without_weight():
    batch = Batch(np.array([[3.0, 4.0], [1.0, 0.0]]), np.array([0, 1]), np.array([2.0, 0.0]))
    features, labels, weights = normalize_features(batch)
    np.testing.assert_allclose(features, [[0.6, 0.8]], rtol=1e-6)
    assert (features.dtype, labels.tolist(), weights.tolist()) == ("float32", [0], [2])


@given(SEEDS, st.integers(1, 40))
def test_the_solution_is_independent_of_the_batch_size(seed, batch_size):
    samples = Batch(*make_features(seed))
    assert_matches_refit(make_statistics().add_batches(split_batch(samples, batch_size)), samples)


@given(SEEDS, st.lists(st.tuples(st.integers(-8, 16), st.booleans()), max_size=8))
def test_any_sequence_of_additions_subtractions_and_solves_matches_a_refit(seed, steps):
    samples = Batch(*make_features(seed, sample_count=140))
    end = 6
    statistics = make_statistics().add_batches([slice_batch(samples, slice(end))])
    for change, solves in steps:
        new_end = max(end + change, 4)
        batch = slice_batch(samples, slice(*sorted([end, new_end])))
        statistics.add(batch._replace(weights=np.sign(change) * batch.weights))
        end = new_end
        if solves:
            statistics.get_solver()
    assert_matches_refit(statistics, slice_batch(samples, slice(end)))


def test_additions_and_subtractions_may_alternate_between_solves():
    samples = Batch(*make_features(0))
    statistics = make_statistics().add_batches([slice_batch(samples, slice(2, 37))])
    statistics.get_solver()
    statistics.add(slice_batch(samples, slice(37, None)))
    statistics.add(slice_batch(samples._replace(weights=-samples.weights), slice(2, 4)))
    assert_matches_refit(statistics, slice_batch(samples, slice(4, None)))


def test_a_small_edit_reuses_the_factorization():
    samples = Batch(*make_features(0))
    statistics = make_statistics().add_batches([samples])
    factor = statistics.get_solver().system.factor
    statistics.add(slice_batch(samples, slice(1)))
    assert factor is not None
    assert statistics.get_solver().system.factor is factor


@pytest.mark.parametrize("sample_count", [8, 40])
@pytest.mark.parametrize("is_solved", [False, True])
def test_a_view_changes_only_its_own_regularization(sample_count, is_solved):
    samples = Batch(*make_features(0, sample_count))
    statistics = make_statistics().add_batches([samples])
    if is_solved:
        statistics.get_solver()
    assert_matches_refit(statistics.with_regularization(3.0), samples, 3.0)
    assert_matches_refit(statistics, samples)


def test_a_large_total_weight_does_not_make_the_matrix_indefinite():
    features, labels, weights = make_features(0, sample_count=16)
    statistics = make_statistics().add_batches([Batch(features, labels, 1e8 * weights)])
    similarities = statistics.get_solver().solve().compute_similarities(features)
    np.testing.assert_array_equal(similarities.argmax(axis=1), labels)
