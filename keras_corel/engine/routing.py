"""Assigns samples to centroids in classes with several modes or merged members."""

from collections.abc import Iterable, Iterator

import numpy as np

from keras_corel.data.batches import Batch
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.ops.grouping import group_indices
from keras_corel.similarities.base import State


def has_multiple_centroids(layer: CentroidLayer) -> bool:
    return layer.centroids_per_class > 1 or bool(layer.decision_rule.merges)


def find_nearest_centroids(
    layer: CentroidLayer, state: State, encoded: Batch
) -> tuple[np.ndarray, np.ndarray]:
    """The column and mode of each sample's nearest centroid within its class, if it has one."""
    columns = encoded.labels.copy()
    modes = np.zeros(len(encoded.labels), int)
    if not has_multiple_centroids(layer):
        return columns, modes
    points, counts = (state[name] for name in layer.scored_variable_names)
    points = points.reshape(layer.num_classes, -1, layer.width)
    counts = counts.reshape(layer.num_classes, -1)
    for label, indices in group_indices(encoded.labels).items():
        members = layer.decision_rule.merges.get_members(label)
        member_indices, mode_indices = np.nonzero(counts[members])
        if not len(mode_indices):
            continue
        nearest = np.zeros(len(indices), int)
        if len(mode_indices) > 1:
            centroids = layer.project(points[members[member_indices], mode_indices], state)
            samples = layer.project(encoded.x[indices], state)
            distances = np.square(centroids).sum(axis=1) - 2 * samples @ centroids.T
            nearest = distances.argmin(axis=1)
        columns[indices] = members[member_indices[nearest]]
        modes[indices] = mode_indices[nearest]
    return columns, modes


def relabel_merged_classes(layer: CentroidLayer, encoded: Iterable[Batch]) -> Iterator[Batch]:
    """Relabel each sample of a merged class with the column of its nearest member."""
    state = layer.get_state() if layer.decision_rule.merges else None
    for batch in encoded:
        if state:
            batch = batch._replace(labels=find_nearest_centroids(layer, state, batch)[0])
        yield batch
