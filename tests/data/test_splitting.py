import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_corel.data.splitting import SMALL_DATASET_SIZE, make_folds, make_holdouts
from tests.discriminant_helpers import SEEDS

pytestmark = pytest.mark.one_backend
INDICES = np.arange(60)
LABELS = INDICES % 3


@given(SEEDS, st.integers(2, 8))
def test_folds_partition_the_samples_evenly(seed, fold_count):
    folds = make_folds(LABELS, INDICES, fold_count, seed)
    assert len(folds) == fold_count
    assert np.ptp([len(fold) for fold in folds]) <= 1
    np.testing.assert_array_equal(np.sort(np.concatenate(folds)), INDICES)


@given(SEEDS, st.integers(1, 30), st.integers(2, 25), st.integers(1, 12))
def test_no_fold_splits_a_group_or_holds_a_whole_class(seed, group_count, class_count, fold_count):
    rng = np.random.default_rng(seed)
    groups = rng.integers(group_count, size=60)
    labels = rng.integers(class_count, size=60)
    for fold in make_folds(labels, groups, fold_count, seed):
        assert len(fold)
        assert set(groups[fold]).isdisjoint(np.delete(groups, fold))
        assert set(np.delete(labels, fold)) == set(labels)


def test_only_the_group_of_a_singleton_class_is_omitted():
    labels = np.r_[3, LABELS[1:]]
    folds = make_folds(labels, INDICES // 2, 5, seed=0)
    np.testing.assert_array_equal(np.sort(np.concatenate(folds)), INDICES[2:])


@pytest.mark.parametrize("fold_count", [1, 3, 100])
def test_folds_contain_exactly_the_candidates(fold_count):
    folds = make_folds(LABELS, INDICES, fold_count, 0, candidates=INDICES[10:25])
    assert len(folds) == min(fold_count, 15)
    np.testing.assert_array_equal(np.sort(np.concatenate(folds)), INDICES[10:25])


def test_one_sample_per_class_gives_no_folds():
    assert make_folds(INDICES, INDICES, 5, seed=0) == []


def test_the_seed_determines_the_folds():
    first, repeated, other = (make_folds(LABELS, INDICES, 4, seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_the_holdout_fraction_depends_on_the_group_count():
    indices = np.arange(2 * SMALL_DATASET_SIZE)
    many_groups_holdout = make_holdouts(indices % 3, indices, seed=0)[0]
    few_groups_holdout = make_holdouts(indices % 3, indices // 4, seed=0)[0]
    assert 0 < len(many_groups_holdout) < len(few_groups_holdout) < len(indices) / 2
