"""Excludes validation samples from the centroids, to prevent label leakage."""

import collections
from collections.abc import Iterable

import numpy as np

from keras_corel.data.batches import Batch, hash_samples, slice_batch
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.training_data import TrainingData


def exclude_validation_samples(data: DataAdapter, training: TrainingData) -> DataAdapter:
    """Removes `fit`'s validation samples from the callback's `data`, comparing by value.

    A sample that is in both splits is kept as many times as it occurs in the training split.
    """
    validation = training.get_validation_data()
    if validation is None or (data.dataset is not None and data.dataset is training.x):
        return data
    has_split = bool(training.arguments["validation_split"]) and training.is_reiterable
    is_aligned = has_split and _apply_validation_split(data, training.make_adapter(), validation)
    if data.arrays is not None and training.shares_memory(data.arrays.x):  # The common case.
        return data
    hashes = _hash_batches(data)
    validation_hashes = _hash_batches(validation)
    is_leaked = np.isin(hashes, validation_hashes)
    if not is_leaked.any() and (is_aligned or not has_split):
        return data
    training_hashes = (
        _hash_batches(training.make_adapter()) if training.is_reiterable else np.empty(0, "int64")
    )
    if not is_leaked.any() and not np.isin(hashes, training_hashes).any():
        raise ValueError(
            "`fit` has `validation_split`, and CentroidUpdate received different samples in a "
            "different order, so it cannot tell which are held out. Use `CentroidUpdate()` without "
            "data, or pass it the same arrays as `fit`."
        )
    validation_only = np.setdiff1d(validation_hashes, training_hashes)
    # Real datasets contain some duplicates, so a small overlap is removed without an error.
    overlap_count = np.isin(validation_only, hashes).sum()
    if not has_split and 2 * overlap_count > len(np.unique(validation_hashes)):
        raise ValueError(
            "CentroidUpdate received the samples of `validation_data`, whose labels would leak "
            "into the centroids. Use `CentroidUpdate()` without data, or pass it only the "
            "training samples."
        )
    if data.arrays is None:
        data.sample_filter = lambda batch: ~np.isin(_hash_batches([batch]), validation_only)
        return data
    shared_hashes = training_hashes[np.isin(training_hashes, validation_hashes)]
    remaining_counts = collections.Counter(shared_hashes.tolist())
    mask = ~is_leaked
    for index in np.flatnonzero(is_leaked):
        remaining_counts[hashes[index]] -= 1
        mask[index] = remaining_counts[hashes[index]] >= 0
    if not mask.any():
        raise ValueError(
            "Every sample passed to CentroidUpdate is a validation sample of `fit`. Use "
            "`CentroidUpdate()` without data."
        )
    return data.with_batch(slice_batch(data.arrays, mask))


def _apply_validation_split(
    data: DataAdapter, training: DataAdapter, validation: DataAdapter
) -> bool:
    """Truncates `data` in place as Keras did, and returns whether it aligns with `training`.

    Only labels are compared, because `fit` may have received transformed inputs.
    """
    if data.arrays is None or training.arrays is None or validation.arrays is None:
        return False
    labels = training.arrays.labels
    if np.array_equal(data.arrays.labels, np.concatenate([labels, validation.arrays.labels])):
        data.arrays = slice_batch(data.arrays, slice(len(labels)))
    return np.array_equal(data.arrays.labels, labels)


def _hash_batches(batches: Iterable[Batch]) -> np.ndarray:
    return np.concatenate([hash_samples(batch.x) for batch in batches])
