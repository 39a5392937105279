import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

import keras_corel as kc
from keras_corel.data import near_duplicates
from keras_corel.data.near_duplicates import TABLE_RADIUS, infer_groups
from keras_corel.encoders import fitters
from tests.helpers import make_blobs

pytestmark = pytest.mark.one_backend


def repeat_samples(x, y, repeats, noise=0.1):
    """Noisy copies of each sample in random order, their labels and their source indices."""
    rng = np.random.default_rng(0)
    sources = rng.permutation(np.repeat(np.arange(len(y)), repeats))
    return x[sources] + noise * rng.normal(size=x[sources].shape), y[sources], sources


def assert_no_groups(x, y):
    np.testing.assert_array_equal(infer_groups(x, y, TABLE_RADIUS), np.arange(len(y)))


@pytest.mark.parametrize(
    "repeats",
    [2, 7, np.tile([1, 1, 8], 30), np.arange(90) % 7 + 1],
    ids=["2", "7", "rare", "mixed"],
)
def test_repeated_measurements_are_grouped(repeats):
    x, y, sources = repeat_samples(*make_blobs(90, 3, 12, spread=2), repeats)
    assert adjusted_rand_score(sources, infer_groups(x, y, TABLE_RADIUS)) > 0.97


@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 0), (1e4, 0), (1, 1e3)])
def test_groups_are_invariant_to_scale_and_offset(scale, offset):
    x, y, _ = repeat_samples(*make_blobs(90, 3, 12, spread=2), 3)
    actual = infer_groups((scale * x + offset).astype("float32"), y, TABLE_RADIUS)
    np.testing.assert_array_equal(actual, infer_groups(x, y, TABLE_RADIUS))


def test_a_large_class_is_clustered_in_blocks(monkeypatch):
    monkeypatch.setattr(near_duplicates, "_BLOCK_SIZE", 200)
    x, y, sources = repeat_samples(*make_blobs(300, 2, 12, spread=2), 4)
    assert adjusted_rand_score(sources, infer_groups(x, y, TABLE_RADIUS)) > 0.9


def test_a_group_is_identified_by_its_first_index():
    """Hashes differ between processes, so folds would not be reproducible with those."""
    x, y = make_blobs(40, 2, 12)
    groups = infer_groups(np.r_[x, x[::-1]], np.r_[y, y[::-1]], TABLE_RADIUS)
    np.testing.assert_array_equal(groups, [*range(40), *range(40)[::-1]])


def test_independent_samples_are_not_grouped():
    assert_no_groups(*make_blobs(300, 3, 12))
    assert_no_groups(*make_blobs(300, 100, 12, spread=0.01))


def test_few_handwritten_digits_are_grouped():
    x, y = load_digits(return_X_y=True)
    assert len(np.unique(infer_groups(x, y, TABLE_RADIUS))) > 0.98 * len(y)


def test_groups_that_do_not_predict_each_other_are_discarded():
    x, y = make_blobs(100, 4, 12, spread=2)
    assert_no_groups(*repeat_samples(x, np.random.default_rng(0).permutation(y), 5)[:2])


def test_a_frequent_value_is_not_a_group():
    repeats = np.r_[40, [2] * 299]
    x, y, sources = repeat_samples(*make_blobs(300, 3, 12), repeats, noise=0)
    groups = infer_groups(x, y, TABLE_RADIUS)
    assert len(np.unique(groups[sources == 0])) == 40
    assert len(np.unique(groups[sources > 0])) == 299


def test_the_majority_of_a_class_is_not_a_group():
    x, y = make_blobs(90, 3, 12)
    y[0] = 3
    x, y, _ = repeat_samples(x, y, 4, noise=0.01)
    groups = infer_groups(x, y, TABLE_RADIUS)
    assert len(np.unique(groups[y == 3])) == 4
    assert len(np.unique(groups[y < 3])) == 89


def test_degenerate_data_has_no_groups():
    assert_no_groups(np.eye(3), np.arange(3))
    assert_no_groups(np.ones((8, 2)), np.arange(8) % 2)


def test_inferred_groups_keep_an_estimator_calibrated(monkeypatch):
    monkeypatch.setattr(fitters, "LEARNED_FEATURE_COUNT", 256)
    x, y = make_blobs(1120, 4, 16, spread=3)
    repeated_x, repeated_y, _ = repeat_samples(x[:120], y[:120], 4)
    classifier = kc.CorelClassifier(random_state=0)
    labels, confidence, is_known = classifier.fit(repeated_x, repeated_y).answer(x[120:])
    assert is_known.mean() > 0.87
    assert confidence.mean() == pytest.approx(np.mean(labels == y[120:]), abs=0.08)
    classifier.fit(repeated_x, repeated_y, groups=np.arange(len(repeated_y)))
    assert classifier.is_known(x[120:]).mean() < 0.75
