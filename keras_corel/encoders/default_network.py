"""The network that an estimator builds if it must train one and was given no `encoder`."""

import math

import keras
import numpy as np
from sklearn.metrics import recall_score

from keras_corel.class_statistics import ClassStatistics
from keras_corel.data.batches import Batch, densify_batch, slice_batch
from keras_corel.encoders.dense import build_encoder
from keras_corel.layers.keep_input import KeepInput
from keras_corel.layers.table_columns import TableColumns
from keras_corel.ops.similarity import normalize_numpy
from keras_corel.preprocessing.scaling import PROBE_SIZE

_MAX_SUBSAMPLE_VALUES = 2**24
_FEW_SHOT_CLASS_SIZE = 30
_PENULTIMATE_LAYER_SHARE = 0.4


def build_table_network(columns: TableColumns, samples: Batch, is_wide: bool) -> keras.Model:
    """A network for the output of `columns`."""
    is_few_shot = len(samples.labels) < _FEW_SHOT_CLASS_SIZE * (samples.labels.max() + 1)
    x, labels, _ = _subsample(samples)
    scaled = columns.transform_numpy(x)
    if is_wide:
        network = _build_wide_network(scaled, labels)
    else:
        network = _build_deep_network(scaled, labels, is_few_shot)
    # In data such as word counts, a row of zeros has no content. In other tables it is ordinary.
    if np.mean(x != 0) < 0.1 and np.mean(x.any(axis=1)) > 0.99:
        return _mask_input(columns.transform_numpy(np.zeros_like(x[:1]))[0], network)
    return network


def build_embedding_network(samples: Batch) -> keras.Model:
    """A network for a pretrained encoder's vectors, in which a blank sample stays zero."""
    x, labels, _ = _subsample(samples)
    network = _build_wide_network(normalize_numpy(x), labels)
    inputs = keras.Input(x.shape[1:])
    network = keras.Model(inputs, network(keras.layers.UnitNormalization()(inputs)))
    return _mask_input(np.zeros(x.shape[1]), network)


def _subsample(samples: Batch) -> Batch:
    size = max(_MAX_SUBSAMPLE_VALUES // samples.x.shape[1], PROBE_SIZE)
    indices = np.random.default_rng(0).permutation(len(samples.labels))[:size]
    return densify_batch(slice_batch(samples, np.sort(indices)))


def _mask_input(masked_value: np.ndarray, network: keras.Model) -> keras.Model:
    """Maps the input `masked_value` to zeros, which are similar to no class."""
    inputs = keras.Input(masked_value.shape)
    differences = keras.ops.abs(keras.layers.Rescaling(1.0, (-masked_value).tolist())(inputs))
    differs = keras.ops.max(differences, axis=1, keepdims=True) > 1e-4
    return keras.Model(inputs, network(inputs) * keras.ops.cast(differs, "float32"))


def _choose_input_share(x: np.ndarray, labels: np.ndarray) -> float:
    """The `keep_input` share, which is higher the better the class means of `x` classify it."""
    statistics = ClassStatistics(labels.max() + 1, x.shape[1])
    statistics.add(x, labels, np.ones(len(labels)))
    indices = np.random.default_rng(0).permutation(len(x))[:PROBE_SIZE]
    predicted = (x[indices] @ normalize_numpy(statistics.compute_class_means()).T).argmax(axis=1)
    labels = labels[indices]
    recall = recall_score(labels, predicted, labels=np.unique(labels), average="macro")
    return float(np.clip(0.8 * recall**2, 0.1, 0.7))


def _build_wide_network(x: np.ndarray, labels: np.ndarray) -> keras.Model:
    share = _choose_input_share(x, labels)
    return build_encoder(x.shape[1], [1024], input_dropout=0.2, keep_input=share)


def _build_deep_network(x: np.ndarray, labels: np.ndarray, is_few_shot: bool) -> keras.Model:
    scale = math.sqrt(x.var(axis=0).mean())
    noise = min((0.25 if is_few_shot else 0.15) * scale, 0.9)
    widths = [256, 256] if is_few_shot else [256, 256, 256]
    stack = build_encoder(x.shape[1], widths, batch_norm=not is_few_shot, keep_input=0)
    # The penultimate layer retains what the last one discards, which rejection needs.
    hidden = [layer.output for layer in stack.layers if isinstance(layer, keras.layers.LeakyReLU)]
    stack = keras.Model(stack.input, KeepInput(_PENULTIMATE_LAYER_SHARE)([hidden[-1], hidden[-2]]))
    inputs = keras.Input(x.shape[1:])
    keep_input = KeepInput(_choose_input_share(x, labels), radius=scale * math.sqrt(x.shape[1]))
    return keras.Model(inputs, keep_input([stack(_add_noise(inputs, x, noise)), inputs]))


def _add_noise(inputs: keras.KerasTensor, x: np.ndarray, noise: float) -> keras.KerasTensor:
    """Adds less noise to a heavy-tailed column, where it would dominate the typical values."""
    low, high = np.quantile(x[:: len(x) // PROBE_SIZE + 1], [0.1, 0.9], axis=0)
    factors = np.clip((high - low) / (2 * x.std(axis=0) + 1e-12), 0.05, 1)
    noisy = keras.layers.GaussianNoise(noise)(
        keras.layers.Rescaling((1 / factors).tolist())(inputs)
    )
    return keras.layers.Rescaling(factors.tolist())(noisy)
