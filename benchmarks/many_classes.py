"""Training with very many classes: against all of them, or against a sample of rivals."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_corel as kc
from benchmarks.timing import XLA_CHOICES, Figures, afresh, peak_gib, seconds

EXACT, SAMPLED = ["Keras softmax", "Centroids"], ["Sampled softmax", "Sampled rivals"]


class SampledSoftmax(keras.Model):
    """Each step compares a row with its own class, and with `rivals` that stand for the rest."""

    def __init__(self, encoder: keras.Layer, width: int, classes: int, rivals: int) -> None:
        super().__init__()
        self.encoder, self.classes, self.rivals = encoder, classes, rivals
        self.table, self.seeds = self.add_weight((classes, width)), keras.random.SeedGenerator()

    def call(self, x: Any, training: bool = False) -> Any:
        return self.encoder(x) if training else self.encoder(x) @ ops.transpose(self.table)

    def compute_loss(self, x: Any, y: Any, y_pred: Any, *args: Any, **kwargs: Any) -> Any:
        y = ops.cast(y, "int32")
        drawn = keras.random.randint((self.rivals,), 0, self.classes, seed=self.seeds)
        weights = ops.take(self.table, ops.concatenate([drawn, y]), axis=0)
        own = ops.sum(y_pred * weights[self.rivals :], axis=1, keepdims=True)
        others = y_pred @ ops.transpose(weights[: self.rivals])
        others += ops.where(y[:, None] == drawn, -1e9, math.log(self.classes / self.rivals))
        return ops.mean(ops.logsumexp(ops.concatenate([own, others], 1), axis=1) - own[:, 0])


def trained(
    method: str, rows: Any, rivals: int, epochs: int = 1, rate: float = 1e-3, **options: Any
) -> keras.Model:
    """One dense layer as wide as the rows, in batches of 256. `options` go to `compile`."""
    width, classes = rows[0].shape[1], int(rows[1].max()) + 1
    encoder = keras.Sequential([keras.Input((width,)), keras.layers.Dense(width)])
    loss, callbacks = None, []
    if method == "Sampled softmax":
        model = SampledSoftmax(encoder, width, classes, rivals)
    elif method == "Keras softmax":
        model = keras.Sequential([encoder, keras.layers.Dense(classes)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    else:
        model = keras.Sequential([encoder, kc.CentroidLayer(classes)])
        model = kc.CorelModel(model, "stored", rivals) if method in SAMPLED else model
        loss, callbacks = kc.CorelLoss(), [kc.CentroidUpdate()]
    model.compile(keras.optimizers.Adam(rate), loss, **options)
    model.fit(*rows, 256, epochs, 0, callbacks)
    return model


def _measure(method: str, classes: int, xla: bool) -> dict[str, float]:
    rng = np.random.default_rng(0)
    rows = rng.random((classes, 128), "float32"), rng.permutation(classes)
    peak_gib()
    before = peak_gib()
    taken = seconds(lambda: trained(method, rows, 4096, jit_compile=xla))
    return {"seconds": taken, "gib": peak_gib() - before}


def epoch(classes: int, methods: list[str], args: Any) -> Figures:
    """A whole fit of one epoch, with a row for each class."""
    return {
        method + ", XLA" * xla: afresh(args.seed, _measure, method, classes, xla)
        for xla in XLA_CHOICES
        for method in methods
    }
