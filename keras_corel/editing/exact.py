"""Edits of a layer with `similarity="discriminant"`: each changes the statistics and solves."""

from collections.abc import Iterable

import numpy as np

from keras_corel.data.batches import Batch
from keras_corel.editing.incremental import check_remaining_classes, invalidate_after_edit
from keras_corel.engine.network import Network
from keras_corel.engine.routing import relabel_merged_classes
from keras_corel.engine.solver import SolvedStatistics, normalize_features
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.ops.discriminant import MIN_CLASS_WEIGHT


def add_samples(layer: CentroidLayer, encoded: Iterable[Batch]) -> None:
    statistics = SolvedStatistics.from_layer(layer)
    commit_statistics(layer, statistics.add_batches(relabel_merged_classes(layer, encoded)))


def subtract_samples(network: Network, encoded: Iterable[Batch]) -> None:
    layer = network.layer
    solved = SolvedStatistics.from_layer(layer)
    for batch in map(normalize_features, relabel_merged_classes(layer, encoded)):
        solved.add(batch._replace(weights=-batch.weights))
    counts = solved.statistics.counts
    # The sum of unit-length features cannot be longer than their total weight.
    is_invalid = np.linalg.norm(solved.statistics.sums, axis=1) > counts * 1.001 + 0.01
    advice = (
        "Pass samples that were added with weight 1, once each and with their original labels. "
        "After `remove_class`, the samples of that class cannot be subtracted."
    )
    if is_invalid.any():
        label = network.classes.decode_labels(np.flatnonzero(is_invalid)).tolist()[0]
        raise ValueError(f"These samples are not among those of class {label!r}. {advice}")
    check_remaining_classes(layer, counts > MIN_CLASS_WEIGHT, "Removing these samples")
    try:
        commit_statistics(layer, solved)
    except np.linalg.LinAlgError:
        raise ValueError(f"These samples are not among those of the model. {advice}") from None


def subtract_classes(layer: CentroidLayer, columns: np.ndarray) -> None:
    """Subtracts the class means. The scatter around them stays in the second moment."""
    solved = SolvedStatistics.from_layer(layer)
    statistics = solved.statistics
    columns = columns[statistics.counts[columns] > 0]
    means = statistics.compute_class_means()[columns].astype("float32")
    solved.add(Batch(means, columns, -statistics.counts[columns]))
    layer.decision_rule.mark_added(columns)  # If they are restored, their old priors do not apply.
    commit_statistics(layer, solved)


def commit_statistics(layer: CentroidLayer, solved: SolvedStatistics) -> None:
    previous_counts = layer.read_variable("counts")
    solved.write_to(layer, layer.decision_rule.is_added.numpy() > 0)
    invalidate_after_edit(layer, previous_counts)
    if (solved.statistics.counts[previous_counts == 0] > MIN_CLASS_WEIGHT).any():
        layer.decision_rule.invalidate_quantiles()
