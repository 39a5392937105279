"""Representations of samples, and the most typical samples of a class."""

import numpy as np

from keras_corel.checks import check_count
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import TrainedModel, find_network
from keras_corel.engine.sample_order import iterate_in_fixed_order
from keras_corel.ops import loss_terms
from keras_corel.type_aliases import InputData, Label, Tensor


@with_model_lock
def representations(model: TrainedModel, x: InputData, *, layer: str | None = None) -> np.ndarray:
    """Computes each sample's embedding: the input of the `CentroidLayer`.

    Args:
        model: A model with a `CentroidLayer`, or a fitted estimator.
        x: Samples, in a format that `update_centroids` accepts.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        An `(n, width)` array.

    Examples:
        >>> kc.representations(model, x[:5]).shape
        (5, 22)
    """
    adapter = DataAdapter(find_network(model, layer), x, labelled=False)
    return np.concatenate([batch.x for batch in adapter.iterate_encoded()])


@with_model_lock
def typical_rows(
    model: TrainedModel,
    x: InputData,
    y: InputData | None,
    label: Label,
    k: int = 5,
    *,
    layer: str | None = None,
) -> np.ndarray:
    """Finds the prototypical samples of a class: those nearest to its centroid.

    Args:
        model: A trained model, or a fitted estimator.
        x: Samples, in a format that `update_centroids` accepts. A dataset must iterate in a fixed
            order.
        y: Their labels, or None for a dataset.
        label: The class's name or index.
        k: The maximum number of samples to return.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        Sample indices, the nearest first.

    Examples:
        >>> y[kc.typical_rows(model, x, y, "owl", k=3)].tolist()
        [2, 2, 2]
    """
    network = find_network(model, layer)
    k = check_count("k", k)
    class_index = network.classes.encode_label(label)

    def compute_target_similarity(representations: Tensor, labels: Tensor) -> tuple[Tensor]:
        similarities = network.layer.compute_similarities(representations)
        return (loss_terms.gather_target_scores(labels, similarities),)

    target_scores, labels, weights = network.reduce(
        "target similarity",
        compute_target_similarity,
        iterate_in_fixed_order(DataAdapter(network, x, y)),
    )
    merged_index = network.layer.decision_rule.merges.targets[class_index]
    members = np.flatnonzero((labels == merged_index) & (weights > 0))
    return members[np.argsort(-target_scores[members], kind="stable")[:k]]
