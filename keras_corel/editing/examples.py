"""Adding classes, and adding and removing samples, without gradient steps or the old data."""

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np

from keras_corel.data import datasets
from keras_corel.data.batches import Batch, as_labels
from keras_corel.data.classes import ClassIndex
from keras_corel.data.labels import UNKNOWN_CLASS_COUNT
from keras_corel.editing import exact, incremental
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import Network, TrainedModel, find_network
from keras_corel.engine.transaction import roll_back_on_error
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.models.compiling import compile_like
from keras_corel.models.copying import copy_model
from keras_corel.type_aliases import InputData, Label


@with_model_lock
def add_classes[ModelT: TrainedModel](
    model: ModelT,
    x: InputData,
    y: InputData | None = None,
    *,
    class_names: Sequence[Label] | None = None,
    layer: str | None = None,
) -> ModelT:
    """Creates a copy of a model with additional classes, from a few samples of each.

    Existing classes keep their columns, centroids and calibration. A new class is predicted
    wherever it is the most similar, regardless of its sample count. The other classes' scores are
    unchanged, except with `similarity="discriminant"`, whose result equals a fit on all samples.

    Args:
        model: A trained Sequential or Functional model, or a fitted estimator.
        x: Examples of the new classes, in a format that `update_centroids` accepts. A dataset built
            from directories supplies their names.
        y: Their labels: names, or indices that continue the existing ones (`num_classes`,
            `num_classes + 1`, ...). Omit it if the arrays in `x` hold a single new class.
        class_names: The new classes' names, if the old ones have names and `y` gives none. By
            default they are named by their class indices.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        The new model or estimator. If `model` is compiled, so is the copy, with a fresh optimizer.
        `model` itself does not change.

    Examples:
        >>> grown = kc.add_classes(model, -x[y == 0][:5], class_names=["fox"])
        >>> kc.answer(grown, -x[:1]).label.tolist()
        ['fox']
    """
    network = find_network(model, layer)
    network.layer.require_centroids()
    # Invalidates a stale threshold, so that the copy does not inherit it.
    network.get_calibration()
    if network.estimator is not None:
        x, y = network.estimator.preprocessor_.prepare_new_classes(x, y, class_names)
    classes, examples = _read_new_classes(network, x, y, class_names)
    new_layer = network.layer.copy(classes)
    add_samples(new_layer, examples, np.arange(network.classes.count, classes.count))
    clone = copy_model(network.model, {network.layer: new_layer})
    find_network(clone, layer)  # Connects the heads to the new layer.
    if network.estimator is not None:
        labels = classes.decode_labels(np.arange(classes.count))
        return cast(ModelT, network.estimator.with_classifier(clone, labels))
    compile_like(clone, network.model, network.classes.count, classes.count)
    return clone


@with_model_lock
def add_examples(
    model: TrainedModel, x: InputData, y: InputData | None = None, *, layer: str | None = None
) -> None:
    """Incrementally updates the class centroids with more samples.

    Each centroid becomes the mean of its previous and new samples. With several centroids per
    class, a sample updates the nearest. Priors and calibration are unchanged. A removed class is
    restored from these samples, as in `add_classes`. With `similarity="discriminant"`, the
    result equals a fit on all samples. Other similarities keep their covariance.

    Args:
        model: A trained model, or a fitted estimator.
        x: The samples, in a format that `update_centroids` accepts.
        y: Their names or indices, for arrays.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        None. The model is updated in place, or left unchanged if an error is raised.

    Examples:
        >>> kc.add_examples(model, x_val[y_val == 0][:2], ["cat", "cat"])
        >>> model.layers[-2].counts.numpy().tolist()
        [42.0, 40.0, 40.0]
    """
    adapter = _make_adapter(model, x, y, layer)
    with roll_back_on_error(adapter.network):
        add_samples(adapter.network.layer, adapter.iterate_encoded(), adapter.get_possible_labels())


@with_model_lock
def remove_examples(
    model: TrainedModel, x: InputData, y: InputData | None = None, *, layer: str | None = None
) -> None:
    """Subtracts samples from their class centroids, which undoes `add_examples`.

    The model does not store its samples, so pass only ones that it includes, once each. Trained
    weights are unchanged. A class that loses every sample becomes empty. With `centroids_per_class`
    above 1, many outliers in one call may be subtracted from the wrong centroids.

    Args:
        model: A trained model, or a fitted estimator.
        x: The samples, in a format that `update_centroids` accepts.
        y: The labels that the samples were added with, if `x` is not a dataset.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        None. The model is updated in place, or left unchanged if an error is raised.

    Examples:
        >>> kc.add_examples(model, x_val[:1], ["owl"])  # A mistake.
        >>> kc.remove_examples(model, x_val[:1], ["owl"])
        >>> model.layers[-2].counts.numpy().tolist()
        [40.0, 40.0, 40.0]
    """
    adapter = _make_adapter(model, x, y, layer)
    network = adapter.network
    with roll_back_on_error(network):
        if network.layer.similarity_function.is_solved:
            exact.subtract_samples(network, adapter.iterate_encoded())
            return
        state = incremental.subtract_samples(
            network.layer,
            adapter.iterate_encoded,
            adapter.get_possible_labels(),
            network.classes.decode_labels,
        )
        incremental.check_remaining_classes(
            network.layer, state["counts"] > 0, "Removing these samples"
        )
        incremental.commit_state(network.layer, state)


def add_samples(layer: CentroidLayer, encoded: Iterable[Batch], classes: np.ndarray) -> None:
    """Adds features to a layer of any similarity. `classes` are sorted and include every label."""
    if layer.similarity_function.is_solved:
        exact.add_samples(layer, encoded)
    else:
        incremental.add_samples(layer, encoded, classes)


def _make_adapter(
    model: TrainedModel, x: InputData, y: InputData | None, layer: str | None
) -> DataAdapter:
    network = find_network(model, layer)
    network.layer.require_centroids()
    return DataAdapter(network, x, y)


def _read_new_classes(
    network: Network, x: InputData, y: InputData | None, names: Sequence[Label] | None
) -> tuple[ClassIndex, Iterator[Batch]]:
    """The extended class index, and the encoded samples with their class indices."""
    old_classes = network.classes
    names = [names] if isinstance(names, str) else names
    names = None if names is None else list(names)
    y = None if y is None else as_labels(network.select_output(y))
    label_mapping = datasets.find_label_mapping(x) if datasets.is_dataset(x) else None
    label_names = None if y is None else old_classes.find_names(y)
    classes = None
    label_offset = 0
    if label_names is not None:  # The names in `y` determine each sample's class index.
        classes = old_classes.extend_classes(len(names or label_names), names or label_names)
        adapter = DataAdapter(network, x, y, classes=classes)
    else:
        is_single_class = label_mapping is not None and len(label_mapping.names) == 1
        adapter = DataAdapter(
            network,
            x,
            y,
            labelled=False if is_single_class else None,
            classes=ClassIndex(UNKNOWN_CLASS_COUNT),
        )
        if names is None and label_mapping and old_classes.names:
            names = label_mapping.names
    batches = adapter if adapter.arrays is None else [adapter.arrays]
    unique_labels = np.unique(
        np.concatenate([np.unique(batch.labels[batch.weights > 0]) for batch in batches])
    )
    # Labels from directories start at 0, as do the placeholders of unlabelled samples.
    if label_names is None and (not adapter.labelled or (label_mapping and 0 in unique_labels)):
        label_offset = old_classes.count
    unique_labels = unique_labels + label_offset
    new_count = max(len(unique_labels), 1) if classes is None else classes.count - old_classes.count
    if not np.array_equal(unique_labels, old_classes.count + np.arange(new_count)):
        raise ValueError(
            f"Each new class needs a sample, and new labels must run from {old_classes.count} "
            f"without a gap. Received {unique_labels[:10].tolist()}. For an existing "
            "class, use `add_examples`."
        )
    examples = (
        batch._replace(labels=batch.labels + label_offset) for batch in adapter.iterate_encoded()
    )
    return classes or old_classes.extend_classes(new_count, names), examples
