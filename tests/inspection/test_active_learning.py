import numpy as np
import pytest

import keras_corel as kc
from tests.helpers import make_blobs
from tests.inspection.helpers import X, Y, make_dataset, make_fitted_model


def test_rows_to_label_selects_diverse_uncertain_and_out_of_distribution_samples():
    rng, (in_distribution, _) = np.random.default_rng(0), make_blobs(600, seed=1, spread=0.3)
    means = [X[label == Y].mean(axis=0) for label in range(3)]
    # 60 samples between classes 0 and 1, 10 between classes 1 and 2, and 10 outliers of class 2.
    locations = [(means[0] + means[1]) / 2] * 60 + [(means[1] + means[2]) / 2] * 10
    locations += [means[2] + 5 * np.linalg.svd(np.stack(means))[2][-1]] * 10
    pool = np.r_[locations + rng.normal(0, 0.05, (80, 6)), in_distribution].astype("float32")
    model = make_fitted_model()
    selected = kc.rows_to_label(model, pool, 8)
    assert len(set(selected)) == 8
    assert np.histogram(selected, [0, 60, 70, 80])[0].all()
    np.testing.assert_array_equal(kc.rows_to_label(model, make_dataset(pool), 8), selected)


@pytest.mark.many_traces
def test_rows_to_label_excludes_duplicates():
    selected = kc.rows_to_label(make_fitted_model(), np.tile(X[:5], (9, 1)), 20)
    assert sorted(selected) == [0, 1, 2, 3, 4]


@pytest.mark.many_traces
def test_rows_to_label_rejects_excessive_count_and_shuffled_dataset():
    model = make_fitted_model()
    with pytest.raises(ValueError, match="at most 10,000"):
        kc.rows_to_label(model, X, 10_001)
    with pytest.raises(ValueError, match="shuffle=False"):
        kc.rows_to_label(model, make_dataset(X).shuffle(50), 5)
