"""`CentroidUpdate` and the public functions accept every dataset type that `fit` accepts."""

import collections
import multiprocessing
import threading
import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import keras_corel as kc
from tests.helpers import (
    assert_centroids_equal_class_means,
    compute_class_means,
    encode_samples,
    fit_model,
    get_centroids,
    make_blobs,
    make_model,
)

X, Y = make_blobs(128)
NamedBatch = collections.namedtuple("NamedBatch", ["samples", "labels"])


class ListBatchDataset(keras.utils.PyDataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return [X[index * 16 : index * 16 + 16], Y[index * 16 : index * 16 + 16]]


def make_tf_dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(16)


def make_grain_dataset():
    return pytest.importorskip("grain").MapDataset.source(list(zip(X, Y, strict=True))).batch(16)


def make_grain_loader():
    grain = pytest.importorskip("grain")
    sampler = grain.samplers.IndexSampler(len(X), grain.sharding.NoSharding(), num_epochs=1)
    source, operations = list(zip(X, Y, strict=True)), [grain.transforms.Batch(16)]
    return grain.DataLoader(data_source=source, sampler=sampler, operations=operations)


def make_distributed_dataset():
    if keras.backend.backend() != "tensorflow":
        pytest.skip("Requires the TensorFlow backend.")
    return tf.distribute.OneDeviceStrategy("CPU:0").experimental_distribute_dataset(
        make_tf_dataset()
    )


DATASET_FACTORIES = {
    "lists": ListBatchDataset,
    "namedtuples": lambda: make_tf_dataset().map(NamedBatch),
    "grain": make_grain_dataset,
    "grain iterator": lambda: make_grain_dataset().to_iter_dataset(),
    "grain loader": make_grain_loader,
    "distributed": make_distributed_dataset,
}


@pytest.mark.parametrize("dataset_type", DATASET_FACTORIES)
def test_every_dataset_type_gives_exact_centroids(dataset_type):
    model, dataset = make_model(), DATASET_FACTORIES[dataset_type]()
    fit_model(model, dataset, None, 1, validation_data=dataset, shuffle=False)
    assert_centroids_equal_class_means(model, X, Y)
    np.testing.assert_array_equal(kc.answer(model, dataset).label, kc.answer(model, X).label)


@pytest.mark.one_backend
def test_infinite_grain_dataset_works_only_with_steps():
    model = make_model()
    fit_model(model, make_grain_dataset().repeat(), None, 1, steps_per_epoch=8, shuffle=False)
    assert_centroids_equal_class_means(model, X, Y)
    with pytest.raises(ValueError, match="infinite"):
        kc.update_centroids(model, make_grain_dataset().repeat())


@pytest.mark.one_backend
def test_grain_class_names_propagate_through_transformations():
    dataset = make_grain_dataset()
    dataset.class_names = ["b", "c", "a"]
    model = make_model(class_names=["a", "b", "c"])
    kc.update_centroids(model, dataset.shuffle(0).to_iter_dataset())
    assert_centroids_equal_class_means(model, X, (Y + 1) % 3)


@pytest.mark.one_backend
def test_pandas_categoricals_are_accepted_as_labels():
    class_names = ["b", "c", "a"]
    model = make_model(class_names=class_names)
    labels = pd.Series(pd.Categorical.from_codes(Y, class_names))
    for label_input in (labels, labels.array, labels.to_frame(), pd.Series(Y, dtype="category")):
        kc.update_centroids(model, X, label_input)
        assert_centroids_equal_class_means(model, X, Y)
        np.testing.assert_array_equal(kc.class_numbers(model, label_input), Y)
    fit_model(model, X, kc.class_numbers(model, labels), 1)
    assert_centroids_equal_class_means(model, X, Y)


class BarrierDataset(ListBatchDataset):
    def __getitem__(self, index):
        if index in (1, 2):
            self.barrier.wait()  # Times out unless two workers run concurrently.
        return super().__getitem__(index)


@pytest.mark.one_backend
@pytest.mark.parametrize("use_multiprocessing", [False, True])
def test_py_dataset_workers_run_concurrently(use_multiprocessing):
    model = make_model()
    dataset = BarrierDataset(workers=2, use_multiprocessing=use_multiprocessing)
    dataset.barrier = (multiprocessing if use_multiprocessing else threading).Barrier(2, timeout=60)
    kc.update_centroids(model, dataset)
    assert_centroids_equal_class_means(model, X, Y)


@pytest.mark.one_backend
def test_peak_memory_is_bounded_when_adding_many_samples():
    model, (x, y) = make_model(hidden=(1024,)), make_blobs(60_000, 4)
    kc.update_centroids(model, X, Y)
    existing_class_mask, new_class_x, peak_bytes = y < 3, x[y == 3], []
    for call in (
        lambda: kc.update_centroids(make_model(4, hidden=(1024,)), x, y),
        lambda: kc.add_examples(model, x[existing_class_mask], y[existing_class_mask]),
        lambda: kc.add_classes(model, np.tile(new_class_x, (4, 1))),
    ):
        tracemalloc.start()
        extended_model = call()
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert max(peak_bytes) < 100 * 2**20  # All the representations would take 234 MiB.
    expected = compute_class_means(encode_samples(model, np.r_[X, x]), np.r_[Y, y].clip(0, 3))
    np.testing.assert_allclose(get_centroids(extended_model), expected, atol=1e-3)
