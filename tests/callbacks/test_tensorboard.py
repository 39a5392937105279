import contextlib
import json
import socket
import subprocess
import sys
import time
from urllib.parse import urlencode
from urllib.request import urlopen

import keras
import keras_tuner as kt
import numpy as np
import pytest
import sklearn
import tensorflow as tf
from sklearn.metrics import f1_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import keras_corel as kc
from tests.helpers import compute_outputs, fit_model, make_blobs, make_model
from tests.tuning.test_hypermodel import SMALL_SEARCH_SPACE

TRAIN, VALIDATION = make_blobs(spread=2), make_blobs(60, seed=1, spread=2)
CLASS_NAMES = ["tab\there", "line\nbreak", r"$\oops$ <b>é"]


def read_scalars(log_directory):
    events = EventAccumulator(str(log_directory)).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize("wrapped", [False, True])
def test_monitoring_does_not_change_weights(tmp_path, wrapped):
    weights = []
    for callbacks in ([], [kc.CorelTensorBoard(tmp_path, picture_freq=0 if wrapped else 2)]):
        keras.utils.set_random_seed(0)
        encoder = kc.build_encoder(6, [8, 8], dropout=0.3, batch_norm=True)
        model = keras.Sequential([encoder, kc.CentroidLayer(3), kc.NearestCentroid()])
        model = kc.CorelModel(model) if wrapped else model
        model.compile("adam", kc.CorelLoss())
        fit_model(model, *TRAIN, 3, callbacks, validation_data=VALIDATION)
        weights.append(model.get_weights())
    for expected, actual in zip(*weights, strict=True):
        np.testing.assert_array_equal(expected, actual)
    assert min(read_scalars(tmp_path / "train")["corel/gradient_norm"]) > 0


def test_monitoring_does_not_change_dataset_shuffle_order(tmp_path):
    weights = []
    for callbacks in ([], [kc.CorelTensorBoard(tmp_path, picture_freq=0)]):
        keras.utils.set_random_seed(0)
        dataset = tf.data.Dataset.from_tensor_slices(TRAIN).shuffle(120).batch(30)
        model = make_model()
        model.fit(
            dataset,
            epochs=2,
            shuffle=False,
            callbacks=[*callbacks, kc.CentroidUpdate(dataset)],
            verbose=0,
        )
        weights.append(model.get_weights())
    np.testing.assert_equal(*weights)
    assert len(read_scalars(tmp_path / "train")["corel/macro_f1"]) == 2


@pytest.mark.one_backend
def test_variable_length_sequence_batches_are_supported(tmp_path):
    dataset = (
        tf.data.Dataset.range(12)
        .map(lambda i: (tf.fill([i + 1], i % 2 + 1), i % 2))
        .padded_batch(3)
    )
    encoder_layers = [
        keras.layers.Embedding(3, 4, mask_zero=True),
        keras.layers.GlobalAveragePooling1D(),
    ]
    model = keras.Sequential(
        [keras.Input((None,), dtype="int32"), *encoder_layers, kc.CentroidLayer(2)]
    )
    model.compile("adam", kc.CorelLoss())
    callbacks = [kc.CentroidUpdate(dataset), kc.CorelTensorBoard(tmp_path, 0)]
    model.fit(dataset, shuffle=False, callbacks=callbacks, verbose=0)
    assert read_scalars(tmp_path / "train")["corel/own_distance"] == pytest.approx([0], abs=1e-5)


@pytest.mark.parametrize(
    "similarity", ["whitened", pytest.param("cosine", marks=pytest.mark.many_traces)]
)
def test_scalars_match_reference_values(tmp_path, similarity):
    model = make_model(optimizer=keras.optimizers.SGD(1.0), similarity=similarity)
    model.compile(model.optimizer, model.loss, metrics=[kc.OwnDistance(), kc.RivalDistance()])
    monitor, weight_history = kc.CorelTensorBoard(tmp_path, picture_freq=0), []
    recorder = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: weight_history.append(model.get_weights()[:4])
    )
    history = fit_model(
        model, *TRAIN, 2, [monitor, recorder], validation_data=VALIDATION, batch_size=120
    )
    train_scalars = read_scalars(tmp_path / "train")
    validation_scalars = read_scalars(tmp_path / "validation")
    for name in ("own_distance", "rival_distance"):
        assert validation_scalars[f"corel/{name}"] == pytest.approx(
            history[f"val_{name}"], abs=1e-5
        )
    assert train_scalars["corel/centroid_distance"] == pytest.approx(
        history["centroid_distance"], abs=1e-5
    )
    expected_f1 = f1_score(
        VALIDATION[1], compute_outputs(model, VALIDATION[0]).argmax(1), average="macro"
    )
    assert validation_scalars["corel/macro_f1"][-1] == pytest.approx(expected_f1)
    # With `learning_rate=1`, one full-batch SGD step equals the negative gradient.
    step_norm = np.sqrt(sum(np.square(a - b).sum() for a, b in zip(*weight_history, strict=True)))
    # The logged gradient norm excludes the dropout of the whitened similarity.
    assert train_scalars["corel/gradient_norm"][0] == pytest.approx(
        step_norm, rel=1e-3 if similarity == "cosine" else 0.5
    )
    previous, current = (
        centroids / np.linalg.norm(centroids, axis=1, keepdims=True)
        for centroids in monitor.centroid_history[1:]
    )
    assert train_scalars["corel/centroid_velocity"][1] == pytest.approx(
        np.linalg.norm(previous - current, axis=1).mean()
    )


@contextlib.contextmanager
def start_tensorboard(log_directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    options = ["--logdir", log_directory, "--host", "127.0.0.1", "--port", port]
    options += ["--load_fast", "false"]
    server = subprocess.Popen([sys.executable, "-m", "tensorboard.main", *options])

    def fetch_plugin_data(path, is_ready=bool, **query):
        for _ in range(240):
            with contextlib.suppress(OSError):
                body = urlopen(
                    f"http://127.0.0.1:{port}/data/plugin/{path}?{urlencode(query)}"
                ).read()
                if is_ready(body) and body not in (b"{}", b"[]"):
                    return body
            time.sleep(0.25)
        raise TimeoutError(path)

    try:
        yield fetch_plugin_data
    finally:
        server.kill()


@pytest.mark.one_backend
def test_tensorboard_server_reads_moved_log_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    callbacks = [kc.CorelTensorBoard("logs"), keras.callbacks.TensorBoard("logs")]
    history = fit_model(
        make_model(class_names=CLASS_NAMES), *TRAIN, 2, callbacks, validation_data=VALIDATION
    )
    tuner = kt.RandomSearch(kc.CorelHyperModel(6, 3, SMALL_SEARCH_SPACE), "val_accuracy", 2, seed=0)
    tuner.search(
        *TRAIN,
        validation_data=VALIDATION,
        epochs=1,
        callbacks=[kc.CorelTensorBoard("logs", 0)],
        verbose=0,
    )
    with start_tensorboard((tmp_path / "logs").rename(tmp_path / "moved")) as fetch_plugin_data:
        for tag in ("fit/accuracy", "epoch_accuracy"):
            points = json.loads(fetch_plugin_data("scalars/scalars", run="validation", tag=tag))
            assert [point[2] for point in points] == pytest.approx(history["val_accuracy"])
        images = json.loads(
            fetch_plugin_data(
                "images/tags", lambda body: b"validation" in body and b"paths" in body
            )
        )
        assert (len(images["train"]), len(images["validation"])) == (5, 2)
        projector_query = {"run": "validation", "name": "latent space (validation)"}
        assert len(fetch_plugin_data("projector/tensor", **projector_query)) == (3 + 60) * 8 * 4
        lines = fetch_plugin_data("projector/metadata", **projector_query).decode().splitlines()
        assert lines[1:4] == [
            rf"{text}" + "\tcentroid" for text in (r"tab\there", r"line\nbreak", CLASS_NAMES[2])
        ]
        assert len(lines) == 64
        request = {"experimentName": "", "allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9}
        response = fetch_plugin_data(
            "hparams/session_groups", lambda body: b"trial_1" in body, request=json.dumps(request)
        )
        groups = json.loads(response)["sessionGroups"]
        assert [group["name"] for group in groups] == ["trial_0", "trial_1"]
        assert all("hardness" in group["hparams"] and group["metricValues"] for group in groups)


@pytest.mark.many_traces
def test_logged_centroid_and_point_counts_are_bounded(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6000, 6)).astype("float32"), np.arange(6000) % 3000
    monitor = kc.CorelTensorBoard(tmp_path, sample_size=100)
    fit_model(make_model(3000), x, y, 1, [monitor], batch_size=1000)
    assert monitor.centroid_history[0].shape == (160, 8)
    assert len((tmp_path / "train" / "points.tsv").read_text().splitlines()) == 2100


@pytest.mark.one_backend
def test_remote_log_directory_works_with_pandas_transform_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with sklearn.config_context(transform_output="pandas"):
        fit_model(make_model(), *make_blobs(), 1, [kc.CorelTensorBoard("ram://logs")])
    file_names = tf.io.gfile.listdir("ram://logs/train")
    assert {"labels.tsv", "points.tsv", "projector_config.pbtxt"} < set(file_names)
    assert any("tfevents" in name for name in file_names)
    assert not list(tmp_path.iterdir())


@pytest.mark.many_traces
def test_executions_of_one_trial_share_hparams_group(tmp_path):
    hypermodel = kc.CorelHyperModel(6, 3, {"encoder": "linear"})
    options = {"executions_per_trial": 2, "directory": tmp_path / "search"}
    tuner = kt.RandomSearch(hypermodel, "val_accuracy", 1, **options)
    monitor = kc.CorelTensorBoard(tmp_path / "logs", 0)
    tuner.search(*make_blobs(), validation_split=0.2, epochs=1, callbacks=[monitor], verbose=0)
    group_names = []
    for run_directory in (tmp_path / "logs").iterdir():
        (content,) = (
            EventAccumulator(str(run_directory)).Reload().PluginTagToContent("hparams").values()
        )
        group_names.append(metadata.parse_session_start_info_plugin_data(content).group_name)
    assert group_names == ["trial_0", "trial_0"]
