"""Estimates a centroid layer's state from labelled samples."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from keras_corel.backend import execution
from keras_corel.class_statistics import ClassStatistics
from keras_corel.data.batches import Batch, slice_batch
from keras_corel.data.sampling import MAX_SAMPLE_VALUES, ReservoirSampler, reweight_to_class_sizes
from keras_corel.engine.network import Network
from keras_corel.engine.routing import relabel_merged_classes
from keras_corel.engine.solver import SolvedStatistics, normalize_features
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.ops.grouping import group_indices, select_per_class
from keras_corel.ops.likelihood import concatenate_scores
from keras_corel.similarities import covariance_estimation
from keras_corel.similarities.base import State

Groups = dict[int, tuple[np.ndarray, np.ndarray]]
LazySample = Callable[[], Batch]  # Draws a subsample on demand.

_MAX_MODE_SAMPLES = 1024  # Per class, for modes and density weights.
# The prior fit has two parameters, so few samples and their nearest classes suffice.
_MAX_PRIOR_SAMPLES = 1024
_MAX_PRIOR_CLASSES = 32
_PRIOR_FOLDS = 10
_MAX_WHITENING_SAMPLES = 2048


class ClassTotals(NamedTuple):
    """Per-class totals that the caller knows and that the given samples may not reflect."""

    sizes: np.ndarray | None = None  # Total training weight.
    counts: np.ndarray | None = None  # Sample count of the full dataset.
    required: np.ndarray | None = None  # Whether the class must have samples.


def set_centroids(
    network: Network, encoded: Iterable[Batch], totals: ClassTotals | None = None
) -> LazySample | None:
    """Set the state and the priors from representations. Invalid input changes nothing.

    Returns a lazy subsample for `fit_sub_centroids`, if the similarity needs one.
    """
    layer = network.layer
    totals = totals or ClassTotals()
    decision_rule = layer.decision_rule
    reservoir = _Reservoir(layer)
    encoded = relabel_merged_classes(layer, encoded)
    if layer.similarity_function.is_solved:
        _solve_discriminant(network, encoded, totals)
        return None
    sizes = None if decision_rule.merges else totals.sizes
    if (
        layer.similarity_function.has_whitening
        or sizes is None
        or decision_rule.has_priors_for(sizes)
    ):
        encoded = map(reservoir.add, encoded)
    if _needs_sample(layer) and execution.get_process_count() > 1:
        raise ValueError(
            "`centroids_per_class` > 1 and `weighting='density'` need all samples of a class in "
            f"one process. Received {execution.get_process_count()} processes. Use one, or the "
            "defaults."
        )
    statistics, groups = accumulate_statistics(layer, encoded, layer.num_classes)
    statistics.all_reduce(execution.sum_over_processes)
    _check_weights(statistics)
    seen = statistics.counts > 0
    _check_classes(network, decision_rule.merges.sum_members(seen) > 0, totals.required)
    state = layer.get_state()
    if decision_rule.merges:
        totals = _distribute_merged_totals(layer, state, totals, statistics.counts)
    sizes = statistics.counts if totals.sizes is None else totals.sizes
    present = state["counts"] > 0
    # Samples from a subset of the classes cannot determine relative class sizes.
    has_all_classes = not (present & (sizes == 0)).any()
    added_columns = np.flatnonzero(seen & ~present)
    estimate_state(
        layer, state, statistics, groups, reservoir if has_all_classes else None, totals.counts
    )
    layer.similarity_function.clear_sub_centroids(state, np.flatnonzero(seen))
    del statistics  # The largest allocation when there are many classes.
    with network.warn_if_invalidated():
        layer.set_state(state)
        if not has_all_classes:
            decision_rule.mark_added(added_columns)
            decision_rule.invalidate()
        elif not decision_rule.has_priors_for(sizes):
            decision_rule.set_sizes(sizes)
        else:
            max_samples = int(
                np.clip(MAX_SAMPLE_VALUES // layer.num_classes // 4, 64, _MAX_PRIOR_SAMPLES)
            )
            scored = network.score_samples(
                [reservoir.draw_subsample(max_samples, sizes)],
                _MAX_PRIOR_CLASSES,
                True,
                with_in_distribution=False,
            )
            decision_rule.set_sizes(sizes, scored if len(scored.target_scores) else None)
            decision_rule.mark_added(np.flatnonzero(seen & (sizes == 0)))
    sample_count = layer.similarity_function.get_samples_per_class(layer.width) * layer.num_classes
    if has_all_classes and sample_count:
        return functools.partial(reservoir.draw_subsample, sample_count, state["counts"])
    return None


def _solve_discriminant(network: Network, encoded: Iterable[Batch], totals: ClassTotals) -> None:
    """`set_centroids` for `similarity="discriminant"`: one pass and one solve."""
    layer = network.layer
    assert layer.regularization is not None
    rule = layer.decision_rule
    sampler = ReservoirSampler(_MAX_PRIOR_SAMPLES)
    sample_count = 0

    def iterate_features() -> Iterator[Batch]:
        nonlocal sample_count
        for batch in map(normalize_features, encoded):
            sample_count += len(batch.labels)
            yield sampler.add(batch)

    statistics, _ = accumulate_statistics(layer, iterate_features(), layer.num_classes)
    statistics.all_reduce(execution.sum_over_processes)
    _check_weights(statistics)
    seen = rule.merges.sum_members(statistics.counts) > 0
    _check_classes(network, seen, totals.required)
    if (layer.has_centroid_mask & ~seen).any():
        missing = network.classes.decode_labels(np.flatnonzero(layer.has_centroid_mask & ~seen))
        raise ValueError(
            "With similarity='discriminant', all classes share one second moment, so the data must "
            f"have samples of each. Received none of {missing[:5].tolist()}. Include them, call "
            "`remove_class` first, or use `add_examples`."
        )
    # Only the ratios of the weights matter, so `regularization` is relative to their mean.
    total_count = execution.sum_over_processes(np.array([sample_count], "float64"))[0]
    weight_scale = total_count / statistics.counts.sum()
    statistics.rescale_weights(weight_scale)
    solved = SolvedStatistics(statistics, layer.regularization)
    sizes = statistics.counts if totals.sizes is None or rule.merges else totals.sizes
    scored = None
    if rule.has_priors_for(sizes):
        x, labels, weights = map(execution.concatenate_over_processes, sampler.get_samples())
        scored = concatenate_scores(
            solved.get_solver().score_samples(
                x[fold], labels[fold], weight_scale * weights[fold], exclude=True
            )
            for fold in np.array_split(np.arange(len(labels)), min(len(labels), _PRIOR_FOLDS))
        )
    with network.warn_if_invalidated():
        solved.write_to(layer)
        rule.set_sizes(sizes, scored if scored and len(scored.labels) else None)
        rule.mark_added(np.flatnonzero(~seen & ~rule.merges.is_merged))


def _check_weights(statistics: ClassStatistics) -> None:
    if not statistics.counts.any():
        raise ValueError("Every sample weight is zero. Expected at least one above zero.")


def fit_sub_centroids(layer: CentroidLayer, sample: LazySample | None) -> None:
    """Fit the state for in-distribution scores. Most updates skip it: training does not use it."""
    if sample is not None:
        state = layer.get_state()
        layer.similarity_function.fit_sub_centroids(state, sample())
        layer.set_state(state)


def _distribute_merged_totals(
    layer: CentroidLayer, state: State, totals: ClassTotals, observed_counts: np.ndarray
) -> ClassTotals:
    """Distribute `totals` over merged members, and reset members that received no samples."""
    merges = layer.decision_rule.merges
    has_samples = merges.sum_members(observed_counts)[merges.targets] > 0
    layer.reset_columns(state, np.flatnonzero(has_samples & (observed_counts == 0)))
    proportions = np.where(has_samples, observed_counts, state["counts"])
    return ClassTotals(
        *(x if x is None else merges.distribute_totals(x, proportions) for x in totals[:2])
    )


def accumulate_statistics(
    layer: CentroidLayer, batches: Iterable[Batch], num_classes: int
) -> tuple[ClassStatistics, Groups]:
    """Statistics of the representations and, if the layer needs it, a subsample per class."""
    needs_sample = _needs_sample(layer)
    statistics = sampler = None
    for encoded in batches:
        if statistics is None:  # The layer may be unbuilt until the first batch is encoded.
            statistics = ClassStatistics(
                num_classes, layer.width, layer.similarity_function.scatter
            )
            capacity = min(MAX_SAMPLE_VALUES // (num_classes * layer.width), _MAX_MODE_SAMPLES)
            sampler = ReservoirSampler(max(capacity, 16 * layer.centroids_per_class), num_classes)
        statistics.add(*encoded)
        if needs_sample and sampler is not None:
            sampler.add(encoded)
    assert statistics is not None and sampler is not None  # `DataAdapter` rejects empty data.
    return statistics, dict(_group_by_class(sampler.get_samples())) if needs_sample else {}


def estimate_state(
    layer: CentroidLayer,
    state: State,
    statistics: ClassStatistics,
    groups: Groups,
    reservoir: _Reservoir | None = None,
    counts: np.ndarray | None = None,
) -> State:
    """Write classes that have samples into `state`, and the shared state if given `reservoir`."""
    seen = np.flatnonzero(statistics.counts)
    similarity = layer.similarity_function
    state["counts"][seen] = (statistics.effective_counts if counts is None else counts)[seen]
    if layer.weighting == "density":
        statistics = ClassStatistics(len(statistics.counts), layer.width, statistics.scatter)
        for label, (points, weights) in groups.items():
            density = covariance_estimation.compute_density_weights(
                similarity.project(points), layer.centroids_per_class
            )
            groups[label] = points, weights * density
            statistics.add(points, np.full(len(points), label), weights * density)
    statistics.compute_class_means(out=state["centroids"])
    if reservoir is not None:
        state |= similarity.estimate_shared(statistics)
        if similarity.has_whitening:
            similarity.estimate_whitening(
                state, reservoir.draw_subsample(_MAX_WHITENING_SAMPLES, state["counts"])
            )
    similarity.estimate_classes(state, statistics, seen)
    if layer.centroids_per_class > 1:
        for label, (points, weights) in groups.items():
            _set_modes(layer, state, label, points, weights)
    return state


def _needs_sample(layer: CentroidLayer) -> bool:
    return layer.centroids_per_class > 1 or layer.weighting == "density"


def _check_classes(network: Network, seen: np.ndarray, required: np.ndarray | None) -> None:
    if required is not None and (required & ~seen).any():
        missing = network.classes.decode_labels(np.flatnonzero(required & ~seen))
        raise ValueError(
            f"`fit` trains on the classes {missing[:5].tolist()}, but the data passed to "
            "CentroidUpdate has no samples of them, so they could never be predicted. Pass samples "
            "of every class, or use `CentroidUpdate()` without data."
        )
    if not network.layer.has_centroids and np.count_nonzero(seen) < 2:
        raise ValueError(
            f"Expected samples of at least two classes. Received only class {seen.argmax()}. If "
            "`steps` is set, increase it to cover the whole dataset."
        )


class _Reservoir:
    """One subsample shared by all estimates, stratified if classes are few to include rare ones."""

    def __init__(self, layer: CentroidLayer) -> None:
        self._layer = layer

    @functools.cached_property
    def _sampler(self) -> ReservoirSampler:
        layer = self._layer
        num_classes = layer.num_classes
        max_samples = (
            _MAX_WHITENING_SAMPLES
            if layer.similarity_function.has_whitening
            else _MAX_PRIOR_SAMPLES
        )
        samples_per_class = layer.similarity_function.get_samples_per_class(layer.width)
        if samples_per_class or num_classes <= max_samples // 4:
            return ReservoirSampler(max(max_samples // num_classes, samples_per_class), num_classes)
        return ReservoirSampler(max_samples)

    def add(self, batch: Batch) -> Batch:
        return self._sampler.add(batch)

    @functools.cached_property
    def _gathered(self) -> Batch:
        """The subsamples of all processes, so that each process computes the same state."""
        return Batch(*map(execution.concatenate_over_processes, self._sampler.get_samples()))

    def draw_subsample(self, max_samples: int, sizes: np.ndarray) -> Batch:
        """Draw up to about `max_samples` samples, weighted to represent classes of `sizes`."""
        labels = self._gathered.labels
        num_classes = self._layer.num_classes
        keys = np.random.default_rng(0).random(len(labels))
        if not self._sampler.by_class:
            return slice_batch(self._gathered, np.sort(np.argsort(keys)[:max_samples]))
        indices = select_per_class(labels, keys, max(max_samples // num_classes, 1))
        return reweight_to_class_sizes(slice_batch(self._gathered, indices), sizes)


def _group_by_class(sample: Batch) -> Iterator[tuple[int, tuple[np.ndarray, np.ndarray]]]:
    for label, indices in group_indices(sample.labels).items():
        yield label, (sample.x[indices], sample.weights[indices])


def _set_modes(
    layer: CentroidLayer, state: State, label: int, points: np.ndarray, weights: np.ndarray
) -> None:
    project = functools.partial(layer.project, state=state)
    centers = project(state["modes"][label][state["mode_counts"][label] > 0])
    modes = ClassStatistics(layer.centroids_per_class, layer.width)
    assignments = covariance_estimation.assign_modes(
        project(points), weights, layer.centroids_per_class, centers
    )
    modes.add(points, assignments, weights)
    state["modes"][label] = modes.compute_class_means()
    state["mode_counts"][label] = modes.counts / modes.counts.sum() * state["counts"][label]
