import keras
import numpy as np
import pytest

import keras_corel as kc
from keras_corel.data.batches import Batch, concatenate_batches, split_batch
from keras_corel.data.sampling import (
    ClassCounter,
    DatasetRotatingSampler,
    ReservoirSampler,
    RotatingSampler,
)
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.network import find_network

pytestmark = pytest.mark.one_backend


def test_rotating_sampler_covers_every_sample_and_preserves_class_weights():
    y = np.repeat([2, 0, 1], [400, 250, 7])
    weights = np.arange(657) % 5.0
    samples = Batch(np.arange(657.0)[:, None], y, weights)
    sampler, seen_indices = RotatingSampler(samples, 40), set()
    for subset_index in range(8):
        x, labels, subset_weights = sampler.get_subset(subset_index)
        indices = x[:, 0].astype(int)
        np.testing.assert_array_equal(labels, y[indices])
        np.testing.assert_allclose(np.bincount(labels, subset_weights), np.bincount(y, weights))
        assert len(set(indices)) == len(indices) == 40 + 40 + np.count_nonzero(weights[y == 1])
        seen_indices |= set(indices)
    assert seen_indices == set(np.flatnonzero(weights))
    np.testing.assert_array_equal(RotatingSampler(samples, 40).get_subset(7).x, x)


def test_reservoir_sampler_is_bounded_per_class_and_unbiased_on_sorted_input():
    sampler = ReservoirSampler(200, classes=2)
    for start in range(0, 20_000, 100):
        samples = np.arange(start, start + 100.0)[:, None]
        sampler.add(Batch(samples, np.full(100, int(start == 0)), np.ones(100)))
    x, labels, _ = sampler.get_samples()
    assert np.bincount(labels).tolist() == [200, 100]
    assert x[labels == 0].mean() == pytest.approx(10_000, abs=1200)


class SubclassedEncoder(keras.Model):
    def build(self, shape):
        self.dense = keras.layers.Dense(4)

    def call(self, x):
        return self.dense(x)

    def compute_output_shape(self, shape):
        return (None, 4)


@pytest.mark.parametrize(
    ("make_encoder_layers", "expected_batch_size"),
    [
        (lambda: [keras.layers.Dense(64)], 8192),
        (lambda: [keras.layers.Embedding(2, 1024), keras.layers.GlobalAveragePooling1D()], 32),
        (lambda: [SubclassedEncoder()], 512),
    ],
    ids=["dense", "sequences", "subclassed"],
)
def test_batch_size_decreases_with_the_activation_size(make_encoder_layers, expected_batch_size):
    model = keras.Sequential([keras.Input((128,)), *make_encoder_layers(), kc.CentroidLayer(2)])
    adapter = DataAdapter(find_network(model), np.zeros((9000, 128)), labelled=False)
    assert len(next(iter(adapter)).x) == expected_batch_size


@pytest.mark.parametrize("max_sample_values", [1, 10**6])
def test_dataset_sampler_is_uniform_and_preserves_class_weights(max_sample_values, monkeypatch):
    monkeypatch.setattr("keras_corel.data.sampling.MAX_SAMPLE_VALUES", max_sample_values)
    y = np.r_[np.arange(8000) % 2, [2] * 3]
    samples = Batch(np.arange(8003.0)[:, None], y, np.ones(8003))
    counter = ClassCounter(3)
    batch_reads = []
    counter.add(y, samples.weights)

    class CountingDataset:
        def __iter__(self):
            return (batch_reads.append(1) or batch for batch in split_batch(samples, 100))

    def make_sampler():
        return DatasetRotatingSampler(
            CountingDataset(), counter, 200, next(split_batch(samples, 100))
        )

    sampler, seen_indices = make_sampler(), set()
    for subset_index in range(4):
        batches = list(sampler.get_subset(subset_index))
        assert len(batches) <= 5 and max(len(batch.labels) for batch in batches) <= 100
        x, labels, weights = concatenate_batches(batches)
        np.testing.assert_array_equal(labels, y[x[:, 0].astype(int)])
        # Sampling is random, so these tolerances are four standard deviations.
        np.testing.assert_allclose(np.bincount(labels, weights), np.bincount(y), rtol=0.28)
        assert x[labels == 0].mean() == pytest.approx(4000, abs=650)
        assert x[labels == 2, 0].tolist() == [8000, 8001, 8002]
        seen_indices |= set(x[:, 0])
    assert len(seen_indices) > 1400
    assert len(batch_reads) == 81 * (4 if max_sample_values == 1 else 1)
    repeated_subset = make_sampler().get_subset(3)
    np.testing.assert_array_equal(concatenate_batches(list(repeated_subset)).x, x)


def test_dataset_sampler_does_not_pad_samples():
    batches = [Batch(np.ones((50, 1 + i // 2)), np.arange(50) % 2, np.ones(50)) for i in range(8)]
    counter = ClassCounter(2)
    counter.add(np.arange(400) % 2, np.ones(400))
    subset = list(DatasetRotatingSampler(batches, counter, 32, batches[0]).get_subset(0))
    assert [batch.x.shape[1] for batch in subset] == [1, 2, 3, 4]
    assert all(batch.x.all() for batch in subset)
