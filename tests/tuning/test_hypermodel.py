import os
import socket
import subprocess
import sys

import keras
import keras_tuner as kt
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.metrics import recall_score, roc_auc_score

import keras_corel as kc
from tests.helpers import (
    ROOT,
    assert_centroids_equal_class_means,
    compute_class_means,
    encode_samples,
    get_centroids,
    make_blobs,
)

TRAIN, VALIDATION = make_blobs(spread=2), make_blobs(seed=1, spread=2)
SMALL_SEARCH_SPACE = {"width": 8, "bottleneck": 4, "last_width": 8, "linear_width": 4}


def make_tuner(
    tuner_class,
    directory,
    space=SMALL_SEARCH_SPACE,
    objective="val_accuracy",
    hypermodel=None,
    **options,
):
    hypermodel = hypermodel or kc.CorelHyperModel(6, 3, space)
    return tuner_class(hypermodel, objective=objective, directory=directory, seed=1, **options)


def get_trial_statuses(tuner):
    return [trial.status for trial in tuner.oracle.trials.values()]


@pytest.mark.parametrize(
    ("tuner_class", "options"),
    [
        (kt.RandomSearch, {"max_trials": 3}),
        pytest.param(kt.Hyperband, {"max_epochs": 2, "factor": 2}, marks=pytest.mark.many_traces),
        pytest.param(
            kt.BayesianOptimization,
            {"max_trials": 3, "num_initial_points": 2},
            marks=pytest.mark.many_traces,
        ),
        pytest.param(kt.GridSearch, {"max_trials": 3}, marks=pytest.mark.many_traces),
    ],
)
def test_best_model_reproduces_trial_score(tmp_path, tuner_class, options):
    tuner = make_tuner(tuner_class, tmp_path, **options)
    tuner.search(*TRAIN, validation_data=VALIDATION, epochs=2, verbose=0)
    assert set(get_trial_statuses(tuner)) == {"COMPLETED"}
    accuracy = (
        tuner.get_best_models()[0].predict(VALIDATION[0], verbose=0).argmax(1) == VALIDATION[1]
    ).mean()
    assert accuracy == pytest.approx(tuner.oracle.get_best_trials()[0].score)


@pytest.mark.one_backend
@pytest.mark.parametrize("head", ["centroids", "softmax"])
def test_search_accepts_datasets_and_macro_f1_objective_with_default_arguments(tmp_path, head):
    train_dataset, validation_dataset = (
        tf.data.Dataset.from_tensor_slices(arrays).batch(32) for arrays in (TRAIN, VALIDATION)
    )
    hypermodel = kc.CorelHyperModel(6, 3, {"encoder": "linear", "learning_rate": 0.01}, head=head)
    objective = kt.Objective("val_macro_f1", "max")
    tuner = make_tuner(kt.RandomSearch, tmp_path, None, objective, hypermodel, max_trials=1)
    tuner.search(train_dataset, validation_data=validation_dataset, verbose=0)
    trial = tuner.oracle.get_best_trials()[0]
    assert trial.score > 0.6
    assert {"batch_size", "depth", "leak"}.isdisjoint(trial.hyperparameters.values)


@pytest.mark.one_backend
def test_only_active_hyperparameters_are_sampled(tmp_path):
    tuner = make_tuner(kt.RandomSearch, tmp_path, None, max_trials=60)
    sampled_names = set()
    for i in range(60):
        values = tuner.oracle.create_trial(f"worker{i}").hyperparameters.values
        sampled_names |= set(values)
        assert ("leak" in values) == (values.get("activation") == "leaky_relu")
        assert ("bottleneck" in values) == (values.get("depth") == 3)
        assert ("depth" in values) == (values["encoder"] == "mlp")
        assert ("centroid_repulsion" in values) == (values.get("centroids") == "batch")
    assert sampled_names == set(tuner.hypermodel.space) - {"batch_size"}


@pytest.mark.one_backend
def test_search_space_accepts_overrides_and_custom_encoder():
    hp = kt.HyperParameters()
    hp.Fixed("depth", 1)
    hp.Int("width", 5, 9)
    model = kc.CorelHyperModel(6, 3, {"hardness": 2}).build(hp)
    assert (model.layers[0].output_shape, model.loss.hardness) == ((None, 5), 2)
    custom_hypermodel = kc.CorelHyperModel(
        6, 3, encoder=lambda hp: keras.layers.Dense(hp.Int("units", 7, 9))
    )
    hp = kt.HyperParameters()
    assert custom_hypermodel.build(hp).layers[0].units == 7
    assert "depth" not in hp.values
    with pytest.raises(ValueError, match="'widht'"):
        kc.CorelHyperModel(6, 3, {"widht": 4})


@pytest.mark.many_traces
def test_diverging_trial_fails_in_isolation_and_interrupted_search_resumes(tmp_path):
    hypermodel = kc.CorelHyperModel(6, 3)
    space = {name: values[0] for name, values in hypermodel.space.items()} | SMALL_SEARCH_SPACE
    space["learning_rate"] = [1e38, 1e-3, 1e-2]

    class InterruptSearch(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if np.isclose(float(self.model.optimizer.learning_rate), 1e-2):
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted_tuner = make_tuner(kt.GridSearch, tmp_path, space)
        interrupted_tuner.search(
            *TRAIN, validation_data=VALIDATION, epochs=2, callbacks=[InterruptSearch()], verbose=0
        )
    tuner = make_tuner(kt.GridSearch, tmp_path, space)
    tuner.search(*TRAIN, validation_data=VALIDATION, epochs=2, verbose=0)
    assert sorted(get_trial_statuses(tuner)) == ["COMPLETED", "COMPLETED", "FAILED"]


BATCH_CENTROID_SPACE = {"similarity": "cosine", "centroids_per_class": 1, "centroids": "batch"}


def test_best_model_is_sequential_after_training_with_batch_centroids(tmp_path):
    space = SMALL_SEARCH_SPACE | BATCH_CENTROID_SPACE | {"centroid_repulsion": 0.1}
    tuner = make_tuner(kt.RandomSearch, tmp_path, space, max_trials=1)
    tuner.search(*TRAIN, validation_data=VALIDATION, epochs=2, verbose=0)
    model = tuner.get_best_models()[0]
    assert type(model) is keras.Sequential
    assert_centroids_equal_class_means(model, *TRAIN)
    score = tuner.oracle.get_best_trials()[0].score
    assert model.evaluate(*VALIDATION, verbose=0)[1] == pytest.approx(score)


@pytest.mark.parametrize(
    ("head", "hypermodel_metrics", "tuner_metrics"),
    [
        ("centroids", [keras.metrics.Recall(name="recall"), "auc"], None),
        pytest.param("centroids", [], ["recall"], marks=pytest.mark.one_backend),
        pytest.param("softmax", ["recall"], None, marks=pytest.mark.one_backend),
    ],
)
def test_probability_metrics_match_scikit_learn(tmp_path, head, hypermodel_metrics, tuner_metrics):
    (x, y), (x_val, y_val) = make_blobs(200, 2, spread=4), make_blobs(200, 2, seed=1, spread=4)
    hypermodel = kc.CorelHyperModel(6, 2, SMALL_SEARCH_SPACE, head=head, metrics=hypermodel_metrics)
    objective = kt.Objective("val_auc", "max")
    options = {"max_trials": 1, "metrics": tuner_metrics}
    tuner = make_tuner(kt.RandomSearch, tmp_path, None, objective, hypermodel, **options)
    labels = pd.Series(y, dtype="category")
    tuner.search(x, labels, validation_data=(x_val, y_val), epochs=1, verbose=0)
    trial, model = tuner.oracle.get_best_trials()[0], tuner.get_best_models()[0]
    margin = np.diff(model.predict(x_val, verbose=0))[:, 0]
    assert trial.score == pytest.approx(roc_auc_score(y_val, margin), abs=0.02)
    recall = trial.metrics.get_last_value("val_recall")
    assert recall == pytest.approx(recall_score(y_val, margin > 0))


@pytest.mark.one_backend
def test_search_supports_sample_weight_and_custom_optimizer_but_not_loss_objective(tmp_path):
    weights = np.random.default_rng(0).random(120)
    tuner = make_tuner(kt.RandomSearch, tmp_path / "weighted", max_trials=1, optimizer="sgd")
    tuner.search(*TRAIN, sample_weight=weights, validation_data=VALIDATION, epochs=1, verbose=0)
    model = tuner.get_best_models()[0]
    expected = compute_class_means(encode_samples(model, TRAIN[0]), TRAIN[1], weights)
    np.testing.assert_allclose(get_centroids(model), expected, atol=1e-5)
    tuner = make_tuner(
        kt.RandomSearch, tmp_path / "loss_objective", objective="val_loss", max_trials=1
    )
    with pytest.raises(ValueError, match="cannot be ranked by their loss"):
        tuner.search(*TRAIN, validation_data=VALIDATION, epochs=1, verbose=0)


WORKER_SCRIPT = f"""
import keras_tuner as kt, keras_corel as kc
from tests.helpers import make_blobs
hypermodel = kc.CorelHyperModel(6, 3, {SMALL_SEARCH_SPACE})
tuner = kt.RandomSearch(hypermodel, "val_accuracy", 4, directory="search")
tuner.search(*make_blobs(), validation_data=make_blobs(seed=1), epochs=1, verbose=0)
"""


@pytest.mark.one_backend
def test_distributed_search_completes_with_chief_and_two_workers(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    env = {**os.environ, "PYTHONPATH": str(ROOT), "KERASTUNER_ORACLE_IP": "127.0.0.1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER_SCRIPT],
            cwd=tmp_path,
            env={**env, "KERASTUNER_ORACLE_PORT": port, "KERASTUNER_TUNER_ID": name},
        )
        for name in ("chief", "tuner0", "tuner1")
    ]
    try:
        assert [worker.wait(180) for worker in processes[1:]] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    tuner = make_tuner(kt.RandomSearch, tmp_path / "search", max_trials=4)
    assert get_trial_statuses(tuner) == ["COMPLETED"] * 4
    assert tuner.get_best_models()[0].predict(VALIDATION[0], verbose=0).shape == (120, 3)
