"""Incrementally adds samples to a centroid layer's state or removes them, in constant memory."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from keras_corel.class_statistics import ClassStatistics, compute_effective_counts
from keras_corel.data.batches import Batch, slice_batch
from keras_corel.data.sampling import ReservoirSampler
from keras_corel.engine.refresh import accumulate_statistics, estimate_state
from keras_corel.engine.routing import find_nearest_centroids, has_multiple_centroids
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.similarities.base import State

_MAX_FEW_SHOT_SAMPLES = 256  # Per new class. With more, the mean's sampling noise is negligible.
_MAX_ITERATIONS = 24
_MAX_CHANGED_FRACTION = 0.2  # Changing a larger fraction of the samples invalidates the quantiles.
_MIN_COUNT = 0.5  # A lower count is empty, allowing for rounding and fractional weights.


class _Delta:
    """Sums of samples, grouped by the nearest centroid within their class."""

    def __init__(self, layer: CentroidLayer, classes: np.ndarray) -> None:
        self.layer = layer
        self.columns = np.flatnonzero(np.isin(layer.decision_rule.merges.targets, classes))
        self.statistics = ClassStatistics(
            len(self.columns) * layer.centroids_per_class, layer.width
        )

    def add(self, state: State, batch: Batch) -> None:
        columns, modes = find_nearest_centroids(self.layer, state, batch)
        indices = np.searchsorted(self.columns, columns) * self.layer.centroids_per_class + modes
        self.statistics.add(batch.x, indices, batch.weights)

    def compute_scaled_totals(self) -> tuple[np.ndarray, np.ndarray]:
        """Sums and counts by column and mode, scaled to effective sample counts like the state."""
        statistics = self.statistics
        shape = (len(self.columns), self.layer.centroids_per_class)
        counts = statistics.counts.reshape(shape)
        squares = statistics.squared_weights.reshape(shape)
        totals = counts.sum(axis=1)
        effective_counts = compute_effective_counts(totals, squares.sum(axis=1))
        scale = effective_counts / np.where(totals > 0, totals, 1)
        sums = statistics.sums.reshape(*shape, self.layer.width)
        return sums * scale[:, None, None], counts * scale[:, None]

    def apply(self, state: State, sign: int) -> State:
        sums, counts = (sign * part for part in self.compute_scaled_totals())
        before = state | {name: state[name].copy() for name in ("centroids", "counts")}
        _update_means(state["centroids"], state["counts"], self.columns, sums.sum(1), counts.sum(1))
        moved = (state["counts"] != before["counts"]) & (state["counts"] > 0)
        self.layer.similarity_function.adjust_moved_classes(state, before, np.flatnonzero(moved))
        if "modes" in state:
            _update_means(state["modes"], state["mode_counts"], self.columns, sums, counts)
        return state


def add_samples(layer: CentroidLayer, encoded: Iterable[Batch], classes: np.ndarray) -> None:
    """Initialize empty classes from their samples, and update the others incrementally.

    Only `classes` are processed. They must be sorted and include every label in `encoded`.
    """
    state = layer.get_state()
    was_empty = ~layer.has_centroid_mask & ~layer.decision_rule.merges.is_merged
    new_classes = classes[was_empty[classes]]
    added = _Delta(layer, classes[layer.has_centroid_mask[classes]])
    sampler = ReservoirSampler(_MAX_FEW_SHOT_SAMPLES, len(new_classes))

    def iterate_new_class_batches() -> Iterator[Batch]:
        for batch in encoded:
            added.add(state, slice_batch(batch, (batch.weights > 0) & ~was_empty[batch.labels]))
            new_samples = slice_batch(batch, (batch.weights > 0) & was_empty[batch.labels])
            yield sampler.add(
                new_samples._replace(labels=np.searchsorted(new_classes, new_samples.labels))
            )

    statistics, groups = accumulate_statistics(
        layer, iterate_new_class_batches(), max(len(new_classes), 1)
    )
    if statistics.counts.any():
        class_state = {
            name: state[name][new_classes]
            for name, part in layer.variable_specs.items()
            if part.per_class
        }
        new_state = estimate_state(layer, state | class_state, statistics, groups)
        sample = sampler.get_samples()
        layer.similarity_function.rescale_new_classes(new_state, state, *sample[:2])
        for name in class_state:
            state[name][new_classes] = new_state[name]
        threshold = layer.decision_rule.calibration.threshold
        layer.similarity_function.fit_added_offsets(
            state, sample._replace(labels=new_classes[sample.labels]), threshold
        )
    commit_state(layer, added.apply(state, 1))
    layer.decision_rule.mark_added(np.flatnonzero(was_empty & (state["counts"] > 0)))


def commit_state(layer: CentroidLayer, state: State) -> None:
    previous_counts = layer.read_variable("counts")
    layer.set_state(state)
    invalidate_after_edit(layer, previous_counts)


def invalidate_after_edit(layer: CentroidLayer, previous_counts: np.ndarray) -> None:
    """Invalidate the quantiles if a class was emptied or the counts changed substantially."""
    counts = layer.read_variable("counts")
    was_present = layer.decision_rule.merges.sum_members(previous_counts) > 0
    is_large = (
        np.abs(counts - previous_counts).sum() > _MAX_CHANGED_FRACTION * previous_counts.sum()
    )
    if is_large or (was_present & ~layer.has_centroid_mask).any():
        layer.decision_rule.invalidate_quantiles()


def check_remaining_classes(layer: CentroidLayer, is_remaining: np.ndarray, action: str) -> None:
    if np.count_nonzero(layer.decision_rule.merges.sum_members(is_remaining)) < 2:
        raise ValueError(f"{action} would leave fewer than the two classes needed.")


def subtract_samples(
    layer: CentroidLayer,
    encoded: Callable[[], Iterable[Batch]],
    classes: np.ndarray,
    decode_labels: Callable[[np.ndarray], np.ndarray],
) -> State:
    """Return the state without the samples of `encoded()`. `decode_labels` is for error messages.

    Each sample was added to the centroid that was nearest at the time. If a class has several, the
    samples are subtracted and reassigned to the resulting centroids until the assignment converges.
    """

    def assign_samples(reference_state: State) -> _Delta:
        delta = _Delta(layer, classes)
        for batch in encoded():
            delta.add(reference_state, slice_batch(batch, batch.weights > 0))
        return delta

    estimate = layer.get_state()
    centroids_name = layer.scored_variable_names[0]
    for iteration in range(_MAX_ITERATIONS):
        removed = assign_samples(estimate)
        _check_samples_were_added(layer, removed, decode_labels)
        state = removed.apply(layer.get_state(), -1)
        if not has_multiple_centroids(layer) or np.array_equal(
            assign_samples(state).statistics.sums, removed.statistics.sums
        ):
            break
        # Damp the update: subtracting from the wrong centroid overshoots and would oscillate.
        estimate[centroids_name] += (state[centroids_name] - estimate[centroids_name]) / (
            1 + iteration / 4
        )
    layer.reset_columns(state, removed.columns[state["counts"][removed.columns] == 0])
    return state


def _check_samples_were_added(
    layer: CentroidLayer, removed: _Delta, decode_labels: Callable[[np.ndarray], np.ndarray]
) -> None:
    """Check that the samples were added, which a mean reveals only if none would remain."""
    targets, indices = np.unique(
        layer.decision_rule.merges.targets[removed.columns], return_inverse=True
    )
    means, counts = (layer.state[x].numpy()[removed.columns] for x in ("centroids", "counts"))
    sums, removed_counts = (part.sum(axis=1) for part in removed.compute_scaled_totals())
    stored = np.bincount(indices, counts)
    requested = np.bincount(indices, removed_counts)
    for index in np.flatnonzero((requested > 0) & (stored - requested < _MIN_COUNT)):
        stored_sum = counts[indices == index] @ means[indices == index]
        residual = np.linalg.norm(stored_sum - sums[indices == index].sum(axis=0))
        if requested[index] - stored[index] > _MIN_COUNT or residual > 1e-2 * np.linalg.norm(
            stored_sum
        ):
            label = decode_labels(targets[[index]]).tolist()[0]
            raise ValueError(
                f"Class {label!r} is the mean of {stored[index]:.0f} "
                f"samples, and these {requested[index]:.0f} are not among them. Pass samples "
                "that were added, with their original labels. To empty a class, use `remove_class`."
            )


def _update_means(
    means: np.ndarray,
    counts: np.ndarray,
    columns: np.ndarray,
    sums: np.ndarray,
    count_deltas: np.ndarray,
) -> None:
    """Update `means[columns]` in place by `sums` and `count_deltas`, which may be negative."""
    totals = counts[columns] + count_deltas
    is_nonempty = (count_deltas >= 0) | (totals >= _MIN_COUNT)
    steps = (sums - count_deltas[..., None] * means[columns]) / np.maximum(totals, 1e-30)[..., None]
    means[columns] = np.where(is_nonempty[..., None], means[columns] + steps, 0)
    counts[columns] = totals * is_nonempty
