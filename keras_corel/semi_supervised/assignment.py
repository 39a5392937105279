"""The E-step of self-training: pseudo-labels and weights for the unlabelled samples."""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import softmax

from keras_corel.data.batches import Batch
from keras_corel.engine.network import Network
from keras_corel.ops import graph

# The mode of `graph.is_propagation_reliable`, or None to skip it.
ReliabilityCheck = Literal["default", "strict"] | None

_SOFT_TEMPERATURE = 0.05
_CLASSES_PER_SAMPLE = 3
_MIN_LABELLED_FRACTION = 0.15
_MAX_CENTROID_WEIGHT = 0.5


class Assignment(NamedTuple):
    """Per sample: the top classes in descending order, their probabilities, and a weight."""

    classes: np.ndarray
    probabilities: np.ndarray
    weights: np.ndarray
    confidence: np.ndarray

    @property
    def labels(self) -> np.ndarray:
        return np.where(self.weights > 0, self.classes[:, 0], -1)

    def get_weighted_labels(
        self, true_labels: np.ndarray, min_weight: float = 1e-6
    ) -> tuple[np.ndarray, ...]:
        """Indices, labels and weights: `true_labels`, then pseudo-labels above `min_weight`."""
        weights = self.probabilities * self.weights[:, None]
        indices, ranks = np.nonzero(weights > min_weight)
        weights = weights[indices, ranks]
        # Upweight the true labels to at least `_MIN_LABELLED_FRACTION` of the total weight.
        labelled_weight = (
            weights.sum() * _MIN_LABELLED_FRACTION / (1 - _MIN_LABELLED_FRACTION) / len(true_labels)
        )
        return (
            np.concatenate([np.arange(len(true_labels)), len(true_labels) + indices]),
            np.concatenate([true_labels, self.classes[indices, ranks]]),
            np.concatenate([np.full(len(true_labels), max(labelled_weight, 1.0)), weights]),
        )


def assign_pseudo_labels(
    network: Network,
    representations: np.ndarray,
    true_labels: np.ndarray,
    method: str,
    check: ReliabilityCheck,
) -> Assignment:
    """Assigns the samples after the first `len(true_labels)`. If `check` fails, weights are 0."""
    if method == "graph":
        return _assign_by_propagation(network, representations, true_labels, check)
    # Plain EM (section 5): hard or soft assignment by centroid similarity.
    probabilities = softmax(_compute_logits(network, representations[len(true_labels) :]), axis=1)
    classes, top_probabilities = _select_top_classes(
        probabilities, 1 if method == "hard" else _CLASSES_PER_SAMPLE
    )
    return Assignment(
        classes, top_probabilities, np.ones(len(probabilities)), probabilities.max(axis=1)
    )


def _assign_by_propagation(
    network: Network, representations: np.ndarray, true_labels: np.ndarray, check: ReliabilityCheck
) -> Assignment:
    """Propagates only the true labels, which avoids confirmation bias."""
    affinity, relative_edge_length = graph.build_neighbor_graph(
        network.layer.project(representations)
    )
    mass = graph.propagate_labels(affinity, true_labels, network.layer.num_classes)
    mass = mass[len(true_labels) :]
    logits = _compute_logits(network, representations)
    # A sample that no label reaches probably belongs to an unknown class.
    reached = mass.any(axis=1)
    if check and not graph.is_propagation_reliable(
        affinity, logits.argmax(1), mass, check == "strict"
    ):
        reached = np.zeros(len(mass), bool)
    # If even neighbors are far apart, as in text embeddings, mix in the centroid logits.
    centroid_weight = float(np.clip(5 * (relative_edge_length - 0.07), 0, _MAX_CENTROID_WEIGHT))
    if network.layer.similarity_function.is_solved:  # Its logits are as accurate as the graph.
        centroid_weight = _MAX_CENTROID_WEIGHT
    mass = mass * softmax(centroid_weight * logits[len(true_labels) :], axis=1)
    probabilities = mass / np.maximum(mass.max(axis=1, keepdims=True), 1e-30)
    confidence = 1 / np.maximum(probabilities.sum(axis=1), 1) * reached
    probabilities = probabilities**4 + 1e-30
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    if reached.any():
        probabilities[reached] = graph.shrink_class_sizes(probabilities[reached])
    return Assignment(
        *_select_top_classes(probabilities, _CLASSES_PER_SAMPLE),
        confidence.astype("float64"),
        confidence,
    )


def _compute_logits(network: Network, representations: np.ndarray) -> np.ndarray:
    """Excludes the priors, which depend on pseudo-labels and would reinforce their errors."""
    batch = Batch(
        representations, np.zeros(len(representations), int), np.ones(len(representations))
    )
    results = network.reduce(
        "all similarities", lambda x, _: (network.layer.compute_similarities(x),), [batch], True
    )
    return results[0] / _SOFT_TEMPERATURE


def _select_top_classes(probabilities: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    classes = np.argsort(-probabilities, axis=1)[:, :count]
    top_probabilities = np.take_along_axis(probabilities, classes, axis=1).astype("float64")
    return classes, top_probabilities / top_probabilities.sum(axis=1, keepdims=True)
