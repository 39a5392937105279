"""Trains one model on several machines with JAX. Each process holds its own samples.

Start it once per process, and again the same way to resume after a failure:

    KERAS_BACKEND=jax python -m examples.multi_host HOST:PORT PROCESSES INDEX

HOST:PORT is where process 0 listens. The channel has no authentication: use a private network.
`--out` must be a directory that all the machines share.
"""

import argparse
import shutil
from pathlib import Path

import jax
import keras
import numpy as np
from sklearn.datasets import load_digits

import keras_corel as kc

PER_PROCESS_BATCH_SIZE = 64


def own_rows(index: int, processes: int) -> tuple[np.ndarray, np.ndarray]:
    """Simulates this machine's shard of the data. Each process gets different classes."""
    images, labels = load_digits(return_X_y=True)
    # Every process must take the same number of steps.
    count = np.bincount(labels % processes).min() // PER_PROCESS_BATCH_SIZE * PER_PROCESS_BATCH_SIZE
    indices = np.flatnonzero(labels % processes == index)[:count]
    return (images[indices] / 16).astype("float32"), labels[indices]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("processes", type=int)
    parser.add_argument("index", type=int)
    parser.add_argument("--out", type=Path, default=Path("output"))
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    keras.distribution.initialize(args.address, args.processes, args.index)
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    keras.utils.set_random_seed(0)  # The same initial weights everywhere.

    x, y = own_rows(args.index, args.processes)
    model = keras.Sequential([kc.build_encoder(64), kc.CentroidLayer(10), kc.NearestCentroid()])
    model.compile("adam", kc.CorelLoss(), metrics=["accuracy"])
    first, own = (args.out / f"backup_{index}" for index in (0, args.index))
    if (
        args.index
    ):  # A failure can leave backups from different epochs. All resume from process 0's.
        shutil.rmtree(own, ignore_errors=True)
        if first.exists():
            shutil.copytree(first, own)
    backup = keras.callbacks.BackupAndRestore(own, double_checkpoint=True)
    callbacks = [kc.CentroidUpdate(), backup]
    model.fit(x, y, PER_PROCESS_BATCH_SIZE, args.epochs, callbacks=callbacks, verbose=2)
    model.save(args.out / f"model_{args.index}.keras")  # Saving needs every process to take part.


if __name__ == "__main__":
    main()
