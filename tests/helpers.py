"""Small data, small models and plain NumPy references."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer

from keras_corel import CentroidLayer, CentroidUpdate, CorelLoss, NearestCentroid

ROOT = Path(__file__).parent.parent
to_numpy = keras.ops.convert_to_numpy


def make_blobs(n=120, classes=3, width=6, seed=0, spread=0.5):
    """Separated classes. Their centers depend on neither `seed` nor the number of classes."""
    centers = np.random.default_rng(1).normal(size=(200, width)) * 2
    y = np.arange(n) % classes
    x = centers[y] + np.random.default_rng(seed).normal(size=(n, width)) * spread
    return x.astype("float32"), y


def make_model(classes=3, width=6, hidden=(16, 8), loss=None, optimizer=None, jit="auto", **layer):
    dense = [keras.layers.Dense(size, activation="leaky_relu") for size in hidden]
    model = keras.Sequential(
        [keras.Input((width,)), *dense, CentroidLayer(classes, **layer), NearestCentroid()]
    )
    optimizer = optimizer or keras.optimizers.Adam(0.01)
    model.compile(optimizer, loss or CorelLoss(), metrics=["accuracy"], jit_compile=jit)
    return model


def fit_model(model, x, y, epochs=2, callbacks=(), **kwargs):
    callbacks = [*callbacks, CentroidUpdate()]
    return model.fit(x, y, epochs=epochs, callbacks=callbacks, verbose=0, **kwargs).history


def compute_outputs(model, x):
    return to_numpy(model(x))


def get_centroids(model):
    return np.array(to_numpy(model.layers[-2].centroids))


def encode_samples(model, x):
    for layer in model.layers[:-2]:
        x = layer(x)
    return to_numpy(x)


def compute_class_means(samples, y, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    return np.stack([np.average(samples[y == k], 0, weights[y == k]) for k in np.unique(y)])


def fit_reference_whitening(x, y):
    """The default similarity's map to unit vectors, for up to 32 columns."""
    variances, axes = np.linalg.eigh(np.cov((x - compute_class_means(x, y)[y]).T, bias=True))
    matrix = axes / np.sqrt(variances + variances.mean())
    spread = np.sqrt(((x - x.mean(0)) @ matrix).var(0).sum())

    def project(samples):
        samples = np.c_[(samples - x.mean(0)) @ matrix, np.full(len(samples), 0.85 * spread)]
        return samples / np.linalg.norm(samples, axis=1, keepdims=True)

    return project


def assert_centroids_equal_class_means(model, x, y):
    np.testing.assert_allclose(
        get_centroids(model), compute_class_means(encode_samples(model, x), y), atol=1e-5
    )


def run_python(*args, cwd=None, **env):
    """Run a new interpreter that can import the checkout, and return what it printed."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), **env}
    result = subprocess.run(
        [sys.executable, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def count_words(texts):
    """A stub for a pretrained text encoder."""
    return HashingVectorizer(n_features=256).transform(texts)


def make_messages(count, topics=("card", "parcel", "bill"), seed=0):
    """Each holds its topic, a word that goes with that, and some common words."""
    rng, y = np.random.default_rng(seed), np.array(topics)[np.arange(count) % len(topics)]
    common = ([f"w{word}" for word in rng.integers(0, 30, rng.integers(1, 4))] for _ in y)
    return [" ".join([t, f"{t}{rng.integers(3)}", *c]) for t, c in zip(y, common, strict=True)], y
