"""Reads the data for `retrain`, and derives its new classes and its class distribution."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from keras_corel.data import datasets
from keras_corel.data.batches import Batch, as_labels, count_values_per_sample
from keras_corel.data.classes import ClassIndex
from keras_corel.data.labels import UNKNOWN_CLASS_COUNT, is_text
from keras_corel.data.sampling import MAX_SAMPLE_VALUES, ReservoirSampler
from keras_corel.engine import value_checks
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.network import Network
from keras_corel.type_aliases import Dataset, InputData, Label

type ValidationData = Dataset | Sequence[InputData]

FEW_SHOT_SIZE = 30  # Training would overfit an added class with fewer samples.
_SLOPE_REGULARIZATION = 0.05  # Shrinks the slope to 1 if the log counts have little variance.


class ClassDistribution(NamedTuple):
    """Each array has one entry per class."""

    counts: np.ndarray  # The number of samples in the retraining data.
    max_counts: np.ndarray  # The maximum of `counts` and the layer's counts.
    weights: np.ndarray  # The total weight in training, which determines the prior.
    is_added: np.ndarray  # Whether the encoder has not been trained on the class.
    relative_counts: np.ndarray  # `counts` over their median for a few-shot class, otherwise 1.


def compute_class_distribution(
    network: Network, classes: ClassIndex, labels: np.ndarray
) -> ClassDistribution:
    """`labels` may be a subsample, so a class's weight grows only if its count exceeds the old."""
    layer = network.layer
    rule = layer.decision_rule
    sum_members = rule.merges.sum_members
    padding = (0, classes.count - network.classes.count)
    counts = np.bincount(labels, minlength=classes.count)
    old_counts = np.pad(sum_members(layer.state["counts"].numpy().astype("float64")), padding)
    max_counts = np.maximum(old_counts, counts)
    is_trained = np.pad(
        (sum_members(1 - rule.is_added.numpy()) > 0) & layer.has_centroid_mask, padding
    )
    log_weights = np.zeros(classes.count)
    if is_trained.any() and rule.priors != "uniform":
        old_weights = np.pad(sum_members(np.exp(rule.log_sizes.numpy().astype("float64"))), padding)
        log_weights = _extrapolate_log_weights(
            np.log(old_weights[is_trained]), np.log(old_counts[is_trained]), max_counts, is_trained
        )
    median_count = float(np.median(counts[is_trained])) if is_trained.any() else 0.0
    is_few_shot = ~is_trained & (counts > 0) & (counts < min(FEW_SHOT_SIZE, median_count / 2))
    return ClassDistribution(
        counts=counts,
        max_counts=max_counts,
        weights=np.exp(log_weights) * (counts > 0),
        is_added=~is_trained,
        relative_counts=np.where(is_few_shot, counts / max(median_count, 1), 1),
    )


def _extrapolate_log_weights(
    old_log_weights: np.ndarray,
    old_log_counts: np.ndarray,
    counts: np.ndarray,
    is_trained: np.ndarray,
) -> np.ndarray:
    """Regresses log weights on log counts. The slope is 1 unless the samples were weighted."""
    centered = old_log_counts - old_log_counts.mean()
    covariance = np.mean(centered * old_log_weights) + _SLOPE_REGULARIZATION
    slope = np.clip(covariance / (centered.var() + _SLOPE_REGULARIZATION), 0, 1)
    intercepts = old_log_weights - slope * old_log_counts
    log_weights = slope * np.log(counts.clip(1))
    log_weights[is_trained] += intercepts
    # A low count is no evidence that an added class is rare, so it gets at least the mean weight.
    mean = log_weights[is_trained].mean()
    log_weights[~is_trained] = np.maximum(log_weights[~is_trained] + intercepts.mean(), mean)
    return log_weights - mean


def read_training_data(
    network: Network, x: InputData, y: InputData | None
) -> tuple[ClassIndex, Batch]:
    classes = _extend_classes(network, x, y)
    samples = _load_samples(DataAdapter(network, x, y, classes=classes), classes)
    value_checks.check_scale(network, samples.x, value_checks.MIN_TRAINING_MAGNITUDE)
    padding = (0, classes.count - network.classes.count)
    is_missing = np.pad(network.layer.has_centroid_mask, padding, constant_values=True)
    is_missing[samples.labels[samples.weights > 0]] = False
    if is_missing.any():
        missing = classes.decode_labels(np.flatnonzero(is_missing))[:5].tolist()
        raise ValueError(
            "Expected samples of every class, to prevent catastrophic forgetting. Received none of "
            f"{missing}. Include some old samples in `x`, or drop the class with `remove_class`. "
            "`add_classes` and `add_examples` need no old samples."
        )
    return classes, samples


def _extend_classes(network: Network, x: InputData, y: InputData | None) -> ClassIndex:
    old = network.classes
    if (names := _find_class_names(network, x, y)) is not None:
        new_names = [name for name in names if not old.has_label(name)]
        return old.extend_classes(len(new_names), new_names) if new_names else old
    data = DataAdapter(network, x, y, classes=ClassIndex(UNKNOWN_CLASS_COUNT))
    batches = data if data.arrays is None else [data.arrays]
    labels = np.unique(np.concatenate([np.unique(batch.labels) for batch in batches]))
    labels = labels[labels >= old.count]
    if not np.array_equal(labels, old.count + np.arange(len(labels))):
        raise ValueError(
            f"New labels must run from {old.count} without a gap. Received {labels[:10].tolist()}."
        )
    return old.extend_classes(len(labels), None) if len(labels) else old


def _find_class_names(
    network: Network, x: InputData, y: InputData | None
) -> Sequence[Label] | None:
    """The class names in the data, or `None` if its labels are integers."""
    classes = network.classes
    if not datasets.is_dataset(x):
        return None if y is None else classes.find_names(as_labels(network.select_output(y)))
    if classes.names and (mapping := datasets.find_label_mapping(x)):
        return mapping.names
    if not classes.names or datasets.get_batch_count(x) == np.inf:
        return None
    labels = (as_labels(network.select_output(batch[1])) for batch in datasets.iterate_batches(x))
    names = [array.ravel() for array in takewhile(is_text, labels)]
    return classes.find_names(np.concatenate(names)) if names else None


def read_validation_data(network: Network, classes: ClassIndex, data: ValidationData) -> Batch:
    elements = data if isinstance(data, list | tuple) else [data]
    try:
        if len(elements) not in (1, 2, 3):
            raise ValueError(f"Expected `(x, y)` or a dataset. Received {len(elements)} elements.")
        x, y, weights = [*elements, None, None][:3]
        adapter = DataAdapter(network, x, y, weights, classes=classes)
        samples = adapter.arrays or adapter.draw_subsample(MAX_SAMPLE_VALUES).get_samples()
        return resolve_merges(network, samples)
    except ValueError as error:
        raise ValueError(f"In `validation_data`: {error}") from None


def _load_samples(data: DataAdapter, classes: ClassIndex) -> Batch:
    """Arrays are used in full. A dataset is subsampled per class, to bound the memory."""
    if data.arrays is not None:
        return resolve_merges(data.network, data.arrays)
    sample_size = count_values_per_sample(next(iter(data)).x)
    capacity = 4 * MAX_SAMPLE_VALUES // (sample_size * classes.count)
    sampler = ReservoirSampler(max(capacity, FEW_SHOT_SIZE), classes.count)
    for batch in data:
        sampler.add(batch)
    return resolve_merges(data.network, sampler.get_samples())


def resolve_merges(network: Network, samples: Batch) -> Batch:
    """Maps the label of a merged class to its merge target."""
    targets = network.layer.decision_rule.merges.targets
    labels = samples.labels.copy()
    is_old = labels < len(targets)
    labels[is_old] = targets[labels[is_old]]
    return samples._replace(labels=labels)
