import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_corel as kc
from tests.helpers import compute_outputs, fit_model, make_blobs, make_model

X, Y = make_blobs(500, 5, spread=0.7)
X_TEST, Y_TEST = make_blobs(1000, 5, seed=1, spread=0.7)
NAMES = np.array(list("dcbaz"))  # Unsorted, to detect any reordering of the classes.
IS_OLD = Y < 4
many_traces = pytest.mark.many_traces


def make_base_model(**layer):
    keras.utils.set_random_seed(0)
    model = make_model(4, hidden=(16, 4), **{"class_names": NAMES[:4]} | layer)
    kc.update_centroids(model, X[IS_OLD], Y[IS_OLD])
    kc.calibrate(model, X_TEST[Y_TEST < 4], Y_TEST[Y_TEST < 4])
    return model


def compute_accuracy(model):
    return np.mean(kc.answer(model, X_TEST).label == NAMES[Y_TEST])


@pytest.fixture(scope="module")
def few_shot():
    """A model, and its copy after retraining with 5 samples of a new class."""
    model = make_base_model()
    is_used = IS_OLD | (np.arange(500) < 25)
    return model, kc.retrain(model, X[is_used], NAMES[Y[is_used]], steps=40)


def test_a_few_shot_class_is_more_accurate_than_with_add_classes(few_shot):
    model, retrained = few_shot
    baseline = compute_accuracy(kc.add_classes(model, X[~IS_OLD][:5], ["z"] * 5))
    assert compute_accuracy(retrained) > max(baseline + 0.03, 0.9)


def test_the_acceptance_rate_of_old_classes_is_preserved(few_shot):
    acceptance = kc.answer(few_shot[1], X_TEST[Y_TEST < 4]).known.mean()
    assert acceptance == pytest.approx(0.95, abs=0.05)


def test_the_class_order_is_preserved(few_shot):
    assert few_shot[1].layers[-2].class_names == list(NAMES)


def test_the_result_is_compiled(few_shot):
    assert few_shot[1].compiled


def test_the_source_model_is_not_modified(few_shot):
    np.testing.assert_array_equal(
        compute_outputs(few_shot[0], X), compute_outputs(make_base_model(), X)
    )


def test_prediction_sets_need_calibration_without_validation_data(few_shot):
    with pytest.raises(ValueError, match="Call `calibrate`"):
        kc.prediction_sets(few_shot[1], X)


def retrain_with_validation_data():
    validation_data = (X_TEST, NAMES[Y_TEST])
    return kc.retrain(make_base_model(), X, NAMES[Y], validation_data=validation_data, steps=8)


@pytest.fixture(scope="module")
def calibrated():
    return retrain_with_validation_data()


@many_traces
def test_the_same_seed_gives_the_same_model(calibrated):
    repeated = retrain_with_validation_data()
    np.testing.assert_array_equal(compute_outputs(repeated, X), compute_outputs(calibrated, X))


@many_traces
def test_validation_data_calibrates_the_threshold(calibrated):
    assert kc.answer(calibrated, X_TEST).known.mean() == pytest.approx(0.95, abs=0.003)


@many_traces
def test_validation_data_calibrates_prediction_sets(calibrated):
    pairs = zip(NAMES[Y_TEST], kc.prediction_sets(calibrated, X_TEST, 0.99), strict=True)
    assert np.mean([label in labels for label, labels in pairs]) >= 0.99


@many_traces
def test_a_dataset_with_integer_labels_respects_merged_and_removed_classes():
    model = make_base_model(class_names=None)
    kc.merge_classes(model, [2], into=0)
    kc.remove_class(model, 1)
    dataset = tf.data.Dataset.from_tensor_slices((X[Y != 1], Y[Y != 1])).shuffle(99).batch(64)
    predicted = kc.answer(kc.retrain(model, dataset, steps=40), X_TEST[Y_TEST != 1]).label
    expected = np.where(Y_TEST == 2, 0, Y_TEST)[Y_TEST != 1]
    assert (predicted == expected).mean() > 0.95
    assert set(predicted) == {0, 3, 4}


@many_traces
@pytest.mark.parametrize(
    ("counts", "expected"),
    [([20, 20, 20, 20], [100, 40, 40, 40]), ([20, 80, 20, 20, 100], [100, 80, 40, 40, 100])],
)
def test_priors_follow_the_maximum_count_of_each_class(counts, expected):
    model = make_model(4, hidden=(16,))
    is_used = IS_OLD & ((Y == 0) | (np.arange(500) < 200))  # Counts of 100, 40, 40 and 40.
    kc.update_centroids(model, X[is_used], Y[is_used])
    indices = np.concatenate([np.flatnonzero(label == Y)[:n] for label, n in enumerate(counts)])
    layer = kc.retrain(model, X[indices], Y[indices], steps=4).layers[-2]
    np.testing.assert_allclose(layer.counts.numpy(), expected, rtol=1e-5)
    log_sizes = np.log(expected) - np.log(expected).mean()
    np.testing.assert_allclose(layer.decision_rule.log_sizes.numpy(), log_sizes, atol=1e-5)


@many_traces
def test_an_uncalibrated_model_is_calibrated_by_many_new_samples():
    x, y = make_blobs(3000, 2, spread=2.5)
    x_test, y_test = make_blobs(3000, 2, seed=1, spread=2.5)
    model = make_model(2)
    fit_model(model, x[:14], np.r_[0, 0, 0, 0, y[4:14]])
    result = kc.answer(kc.retrain(model, x, y), x_test)
    assert (result.label == y_test).mean() == pytest.approx(result.confidence.mean(), abs=0.05)
    assert result.known.mean() == pytest.approx(0.95, abs=0.03)


@many_traces
def test_a_dataset_can_name_a_new_class():
    dataset = tf.data.Dataset.from_tensor_slices((X, NAMES[Y])).batch(64)
    assert kc.retrain(make_base_model(), dataset, steps=2).layers[-2].class_names == list(NAMES)


@many_traces
@pytest.mark.parametrize(
    ("x", "y", "validation_data", "message"),
    [
        (X[Y > 0], NAMES[Y[Y > 0]], None, r"none of \['d'\]"),
        (X, np.where(IS_OLD, Y, 9), None, "without a gap"),
        (X[IS_OLD], Y[IS_OLD], (X, NAMES[Y]), "In `validation_data`"),
    ],
)
def test_invalid_labels_raise(x, y, validation_data, message):
    with pytest.raises(ValueError, match=message):
        kc.retrain(make_base_model(), x, y, validation_data=validation_data)


@many_traces
def test_steps_without_trainable_weights_raise():
    model = make_model(4, hidden=())
    kc.update_centroids(model, X[IS_OLD], Y[IS_OLD])
    with pytest.raises(ValueError, match="takes no steps"):
        kc.retrain(model, X, Y, steps=5)
