import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from keras_corel.class_statistics import ClassStatistics
from keras_corel.ops.discriminant import SKETCH_SIZE, DiscriminantSolver
from tests.discriminant_helpers import (
    REGULARIZATION,
    SEEDS,
    ReferenceDiscriminant,
    assert_scores_close,
    make_features,
)

pytestmark = pytest.mark.one_backend
PROBES = make_features(10_000)[0]


def fit_solver(features, labels, weights, class_count=4):
    statistics = ClassStatistics(class_count, features.shape[1], "packed")
    statistics.add(features, labels, weights)
    return DiscriminantSolver.from_statistics(
        statistics.counts, statistics.sums, statistics.second_moments, REGULARIZATION
    )


def select_samples(samples, indices):
    return [array[indices] for array in samples]


def assert_matches_refit(solver, samples):
    expected = ReferenceDiscriminant(*samples).compute_similarities(
        PROBES, len(solver.class_weights)
    )
    assert_scores_close(solver.solve().compute_similarities(PROBES), expected)


@given(SEEDS, st.integers(4, 120), st.integers(2, 4))
def test_similarities_match_the_formula(seed, sample_count, class_count):
    samples = make_features(seed, sample_count, class_count=class_count)
    assert_matches_refit(fit_solver(*samples), samples)


def test_there_may_be_more_classes_than_features():
    samples = make_features(0, 200, class_count=50)
    assert_matches_refit(fit_solver(*samples, class_count=50), samples)


@given(SEEDS, st.integers(0, 39))
def test_adding_samples_matches_a_refit(seed, start):
    samples = make_features(seed)
    solver = fit_solver(*select_samples(samples, slice(start)))
    assert_matches_refit(solver.update(*select_samples(samples, slice(start, None))), samples)


@given(SEEDS, st.integers(1, 30))
def test_subtracting_samples_matches_a_refit(seed, count):
    samples = make_features(seed)
    features, labels, weights = select_samples(samples, slice(count))
    solver = fit_solver(*samples).update(features, labels, -weights)
    assert_matches_refit(solver, select_samples(samples, slice(count, None)))


def test_a_solver_without_a_second_moment_matches_a_refit():
    samples = make_features(0, sample_count=10)
    solver = DiscriminantSolver.make_empty(4, 24, REGULARIZATION)
    assert_matches_refit(solver.update(*samples), samples)


def test_a_class_whose_samples_were_all_subtracted_is_absent():
    samples = make_features(0)
    features, labels, weights = select_samples(samples, samples[1] == 2)
    solver = fit_solver(*samples).update(features, labels, -weights)
    assert_matches_refit(solver, select_samples(samples, samples[1] != 2))


def test_appended_classes_match_a_refit():
    samples = make_features(0, class_count=6)
    solver = fit_solver(*select_samples(samples, samples[1] < 4)).append_classes(3)
    assert_matches_refit(solver.update(*select_samples(samples, samples[1] >= 4)), samples)


def test_inverse_peaks_scale_each_class_mean_to_one():
    samples = make_features(0)
    solution = fit_solver(*samples).solve()
    peaks = solution.compute_similarities(ReferenceDiscriminant(*samples).means).diagonal()
    assert_scores_close(peaks * solution.inverse_peaks, 1)


def test_the_sketch_estimates_the_squared_residual():
    samples = make_features(0)
    estimates = np.square(PROBES @ fit_solver(*samples).solve().probe_residuals).sum(axis=1)
    expected = ReferenceDiscriminant(*samples).compute_squared_residuals(PROBES)
    # Four standard deviations of a chi-squared variable, relative to its mean.
    np.testing.assert_allclose(estimates, expected, rtol=4 * np.sqrt(2 / SKETCH_SIZE))


@given(SEEDS, st.integers(1, 30))
def test_an_excluded_fold_is_scored_as_by_a_refit_without_it(seed, fold_size):
    samples = make_features(seed)
    fold = select_samples(samples, slice(-fold_size, None))
    training = select_samples(samples, slice(-fold_size))
    actual = fit_solver(*samples).score_samples(*fold, exclude=True)
    expected = ReferenceDiscriminant(*training).compute_similarities(fold[0])
    assert_scores_close(actual.target_scores, expected[np.arange(fold_size), fold[1]])
    assert_scores_close(actual.top_scores, -np.sort(-expected, axis=1))
    assert_scores_close(actual.top_scores, np.take_along_axis(expected, actual.classes, axis=1))
    refitted = fit_solver(*training).score_samples(*fold, exclude=False)
    np.testing.assert_allclose(
        actual.in_distribution_scores, refitted.in_distribution_scores, rtol=1e-3, atol=1e-3
    )


def test_samples_of_a_class_that_the_fold_empties_are_not_scored():
    samples = make_features(0)
    fold = select_samples(samples, (samples[1] == 2) | (np.arange(40) == 0))
    assert fit_solver(*samples).score_samples(*fold, exclude=True).labels.tolist() == [0]


def test_regression_matches_scikit_learn():
    features, labels, weights = make_features(0)
    outputs, leverages = fit_solver(features, labels, weights).compute_ridge_outputs(features)
    ridge = Ridge(REGULARIZATION, fit_intercept=False)
    x = features.astype("float64")
    assert_scores_close(outputs, ridge.fit(x, np.eye(4)[labels], weights).predict(x))
    hat_matrix = ridge.fit(x, np.eye(len(x)), weights).predict(x)
    assert_scores_close(leverages * weights, hat_matrix.diagonal())
