"""Each test runs in subprocesses, because a backend fixes its devices at initialization."""

import os
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest

from tests.helpers import ROOT, assert_centroids_equal_class_means, run_python

BACKEND = keras.backend.backend()

TWO_DEVICE_SCRIPT = """
import contextlib, keras, numpy as np, pytest
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope
else:
    assert len(keras.distribution.list_devices()) == 2
    scope = keras.distribution.DataParallel().scope
import keras_corel as kc
from tests.helpers import *
x, y = make_blobs(128, 4)
order = np.argsort(np.arange(128) // 32 * 4 + y)  # Each device gets two distinct classes.
x, y = x[order], y[order]
centroids = []
for context in (contextlib.nullcontext, scope):
    with context():
        keras.utils.set_random_seed(0)
        model = make_model(4, optimizer=keras.optimizers.SGD(0.5), similarity="cosine")
        fit_model(model, x, y, 3, shuffle=False, validation_data=(x, y))
        centroids.append(get_centroids(model))
np.testing.assert_allclose(*centroids, atol=1e-5)
with scope():
    model = make_model(4)  # The default similarity samples a dropout mask per device.
    assert fit_model(model, x, y, 3, validation_data=(x, y))["val_accuracy"][-1] > 0.95
    assert_centroids_equal_class_means(model, x, y)
    if keras.backend.backend() == "tensorflow":
        with pytest.raises(ValueError, match="needs the whole batch"):
            kc.CorelModel(model)
if keras.backend.backend() == "tensorflow":
    import keras_tuner
    strategy = model.distribute_strategy
    dataset = strategy.experimental_distribute_dataset(
        tf.data.Dataset.from_tensor_slices((x, y)).batch(32)
    )
    fit_model(model, dataset, None, 1, shuffle=False)
    assert_centroids_equal_class_means(model, x, y)
    space = {"encoder": "linear", "similarity": "cosine", "centroids_per_class": 1}
    hypermodel = kc.CorelHyperModel(6, 4, space | {"centroids": ["batch", "stored"]})
    objective = keras_tuner.Objective("val_auc", "max")
    tuner = keras_tuner.RandomSearch(hypermodel, objective, 2, distribution_strategy=strategy)
    tuner.search(x, y, validation_data=(x, y), epochs=1, verbose=0)
    for trial in tuner.oracle.trials.values():
        assert trial.status == "COMPLETED", trial.message
        assert trial.hyperparameters.values.get("centroids", "stored") == "stored"
    assert_centroids_equal_class_means(tuner.get_best_models()[0], x, y)
"""


@pytest.mark.skipif(BACKEND == "torch", reason="Keras has no multi-device strategy on torch.")
def test_two_device_centroids_match_single_device_centroids(tmp_path):
    run_python(
        "-c", TWO_DEVICE_SCRIPT, cwd=tmp_path, XLA_FLAGS="--xla_force_host_platform_device_count=2"
    )


def start_worker_processes(output_directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    command = [sys.executable, "-u", "-m", "examples.multi_host", address, "2"]
    env = {**os.environ, "JAX_COORDINATOR_BIND_ADDRESS": address}
    return [
        subprocess.Popen(
            [*command, str(rank), "--out", output_directory, "--epochs", "40"],
            cwd=ROOT,
            env=env,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]


@pytest.mark.skipif(BACKEND != "jax", reason="The multi-host example requires JAX.")
def test_two_jax_processes_with_disjoint_classes_resume_after_termination(tmp_path):
    from examples.multi_host import own_rows

    for run_to_completion in (False, True):
        processes = start_worker_processes(tmp_path)
        try:
            if run_to_completion:
                stdout = processes[0].communicate(timeout=90)[0]
                assert [process.wait(60) for process in processes] == [0, 0]
            else:
                for process in processes:
                    assert any(line.startswith("Epoch 3/") for line in process.stdout)
        finally:
            for process in processes:
                process.kill()
    assert "Epoch 1/" not in stdout and "Epoch 40/" in stdout
    x, y = (np.concatenate(shards) for shards in zip(own_rows(0, 2), own_rows(1, 2), strict=True))
    model = keras.saving.load_model(tmp_path / "model_0.keras")
    assert_centroids_equal_class_means(model, x, y)
    assert model.evaluate(x, y, verbose=0)[1] > 0.95


TORCH_WORKER_SCRIPT = """
import sys, keras, pytest, torch.distributed as dist, keras_corel as kc
from tests.helpers import *
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}/init", rank=rank, world_size=2)
x, y = make_blobs(256, 4)
x, y = x[(y > 0) | (np.arange(256) < 64)], y[(y > 0) | (np.arange(256) < 64)]
is_local = y // 2 == rank
keras.utils.set_random_seed(rank)
model = make_model(4)
batch_sizes = {"batch_size": int(is_local.sum()) // 4, "validation_batch_size": 64}
fit_model(model, x[is_local], y[is_local], 3, validation_data=(x, y), **batch_sizes)
assert_centroids_equal_class_means(model, x, y)
assert model.layers[-1].offsets.any()
np.save(f"{sys.argv[2]}/{rank}.npy", compute_outputs(model, x))
with pytest.raises(ValueError, match="whole batch"):
    running_model = kc.CorelModel(model, "running")
    running_model.compile("adam", kc.CorelLoss())
    running_model.fit(x, y)
if rank == 0:  # Post-training operations need no collective communication.
    kc.calibrate(model, x, y)
    extended = kc.add_classes(model, -x[y == 0])
    assert (kc.answer(extended, x).label == y).mean() > 0.95
    assert (compute_outputs(kc.serving_model(model), x) == y).mean() > 0.95
dist.destroy_process_group()
"""


@pytest.mark.skipif(BACKEND != "torch", reason="`torch.distributed` requires the torch backend.")
def test_two_torch_processes_with_disjoint_classes_synchronize_centroids(tmp_path):
    command = [sys.executable, "-c", TORCH_WORKER_SCRIPT]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen([*command, str(rank), tmp_path], cwd=ROOT, env=env) for rank in range(2)
    ]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    np.testing.assert_allclose(np.load(tmp_path / "0.npy"), np.load(tmp_path / "1.npy"), atol=1e-6)
