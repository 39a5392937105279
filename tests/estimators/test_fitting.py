"""Validation data, groups, callbacks, progress bars, reproducibility and thread safety."""

import random
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pandas as pd
import pytest

import keras_corel as kc
from keras_corel.callbacks import fit_monitor
from tests.callbacks.test_tensorboard import read_scalars
from tests.helpers import make_blobs

X, Y = make_blobs(200, spread=2)
NAMES = np.array(["b", "c", "a"])
COLUMNS = list("uvwxyz")
TABLE = pd.DataFrame(X, columns=COLUMNS)


def make_network_classifier(**parameters):
    return kc.CorelClassifier(**{"epochs": 4, "random_state": 0, **parameters})


def make_validation_data():
    """Its columns are in the reverse order of `TABLE`."""
    x, y = make_blobs(100, seed=1, spread=2)
    return pd.DataFrame(x, columns=COLUMNS).iloc[:, ::-1], NAMES[y]


@pytest.mark.many_traces
@pytest.mark.usefixtures("few_features")
def test_validation_data_is_calibrated_on_but_not_learned():
    x, y = make_validation_data()
    model = make_network_classifier().fit(TABLE, NAMES[Y], validation_data=(x, y))
    assert model.model_.layers[-2].counts.numpy().sum() == 200
    assert model.is_known(x).mean() == pytest.approx(0.96)


@pytest.mark.many_traces
def test_validation_metrics_reach_callbacks(tmp_path):
    validation_data, history = make_validation_data(), keras.callbacks.History()
    # With this similarity, the final layer is also the one that the network trains against.
    model = make_network_classifier(similarity="whitened")
    callbacks = [history, kc.CorelTensorBoard(tmp_path)]
    model.fit(TABLE, NAMES[Y], validation_data=validation_data, callbacks=callbacks)
    accuracy = model.score(*validation_data)
    assert history.history["val_accuracy"][-1] == pytest.approx(accuracy, abs=0.02)
    assert len(read_scalars(tmp_path / "validation")["corel/macro_f1"]) == model.n_iter_ == 4
    assert "a\tcentroid" in (tmp_path / "train" / "labels.tsv").read_text()


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"validation_data": (TABLE[:1], ["d"])}, r"labels \['d'\]"),
        ({"groups": [0, 1]}, "`groups` for each of the 200 samples"),
        ({"groups": [0, None] * 100}, "Sample 1 has a missing value in `groups`"),
    ],
)
def test_invalid_fit_argument_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        kc.CorelClassifier().fit(TABLE, NAMES[Y], **arguments)


@pytest.mark.many_traces
@pytest.mark.usefixtures("few_features")
def test_logging_callback_does_not_change_result():
    history = keras.callbacks.History()
    model = make_network_classifier().fit(X, Y, callbacks=[history])
    assert len(history.history["val_loss"]) == 4
    expected = make_network_classifier().fit(X, Y).centroids_
    np.testing.assert_allclose(model.centroids_, expected, atol=1e-5)


@pytest.mark.many_traces
@pytest.mark.usefixtures("few_features")
def test_early_stopping_and_learning_rate_callbacks_take_effect():
    history = keras.callbacks.History()
    early_stopping = keras.callbacks.EarlyStopping("val_accuracy", min_delta=1, patience=1)
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 1e-3 / (epoch + 1))
    model = make_network_classifier().fit(X, Y, callbacks=[early_stopping, scheduler, history])
    assert model.n_iter_ == 2 and model.threshold_ is not None
    assert history.history["learning_rate"] == pytest.approx([1e-3, 5e-4])


@pytest.mark.many_traces
@pytest.mark.parametrize(
    ("delay_seconds", "verbose", "is_shown"),
    [(600, "auto", False), (1e-3, 0, False), (1e-3, "auto", True)],
)
def test_progress_bar_appears_only_after_delay(
    delay_seconds, verbose, is_shown, monkeypatch, capsys
):
    monkeypatch.setattr(fit_monitor, "PROGRESS_DELAY_SECONDS", delay_seconds)
    make_network_classifier(similarity="whitened", epochs=1, verbose=verbose).fit(X, Y)
    output = capsys.readouterr()
    assert ("Training" in output.err) == is_shown
    assert "Training" not in output.out


@pytest.mark.usefixtures("few_features")
def test_dropout_is_reproducible_across_threads():
    x, y = make_blobs(100, width=130, spread=6)

    def compute_scores(_=None):
        return make_network_classifier(epochs=2).fit(x, y).decision_function(x)

    expected = compute_scores()
    keras.utils.set_random_seed(random.randrange(1, 100))
    with ThreadPoolExecutor(2) as executor:
        for scores in executor.map(compute_scores, range(2)):
            np.testing.assert_allclose(scores, expected, atol=1e-5)


@pytest.mark.usefixtures("few_features")
def test_concurrent_edits_are_atomic_and_lose_no_update():
    x, y = make_blobs(200, 6)
    model = make_network_classifier(epochs=1).fit(x[y < 3], y[y < 3])
    initial_count = model.model_.layers[-2].counts.numpy().sum()

    def run_task(index):
        if index in (21, 41, 61):
            label = index // 20 + 2
            model.add_classes(x[y == label][:1], [label])
        elif index % 2:
            kc.add_examples(model, x[:1], y[:1])
        else:
            assert model.predict_proba(x[:3]).argmax(axis=1).tolist() == [0, 1, 2]

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(run_task, range(80)))
    assert model.classes_.tolist() == [0, 1, 2, 3, 4, 5]
    assert model.model_.layers[-2].counts.numpy().sum() == initial_count + 40


def make_grouped_samples(group_count, group_size, seed):
    """Groups whose samples are correlated, but too far apart to be inferred as near-duplicates."""
    rng = np.random.default_rng(seed)
    groups = np.arange(group_count).repeat(group_size)
    y = groups % 3
    group_offsets = rng.normal(size=(group_count, 20))
    x = 2 * np.eye(20)[y] + group_offsets[groups] + rng.normal(0, 0.5, (len(y), 20))
    return x, y, groups


@pytest.fixture(scope="module")
def grouped_models():
    """Several, because a rate estimated from 60 groups has a standard error of 0.03 to 0.04."""
    datasets = (make_grouped_samples(60, 10, seed) for seed in range(3))
    return [kc.CorelClassifier(random_state=0).fit(x, y, groups=g) for x, y, g in datasets]


@pytest.mark.many_traces
@pytest.mark.xdist_group("groups")
class TestNewGroups:
    x, y, _ = make_grouped_samples(600, 1, seed=100)

    def test_acceptance_rate(self, grouped_models):
        is_known = [model.is_known(self.x) for model in grouped_models]
        assert np.mean(is_known) == pytest.approx(0.95, abs=0.04)

    def test_prediction_set_coverage(self, grouped_models):
        is_covered = [
            label in labels
            for model in grouped_models
            for label, labels in zip(self.y, model.prediction_sets(self.x, 0.9), strict=True)
        ]
        assert np.mean(is_covered) == pytest.approx(0.9, abs=0.04)
