"""Reads a `PyDataset` with its configured `workers`, for which Keras has no public API."""

import collections
import itertools
import multiprocessing
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool

import keras

from keras_corel.type_aliases import ArrayTree

_worker_dataset: list[keras.utils.PyDataset] = []  # A worker process's copy of the dataset.


def read_batches(dataset: keras.utils.PyDataset) -> Iterator[ArrayTree]:
    """Yields the batches in order, with bounded prefetching."""
    batch_count = dataset.num_batches
    indices = iter(itertools.count() if batch_count is None else range(batch_count))
    # Callers often need only the first batch, so read it before starting a pool.
    yield from map(dataset.__getitem__, itertools.islice(indices, 1))
    if dataset.workers <= 1:
        yield from map(dataset.__getitem__, indices)
        return
    if dataset.use_multiprocessing:
        pool = multiprocessing.Pool(dataset.workers, _initialize_worker, (dataset,))
        read_batch = _read_worker_batch
    else:
        pool = ThreadPool(dataset.workers)
        read_batch = dataset.__getitem__
    with pool:
        tasks = (pool.apply_async(read_batch, (index,)) for index in indices)
        prefetch_count = max(dataset.max_queue_size, dataset.workers)
        pending = collections.deque(itertools.islice(tasks, prefetch_count))
        while pending:
            pending.extend(itertools.islice(tasks, 1))
            yield pending.popleft().get()


def _initialize_worker(dataset: keras.utils.PyDataset) -> None:
    _worker_dataset[:] = [dataset]


def _read_worker_batch(index: int) -> ArrayTree:
    return _worker_dataset[0][index]
