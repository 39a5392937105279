import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import sparse

import keras_corel as kc
from tests.helpers import (
    compute_class_means,
    encode_samples,
    get_centroids,
    make_blobs,
    make_model,
    to_numpy,
)

X, Y = make_blobs()


class CyclicDataset(keras.utils.PyDataset):
    def __init__(self, batch_count=4):
        super().__init__()
        self.batch_count = batch_count

    @property
    def num_batches(self):
        return self.batch_count

    def __getitem__(self, index):
        return X[index % 4 * 30 :][:30], Y[index % 4 * 30 :][:30]


def make_dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(50)


INPUT_FACTORIES = {
    "lists": lambda: {"x": X.tolist(), "y": Y.tolist()},
    "list of samples": lambda: {"x": list(X), "y": list(Y)},
    "list of inputs": lambda: {"x": [X], "y": [Y]},
    "float64": lambda: {"x": X.astype("float64"), "y": Y.astype("float64")[:, None]},
    "one-hot": lambda: {"x": X, "y": np.eye(3)[Y], "batch_size": 7},
    "pandas": lambda: {
        "x": pd.DataFrame(X, dtype="Float64"),
        "y": pd.Series(Y, index=-np.arange(120)),
    },
    "sparse": lambda: {"x": sparse.coo_matrix(X), "y": Y.astype("uint8")},
    "sorted": lambda: {"x": X[np.argsort(Y)], "y": np.sort(Y), "batch_size": 16},
    "tensors": lambda: {"x": keras.ops.convert_to_tensor(X), "y": keras.ops.convert_to_tensor(Y)},
    "tf.data": lambda: {"x": make_dataset()},
    "infinite tf.data": lambda: {"x": make_dataset().repeat(), "steps": 3},
    "PyDataset": lambda: {"x": CyclicDataset()},
    "infinite PyDataset": lambda: {"x": CyclicDataset(None), "steps": 4},
}


@pytest.mark.parametrize("input_format", INPUT_FACTORIES)
def test_every_input_format_gives_the_class_means(input_format):
    model = make_model()
    kc.update_centroids(model, **INPUT_FACTORIES[input_format]())
    np.testing.assert_allclose(
        get_centroids(model), compute_class_means(encode_samples(model, X), Y), atol=1e-5
    )


def test_weighted_means_are_computed_in_inference_mode():
    layers = [keras.layers.Dropout(0.5), keras.layers.Dense(4)]
    model = keras.Sequential(
        [keras.Input((6,)), *layers, kc.CentroidLayer(3), kc.NearestCentroid()]
    )
    weights = np.arange(120.0)
    expected = compute_class_means(encode_samples(model, X), Y, weights)
    for arguments in (
        (X, Y, weights),
        (tf.data.Dataset.from_tensor_slices((X, Y, weights)).batch(9),),
    ):
        kc.update_centroids(model, *arguments)
        np.testing.assert_allclose(get_centroids(model), expected, atol=1e-5)


def test_absent_class_keeps_its_centroid():
    model = make_model(hidden=())
    kc.update_centroids(model, X, Y)
    y = np.array([0] * 31 + [1])
    kc.update_centroids(model, X[:32], y)
    expected = np.r_[compute_class_means(X[:32], y), compute_class_means(X, Y)[2:]]
    np.testing.assert_allclose(get_centroids(model), expected, atol=1e-5)


def replace_last(values, value):
    values = values.astype("float64")
    values[-1] = value
    return values


INVALID_INPUTS = [
    (lambda: (X, replace_last(Y, 3)), "from 0 to 2. Received 3"),
    (lambda: (X, replace_last(Y, -1)), "Received -1"),
    (lambda: (X, replace_last(Y, 0.5)), "Received 0.5"),
    (lambda: (X, replace_last(Y, np.nan)), "Received nan"),
    (lambda: (X, pd.Series(Y.astype(str))), "text"),
    (lambda: (X, np.eye(4)[Y]), "3 columns"),
    (lambda: (X, np.ones((120, 3))), "sum to 1"),
    (lambda: (X, Y[1:]), "120 samples. Received 119"),
    (lambda: (X,), "Expected labels"),
    (lambda: (X, Y, -np.ones(120)), "at least 0"),
    (lambda: (X, Y, np.zeros(120)), "Every sample weight"),
    (lambda: (replace_last(X, np.nan), Y), "Sample 119.*contains nan"),
    (lambda: (replace_last(X, np.inf), Y), "Sample 119.*contains inf"),
    (lambda: (X[:0], Y[:0]), "empty"),
    (lambda: (make_dataset().take(0),), "empty"),
    (lambda: (make_dataset().repeat(),), "infinite"),
    (lambda: (CyclicDataset(None),), "infinite"),
    (lambda: (make_dataset().unbatch(),), "batch it first"),
    (lambda: (make_dataset(), Y), "its own labels"),
    (lambda: (iter([(X, Y)]),), "only once"),
]


@pytest.mark.parametrize(("make_arguments", "message"), INVALID_INPUTS)
def test_invalid_data_raises_and_leaves_centroids_unchanged(make_arguments, message):
    model = make_model(hidden=())
    kc.update_centroids(model, X + 1, Y)
    initial_centroids = get_centroids(model)
    with pytest.raises((ValueError, TypeError), match=message):
        kc.update_centroids(model, *make_arguments())
    np.testing.assert_array_equal(get_centroids(model), initial_centroids)


def test_single_class_raises():
    with pytest.raises(ValueError, match="at least two classes"):
        kc.update_centroids(make_model(), X, Y * 0)


def test_layer_lookup_requires_one_centroid_layer_or_a_name():
    inputs = keras.Input((6,))
    with pytest.raises(ValueError, match="no CentroidLayer"):
        kc.update_centroids(keras.Model(inputs, keras.layers.Dense(3)(inputs)), X, Y)
    layer_a, layer_b = kc.CentroidLayer(2, name="a"), kc.CentroidLayer(3, name="b")
    model = keras.Model(inputs, [layer_a(inputs), layer_b(inputs)])
    with pytest.raises(ValueError, match=r"\['a', 'b'\]"):
        kc.update_centroids(model, X, Y)
    kc.update_centroids(model, X, [Y % 2, Y], layer="b")
    np.testing.assert_allclose(to_numpy(layer_b.centroids), compute_class_means(X, Y), atol=1e-5)
    assert not to_numpy(layer_a.counts).any()


@pytest.mark.one_backend
@pytest.mark.parametrize("centroids_per_class", [1, 2])
def test_peak_memory_is_independent_of_sample_count(centroids_per_class):
    model = make_model(hidden=(256,), centroids_per_class=centroids_per_class)
    peak_bytes = []
    for steps in (40, 40, 400):
        tracemalloc.start()
        kc.update_centroids(
            model, tf.data.Dataset.from_tensors(make_blobs(512)).repeat(), steps=steps
        )
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] < 1.5 * peak_bytes[1]
