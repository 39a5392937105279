"""The speed benchmark's epochs: beside softmax, from each kind of data, and while being watched."""

import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
from PIL import Image

import keras_corel as kc
from benchmarks.common import data_for
from benchmarks.defaults import JOBS, cnn
from benchmarks.timing import Figures, afresh, seconds

_PICTURES, _EPOCHS, _BATCH = 24_000, 4, 64


def _compiled(encoder: keras.Model, centroids: bool) -> keras.Model:
    head, loss = [keras.layers.Dense(10)], keras.losses.SparseCategoricalCrossentropy(True)
    if centroids:
        head, loss = [kc.CentroidLayer(10), kc.NearestCentroid()], kc.CorelLoss()
    model = keras.Sequential([encoder, *head])
    model.compile("adam", loss, metrics=["accuracy"])
    return model


def _batches(source: str, rows: Any) -> Any:
    import tensorflow as tf

    if source == "tf.data":
        return tf.data.Dataset.from_tensor_slices(rows).shuffle(4096).batch(_BATCH).prefetch(2)
    options = {"color_mode": "grayscale", "image_size": (28, 28), "verbose": False}
    files = keras.utils.image_dataset_from_directory(rows, batch_size=_BATCH, **options)
    return files.map(lambda x, y: (x / 255, y))


def _cnn_fit(source: str, centroids: bool, rows: Any, test: Any) -> dict[str, float]:
    model, marks = _compiled(cnn(JOBS["fashion"].filters), centroids), []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: marks.append(time.perf_counter())
    )
    data = _batches(source, rows)
    callbacks = [clock, kc.CentroidUpdate()] if centroids else [clock]
    whole = seconds(lambda: model.fit(data, epochs=_EPOCHS, verbose=0, callbacks=callbacks))
    accuracy = model.evaluate(*test, batch_size=512, verbose=0)[1]
    return {"seconds": np.median(np.diff(marks)), "fit_seconds": whole, "accuracy": accuracy}


def cnn_epoch(source: str, args: Any) -> Figures:
    """A usual epoch with its refresh, and the whole of a short fit."""
    data = data_for("fashion", args)
    rows, test = (
        (x[:_PICTURES].reshape(-1, 28, 28, 1), y[:_PICTURES]) for x, y in (data.train, data.test)
    )
    with tempfile.TemporaryDirectory() as folder:
        if source == "folder":
            for number, (picture, label) in enumerate(zip(*rows, strict=True)):
                Path(folder, str(label)).mkdir(exist_ok=True)
                pixels = (255 * picture[..., 0]).round().astype("uint8")
                Image.fromarray(pixels).save(Path(folder, str(label), f"{number}.png"))
            rows = folder
        return {
            method: afresh(args.seed, _cnn_fit, source, method == "Centroids", rows, test)
            for method in ("Keras softmax", "Centroids")
        }


def _watched_fit(data: Any) -> Figures:
    spent = []
    with tempfile.TemporaryDirectory() as folder:
        watch = kc.CorelTensorBoard(folder)
        for hook in ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end"):

            def timed(*args: Any, call: Any = getattr(watch, hook), **kwargs: Any) -> None:  # noqa: B008
                spent.append(seconds(lambda: call(*args, **kwargs)))

            setattr(watch, hook, timed)
        model = _compiled(kc.build_encoder(data.width, keep_input=0), True)
        options = {"callbacks": [kc.CentroidUpdate(), watch], "validation_data": data.val}
        whole = seconds(lambda: model.fit(*data.train, 128, 15, 0, **options))
    return {"The fit": {"seconds": whole - sum(spent)}, "CorelTensorBoard": {"seconds": sum(spent)}}


def monitoring(args: Any) -> Figures:
    """Fifteen Fashion-MNIST epochs, and the part of them spent inside `CorelTensorBoard`."""
    return afresh(args.seed, _watched_fit, data_for("fashion", args))
