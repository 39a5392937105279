"""Renaming, merging and removing classes. These need no data and preserve class indices."""

from collections.abc import Iterable

import numpy as np

from keras_corel.data.classes import LabelIndex
from keras_corel.editing import exact
from keras_corel.editing.incremental import check_remaining_classes, commit_state
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import Network, TrainedModel, find_network
from keras_corel.engine.transaction import roll_back_on_error
from keras_corel.type_aliases import Label


@with_model_lock
def rename_class(model: TrainedModel, old: Label, new: Label, *, layer: str | None = None) -> None:
    """Renames a class. The old name remains an alias for it in labels.

    Args:
        model: A model with a `CentroidLayer`, or a fitted estimator.
        old: The class's name or index.
        new: An unused name. If the classes had no names, the others are named by index.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        None. The model is updated in place.

    Examples:
        >>> kc.rename_class(model, "owl", "bird")
        >>> kc.answer(model, x[:3]).label.tolist()
        ['cat', 'dog', 'bird']
    """
    network = find_network(model, layer)
    with roll_back_on_error(network):
        _set_class_name(network, _get_unmerged_index(network, old), new)


@with_model_lock
def merge_classes(
    model: TrainedModel, labels: Iterable[Label], into: Label, *, layer: str | None = None
) -> None:
    """Merges classes into one, which is predicted wherever any of them would have been.

    All their centroids and columns are kept, but only the column of `into` is predicted. The other
    labels become aliases of the merged class.

    Args:
        model: A trained model, or a fitted estimator.
        labels: The names or indices of the classes.
        into: One of them, another class, or a new name, which the first of them then takes.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        None. The model is updated in place, or left unchanged if an error is raised.

    Examples:
        >>> kc.merge_classes(model, ["cat", "dog"], into="pet")
        >>> kc.answer(model, x[:3]).label.tolist()
        ['pet', 'pet', 'owl']
    """
    network = find_network(model, layer)
    network.layer.require_centroids()
    classes = network.classes
    decision_rule = network.layer.decision_rule
    label_list = list(labels) if np.iterable(labels) and not isinstance(labels, str) else [labels]
    is_name = isinstance(into, str) or network.estimator is not None
    is_new = is_name and into not in classes.decode_labels(np.arange(classes.count)).tolist()
    # Sets are unordered: make the first label deterministic.
    if isinstance(labels, set | frozenset):
        label_list.sort(key=classes.encode_label)
    merge_targets = decision_rule.merges.targets
    merged_indices = [] if is_new else [_get_unmerged_index(network, into)]
    merged_indices += [merge_targets[classes.encode_label(label)] for label in label_list]
    # A former name is still an alias of its class.
    if is_new and np.isscalar(into) and classes.has_label(into):
        merged_indices.insert(0, merge_targets[classes.encode_label(into)])
    if len(set(merged_indices)) < 2:
        raise ValueError(
            f"Expected at least two different classes to merge. Received {label_list!r:.200} and "
            f"{into=}. To rename one class, use `rename_class`."
        )
    present = network.layer.has_centroid_mask
    if not present[merged_indices].all():
        empty = classes.decode_labels(np.array(merged_indices)[~present[merged_indices]]).tolist()
        raise ValueError(f"Expected classes that have centroids. Received the empty ones {empty}.")
    is_remaining = present.copy()
    is_remaining[merged_indices] = False
    is_remaining[merged_indices[0]] = True
    check_remaining_classes(network.layer, is_remaining, "Merging these classes")
    with roll_back_on_error(network):
        if is_new:
            _set_class_name(network, merged_indices[0], into)
        decision_rule.set_merge_targets(
            np.flatnonzero(np.isin(merge_targets, merged_indices)), merged_indices[0]
        )


@with_model_lock
def remove_class(model: TrainedModel, label: Label, *, layer: str | None = None) -> None:
    """Empties a class, so that it is never predicted.

    Its column is kept, so the other class indices are unchanged. Classes merged into it are removed
    too. Adding or training on samples with its label restores it. With `similarity="discriminant"`,
    the scatter of its samples around their mean stays in the model permanently. To erase that too,
    call `remove_examples` on them first.

    Args:
        model: A trained model, or a fitted estimator.
        label: The class's name or index.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        None. The model is updated in place.

    Examples:
        >>> kc.remove_class(model, "dog")
        >>> sorted(set(kc.answer(model, x).label))
        ['cat', 'owl']
    """
    network = find_network(model, layer)
    network.layer.require_centroids()
    centroid_layer = network.layer
    columns = centroid_layer.decision_rule.merges.get_members(_get_unmerged_index(network, label))
    is_remaining = centroid_layer.read_variable("counts") > 0
    is_remaining[columns] = False
    check_remaining_classes(centroid_layer, is_remaining, f"Removing class {label!r}")
    with roll_back_on_error(network):
        if centroid_layer.similarity_function.is_solved:
            exact.subtract_classes(centroid_layer, columns)
        else:
            state = centroid_layer.get_state()
            centroid_layer.reset_columns(state, columns)
            commit_state(centroid_layer, state)


def _get_unmerged_index(network: Network, label: Label) -> int:
    """Rejects a merged class, whose label could mean the original class or the merged one."""
    class_index = network.classes.encode_label(label)
    merge_target = network.layer.decision_rule.merges.targets[[class_index]]
    if merge_target[0] != class_index:
        target = network.classes.decode_labels(merge_target).tolist()[0]
        raise ValueError(f"Class {label!r} was merged into {target!r}. Pass that class instead.")
    return class_index


def _set_class_name(network: Network, class_index: int, new: Label) -> None:
    classes = network.classes
    estimator = network.estimator
    labels = classes.decode_labels(np.flatnonzero(~network.layer.has_centroid_mask)).tolist()
    if network.layer.has_centroids and np.isscalar(new) and new in labels:
        raise ValueError(
            f"Expected a name that no class has. Received {new!r}, which a removed or merged class "
            "keeps, because existing labels may use it. Choose another name."
        )
    if estimator is not None and isinstance(classes, LabelIndex):
        labels = classes.replace_label(class_index, new)
        network.layer.classes.rename(class_index, str(labels.tolist()[class_index]))
        estimator.labels_ = labels
    elif isinstance(new, str):
        classes.rename(class_index, str(new))
    else:
        raise ValueError(
            "A Keras model's class names are text, and a number is a class index. "
            f"Received: {new!r}"
        )
