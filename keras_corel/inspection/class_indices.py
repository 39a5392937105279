"""Encoding of user labels as the class indices that `fit` takes."""

import numpy as np

from keras_corel.data.batches import as_labels
from keras_corel.data.classes import as_text
from keras_corel.data.labels import is_one_hot, is_text
from keras_corel.engine.network import TrainedModel, find_network
from keras_corel.type_aliases import InputData


def class_numbers(
    model: TrainedModel, labels: InputData, *, layer: str | None = None
) -> np.ndarray:
    """Encodes labels as class indices, which are the model's output columns and never change.

    Use it instead of `np.unique` or `LabelEncoder`, which index the names in sorted order.

    Args:
        model: A model whose `CentroidLayer` has `class_names`, or a fitted estimator.
        labels: Class names, or an estimator's labels. Class indices are validated and passed
            through.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        An integer array, with one class index per label. A sample that a semi-supervised estimator
        counts as unlabelled gets -1.

    Examples:
        >>> kc.class_numbers(model, ["owl", "cat", "owl"]).tolist()
        [2, 0, 2]
    """
    network = find_network(model, layer)
    y = np.atleast_1d(as_labels(labels))
    classes = network.classes
    if network.estimator is None and classes.names and not is_text(y) and not is_one_hot(y):
        y = _convert_numeric_names(y, classes.names)
    return np.where(
        classes.is_labelled(y),
        network.layer.decision_rule.merges.targets[classes.encode_labels(y)],
        -1,
    )


def _convert_numeric_names(y: np.ndarray, names: list[str]) -> np.ndarray:
    """Converts `y` to strings if all its values match class `names`, such as "10" and "20"."""
    values = np.unique(y)
    texts = as_text(values).tolist()
    if not set(texts) <= set(names):
        return y
    could_be_indices = ((values >= 0) & (values < len(names)) & (values % 1 == 0)).all()
    if could_be_indices and texts != [names[int(value)] for value in values]:
        raise ValueError(
            f"The labels {texts[:5]} could be class numbers, or the names of other columns among "
            f"{names[:10]}. If they are names, pass them as text: `labels.astype(str)`."
        )
    return as_text(y)
