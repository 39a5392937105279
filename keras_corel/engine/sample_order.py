"""Iteration for functions that return sample indices, which need a deterministic order."""

from collections.abc import Iterator
from hashlib import blake2b

from keras_corel.data.batches import Batch, hash_samples
from keras_corel.engine.data_adapter import DataAdapter


def iterate_in_fixed_order(data: DataAdapter) -> Iterator[Batch]:
    """Yields the batches. A dataset is then read again, to verify that it is deterministic."""
    if data.dataset is None:
        yield from data
        return
    first_hash = blake2b()
    for batch in data:
        first_hash.update(hash_samples(batch.x).tobytes())
        yield batch
    second_hash = blake2b()
    for batch in data:
        second_hash.update(hash_samples(batch.x).tobytes())
    if first_hash.digest() != second_hash.digest():
        raise ValueError(
            "The dataset yields different samples, or a different order, on each pass, so an index "
            "would not identify a sample. Create it with `shuffle=False` and no random "
            "augmentation, or pass arrays."
        )
