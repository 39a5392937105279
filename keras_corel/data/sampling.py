"""Subsampling of data that is too large to read repeatedly or to keep in memory."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from keras import tree

from keras_corel.data.batches import (
    Batch,
    concatenate_batches,
    count_values_per_sample,
    densify_batch,
    hash_samples,
    slice_batch,
)
from keras_corel.ops.grouping import rank_within_class

MAX_SAMPLE_VALUES = 2**26  # 256 MiB of float32.
_MAX_SUBSETS_PER_PASS = 8  # A dataset may change during training.
_MIN_SAMPLES_PER_CLASS = 100  # The standard error of their mean is 0.1 standard deviations.
_MAX_HASH_COUNT = 2**20


class ReservoirSampler:
    """Uniform reservoir sampling from a stream of batches.

    Keeps `size` samples in total or, if the number of `classes` is set, `size` samples per class.
    """

    def __init__(self, size: int, classes: int | None = None) -> None:
        self.size = size
        self.by_class = classes is not None
        self._rng = np.random.default_rng(0)
        # The lowest random keys are kept, so a sample above the cutoff is never copied.
        self._cutoffs = np.ones(classes or 1)
        self._batches: list[Batch] = []
        self._keys: list[np.ndarray] = []
        self._pending_count = 0

    def add(self, batch: Batch) -> Batch:
        if not self.by_class:
            max_size = max(MAX_SAMPLE_VALUES // count_values_per_sample(batch.x), 2)
            self.size = min(self.size, max_size)
        keys = self._rng.random(len(batch.labels))
        groups = batch.labels * self.by_class
        indices = np.flatnonzero((keys < self._cutoffs[groups]) & (batch.weights > 0))
        indices = indices[self._select_lowest_keys(groups[indices], keys[indices])]
        if len(indices) or not self._batches:
            self._batches.append(densify_batch(slice_batch(batch, indices)))
            self._keys.append(keys[indices])
            self._pending_count += len(indices)
        if self._pending_count > self.size * len(self._cutoffs):
            self.get_samples()
        return batch

    def get_samples(self) -> Batch:
        """Returns the reservoir in random order, grouped by class if `by_class`."""
        if len(self._batches) == 1 and not self._pending_count:
            return self._batches[0]
        samples = concatenate_batches(self._batches)
        keys = np.concatenate(self._keys)
        indices = self._select_lowest_keys(samples.labels * self.by_class, keys)
        self._batches = [slice_batch(samples, indices)]
        self._keys = [keys[indices]]
        self._pending_count = 0
        return self._batches[0]

    def _select_lowest_keys(self, groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
        order, ranks = rank_within_class(groups, keys)
        last = order[ranks == self.size - 1]
        self._cutoffs[groups[last]] = np.minimum(self._cutoffs[groups[last]], keys[last])
        return order[ranks < self.size]


class ClassCounter:
    """Per class: the count of positive weights, their sum and their sum of squares."""

    def __init__(self, class_count: int) -> None:
        self.counts, self.weights, self.squares = np.zeros((3, class_count))

    def add(self, labels: np.ndarray, weights: np.ndarray) -> None:
        np.add.at(self.counts, labels, (weights > 0).astype("float64"))
        np.add.at(self.weights, labels, weights)
        np.add.at(self.squares, labels, np.square(weights))


def take_representative_prefix(
    batches: Iterable[Batch], steps_per_epoch: int, class_count: int
) -> Iterator[Batch]:
    """Reads an infinite dataset until its samples repeat or the prefix is representative.

    An epoch may cover a fraction of the samples or all of them, so repeats are detected by value.
    In the yielded batches, `x` holds one hash per sample.
    """
    seen: set[int] = set()
    half_epoch_counts = np.zeros((0, class_count))
    hashed = (batch._replace(x=hash_samples(batch.x)) for batch in batches)
    for epoch in itertools.batched(hashed, steps_per_epoch, strict=False):
        net_new_counts = [0]  # Cumulative new samples minus repeats, after each batch.
        for batch in epoch:
            new_hashes = set(batch.x.tolist()) - seen
            net_new_counts.append(net_new_counts[-1] + 2 * len(new_hashes) - len(batch.x))
            if len(seen) < _MAX_HASH_COUNT:
                seen |= new_hashes
        if half_epoch_counts.sum(axis=0).all() and (end := np.argmax(net_new_counts)) < len(epoch):
            yield from epoch[:end]
            return
        yield from epoch
        labels = np.concatenate([batch.labels[batch.weights > 0] for batch in epoch])
        counts = [np.bincount(half, minlength=class_count) for half in np.array_split(labels, 2)]
        half_epoch_counts = np.r_[half_epoch_counts, counts]
        if _is_representative(*(half.sum(axis=0) for half in np.split(half_epoch_counts, 2))):
            return


def _is_representative(first_counts: np.ndarray, second_counts: np.ndarray) -> bool:
    """Whether every class has enough samples and both halves have the same class distribution."""
    totals = first_counts + second_counts
    chi_squared = np.sum(np.square(first_counts - second_counts) / np.maximum(totals, 1))
    is_stationary = chi_squared < len(totals) + 4 * np.sqrt(2 * len(totals))
    return bool(is_stationary and totals.min() >= _MIN_SAMPLES_PER_CLASS)


class RotatingSampler:
    """A sequence of different subsets, each with up to `max_per_class` samples per class.

    With one fixed subset for a whole fit, the encoder would overfit to its sampling error.
    """

    def __init__(self, samples: Batch, max_per_class: int) -> None:
        self._samples = samples
        self._max_per_class = max_per_class
        indices = np.flatnonzero(samples.weights)
        labels = samples.labels[indices]
        order, ranks = rank_within_class(labels, np.random.default_rng(0).random(len(indices)))
        self._order = indices[order]
        # A cyclic window over each class's shuffled samples, which advances with each subset.
        self._window = np.flatnonzero(ranks < max_per_class)
        self._ranks = ranks[self._window]
        self._class_sizes = np.bincount(labels)[samples.labels[self._order[self._window]]]

    def get_subset(self, subset_index: int) -> Batch:
        """Deterministic in `subset_index`, so that a resumed fit matches an uninterrupted one."""
        ranks = (self._ranks + subset_index * self._max_per_class) % self._class_sizes
        indices = self._order[self._window - self._ranks + ranks]
        return reweight_to_class_sizes(
            slice_batch(self._samples, np.sort(indices)),
            np.bincount(self._samples.labels, self._samples.weights),
        )


class DatasetRotatingSampler:
    """`Rotation` for a dataset, with about `max_per_class` samples per class.

    Samples are drawn from the whole dataset, because a contiguous range may be biased. One pass
    caches several subsets if they fit in memory.
    """

    def __init__(
        self,
        batches: Iterable[Batch],
        counter: ClassCounter,
        max_per_class: int,
        first_batch: Batch,
    ) -> None:
        self._batches = batches
        self._batch_size = len(first_batch.labels)
        self._sampling_rates = max_per_class / np.maximum(counter.counts, max_per_class)
        value_count = (self._sampling_rates @ counter.counts) * count_values_per_sample(
            first_batch.x
        )
        self._subsets_per_pass = int(
            np.clip(MAX_SAMPLE_VALUES // value_count, 1, _MAX_SUBSETS_PER_PASS)
        )
        self._cached_pass_index = -1
        self._cache: Iterable[tuple[Batch, np.ndarray]] = []

    def get_subset(self, subset_index: int) -> Iterator[Batch]:
        pass_index, offset = divmod(subset_index, self._subsets_per_pass)
        if self._subsets_per_pass == 1:  # Stream, because the subset may not fit in memory.
            self._cache = self._read_pass(pass_index)
        elif pass_index != self._cached_pass_index:
            self._cache = []  # Free the previous pass before reading the next.
            self._cache = list(self._read_pass(pass_index))
            self._cached_pass_index = pass_index
        batches = (self._select_subset(batch, keys, offset) for batch, keys in self._cache)
        return _merge_batches((batch for batch in batches if len(batch.labels)), self._batch_size)

    def _read_pass(self, pass_index: int) -> Iterator[tuple[Batch, np.ndarray]]:
        """Yields the samples of all subsets in this pass, with their random keys."""
        rng = np.random.default_rng(pass_index)
        for batch in self._batches:
            keys = rng.random(len(batch.labels))
            cutoffs = self._subsets_per_pass * self._sampling_rates[batch.labels]
            mask = (keys < cutoffs) & (batch.weights > 0)
            yield slice_batch(batch, mask), keys[mask]

    def _select_subset(self, batch: Batch, keys: np.ndarray, offset: int) -> Batch:
        rates = self._sampling_rates[batch.labels]
        mask = (keys - offset * rates) % 1 < rates
        return slice_batch(batch._replace(weights=batch.weights / rates), mask)


def _merge_batches(batches: Iterable[Batch], max_size: int) -> Iterator[Batch]:
    """Merges consecutive batches of equal sample shape. Padding could change representations."""

    def get_sample_shapes(batch: Batch) -> list[tuple[int, ...]]:
        return [array.shape[1:] for array in tree.flatten(batch.x)]

    for _, group in itertools.groupby(batches, get_sample_shapes):
        pending: list[Batch] = []
        for batch in group:
            if pending and sum(len(item.labels) for item in [*pending, batch]) > max_size:
                yield concatenate_batches(pending)
                pending = []
            pending.append(batch)
        yield concatenate_batches(pending)


def reweight_to_class_sizes(batch: Batch, class_sizes: np.ndarray) -> Batch:
    """Scales `batch.weights` so that each class's weights sum to its entry in `class_sizes`."""
    totals = np.bincount(batch.labels, batch.weights)
    return batch._replace(weights=batch.weights * class_sizes[batch.labels] / totals[batch.labels])
