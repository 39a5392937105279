"""Predictions of a trained model: labels, top-k classes and conformal prediction sets."""

from itertools import islice
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_corel.checks import check_count, check_number
from keras_corel.data.batches import Batch
from keras_corel.engine import value_checks
from keras_corel.engine.data_adapter import iterate_unlabelled_batches
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import Network, Reducer, TrainedModel, find_network
from keras_corel.ops import conformal
from keras_corel.ops.similarity import ABSENT_SCORE, is_present
from keras_corel.type_aliases import InputData, Label, Tensor

_MAX_SCORES_PER_BATCH = 2**22


class Answer(NamedTuple):
    """Predictions, with one entry per sample in each field."""

    label: np.ndarray  # The top class, even for a rejected sample.
    confidence: np.ndarray  # That class's probability, among the model's classes.
    # The in-distribution mask, or None without a threshold.
    known: np.ndarray | None


@with_model_lock
def answer(model: TrainedModel, x: InputData, *, layer: str | None = None) -> Answer:
    """Predicts labels, with confidence and rejection. It does not copy the model.

    Args:
        model: A trained model, or a fitted estimator.
        x: Samples, in a format that `update_centroids` accepts. A dataset's labels are not read.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        `label`, the top class, by name if the classes have names; `confidence`, its probability;
        and `known`, which is false for an out-of-distribution sample. Each has one entry per
        sample. Before `calibrate`, `known` is None and `confidence` is uncalibrated.

    Examples:
        >>> _ = kc.calibrate(model, x_val, y_val)
        >>> found = kc.answer(model, np.stack([x[1], -x[1]]))
        >>> found.label[0], found.known.tolist()
        ('dog', [True, False])
    """
    network = find_network(model, layer)
    decision_rule = network.layer.decision_rule
    legacy_offsets = decision_rule.serving_offsets

    def predict_batch(representations: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        scores = network.layer.compute_scores(representations)
        known = decision_rule.is_known(network.layer.score_in_distribution(representations, scores))
        scores = scores if legacy_offsets is None else scores + ops.array(legacy_offsets, "float32")
        return (
            ops.argmax(scores, axis=1),
            decision_rule.compute_confidence(scores),
            known,
            network.compute_fingerprint()[None],
        )

    key = ("answer", legacy_offsets is None or legacy_offsets.tobytes())
    (class_indices, confidence, known, fingerprints), empty = _reduce_unlabelled(
        network, key, predict_batch, x
    )
    known = known & ~empty
    threshold = network.get_calibration(fingerprints[0]).threshold
    label = network.classes.decode_labels(class_indices.astype("int64"))
    return Answer(label, confidence, None if threshold is None else known)


@with_model_lock
def top_k(
    model: TrainedModel, x: InputData, k: int = 5, *, layer: str | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Predicts each sample's top `k` classes, without holding all `(n, num_classes)` scores.

    Args:
        model: A trained model, or a fitted estimator.
        x: Samples, in a format that `update_centroids` accepts.
        k: The number of classes per sample.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        The classes and their scores, both `(n, k)`, in descending order of score. An estimator
        gives its labels. A Keras model gives class indices, padded with -1 if fewer than `k`
        classes have centroids.

    Examples:
        >>> classes, scores = kc.top_k(model, x[:3], k=2)
        >>> classes[:, 0].tolist(), scores.shape
        ([0, 1, 2], (3, 2))
    """
    network = find_network(model, layer)
    k = check_count("k", k)
    class_count = network.classes.count
    if network.estimator is not None:  # An estimator has no padding label.
        class_count = int(network.layer.has_centroid_mask.sum())
    if k > class_count:
        raise ValueError(
            f"`k` must be at most {class_count}, the number of classes. Received: {k=}"
        )
    scores, class_indices = network.compute_top_k(iterate_unlabelled_batches(network, x), k)
    if network.estimator is not None:
        return network.classes.decode_labels(class_indices), scores
    return np.where(is_present(scores), class_indices, -1), scores


@with_model_lock
def prediction_sets(
    model: TrainedModel, x: InputData, coverage: float = 0.95, *, layer: str | None = None
) -> list[list[Label]]:
    """Computes a conformal prediction set for each sample. It requires `calibrate`.

    The coverage guarantee is marginal, and holds for samples from the calibration distribution.

    Args:
        model: A calibrated model, or a fitted estimator.
        x: Samples, in a format that `update_centroids` accepts.
        coverage: The fraction of sets that should contain the true label, from 0.5 to 0.999.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        A list of labels for each sample, the likeliest first. It is empty if no class is likely
        enough, which is common when `coverage` is below the model's accuracy.

    Examples:
        >>> _ = kc.calibrate(model, x_val, y_val)
        >>> kc.prediction_sets(model, x[:3], coverage=0.95)
        [['cat'], ['dog'], ['owl']]
    """
    network = find_network(model, layer)
    temperature = network.get_calibration().temperature
    quantile = _get_quantile(network.layer.decision_rule.quantiles.numpy(), coverage)
    batches = iterate_unlabelled_batches(network, x)
    sets = []
    for scores, *_ in network.iterate_reduced(
        "all scores", lambda x, _: (network.layer.compute_scores(x),), batches
    ):
        for chunk in np.array_split(scores, -(-scores.size // _MAX_SCORES_PER_BATCH)):
            sample_indices, class_indices = np.nonzero(
                conformal.compute_log_probabilities(chunk, chunk, temperature) >= quantile
            )
            order = np.lexsort((-chunk[sample_indices, class_indices], sample_indices))
            labels = iter(network.classes.decode_labels(class_indices[order]).tolist())
            sizes = np.bincount(sample_indices, None, len(chunk)).tolist()
            sets += [list(islice(labels, size)) for size in sizes]
    return sets


def _get_quantile(quantiles: np.ndarray, coverage: float) -> float:
    miscoverage_rate = 1 - check_number("coverage", coverage, below=1)
    index = np.searchsorted(conformal.MISCOVERAGE_RATES, miscoverage_rate + 1e-9) - 1
    if index < 0 or miscoverage_rate > conformal.MISCOVERAGE_RATES[-1]:
        raise ValueError(f"`coverage` must be from 0.5 to 0.999. Received: {coverage=}")
    if (quantiles == conformal.NO_QUANTILE).all():
        raise ValueError(
            "Prediction sets need conformal quantiles, and the model has none: it was never "
            "calibrated, or has since trained, or gained or lost a class. Call `calibrate` with "
            "held-out samples."
        )
    if quantiles[index] == conformal.NO_QUANTILE:
        max_coverage = 1 - conformal.MISCOVERAGE_RATES[quantiles != conformal.NO_QUANTILE][0]
        min_count = conformal.get_min_sample_count(miscoverage_rate)
        raise ValueError(
            f"`coverage={coverage:g}` requires at least {min_count} held-out samples, and the "
            f"calibration supports at most {max_coverage:g}. Lower `coverage`, or call "
            "`calibrate` with more samples."
        )
    return float(quantiles[index])


def score_in_distribution(network: Network, x: InputData) -> np.ndarray:
    """The scores that the rejection threshold applies to. An empty sample gets `ABSENT_SCORE`."""
    layer = network.layer
    (results,), empty = _reduce_unlabelled(
        network,
        "in-distribution score",
        lambda representations, _: (
            layer.score_in_distribution(representations, layer.compute_scores(representations)),
        ),
        x,
    )
    return np.where(empty, ABSENT_SCORE, results)


def _reduce_unlabelled(
    network: Network, key: object, reducer: Reducer, x: InputData
) -> tuple[list[np.ndarray], np.ndarray]:
    """`Network.reduce` on unlabelled samples, and the mask of the all-NaN samples."""

    def record_empty_samples(batch: Batch) -> Batch:
        empty.append(value_checks.find_empty_samples(batch.x))
        return batch

    empty: list[np.ndarray] = []
    results = network.reduce(
        key, reducer, map(record_empty_samples, iterate_unlabelled_batches(network, x))
    )
    return results[:-2], np.concatenate(empty)
