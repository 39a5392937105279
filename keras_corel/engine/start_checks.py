"""Checks that run when `fit`, `evaluate` or `predict` starts, with or without `CentroidUpdate`."""

import contextlib
import warnings

import keras
import numpy as np
from keras import tree

from keras_corel.backend import call_stack
from keras_corel.data import datasets
from keras_corel.data.batches import as_labels, get_column_names, reorder_columns
from keras_corel.engine.data_adapter import LabelReader
from keras_corel.engine.introspection import iterate_layers, list_compiled_objects
from keras_corel.engine.network import Network, find_network
from keras_corel.engine.training_data import (
    TrainingData,
    check_all_classes_present,
    check_no_merged_labels,
)
from keras_corel.layers import wiring
from keras_corel.losses import CorelLoss
from keras_corel.type_aliases import ArrayTree, Config

type _MetricNames = str | list[_MetricNames] | dict[str, _MetricNames]

# The lower-case names of Keras metrics that compare each output with a threshold in [0, 1].
_THRESHOLD_METRICS = frozenset(
    """auc binaryaccuracy binaryiou falsenegatives falsepositives precision precisionatrecall recall
    recallatprecision sensitivityatspecificity specificityatsensitivity truenegatives
    truepositives""".split()  # noqa: SIM905
)


def check_setup(network: Network, call: call_stack.Call) -> None:
    """Runs the checks that do not read any samples."""
    _check_loss(network)
    _check_metrics(network)
    for data in (call.arguments["x"], call.arguments.get("validation_data")):
        _check_columns(network, data[0] if isinstance(data, tuple) else data, call.name)
        reader = LabelReader(network, data if datasets.is_dataset(data) else None)
        if reader.label_mapping is not None and reader.class_indices is not None:
            raise ValueError(
                f"The dataset's class order is {reader.label_mapping.names[:10]}, and the model's "
                f"is {(network.classes.names or [])[:10]}. `{call.name}` matches by index, so the "
                "names would be swapped. Create the dataset with `class_names=layer.class_names`, "
                "from one directory per class."
            )


def _check_columns(network: Network, x: object, method_name: str) -> None:
    names = network.layer.column_names
    if reorder_columns(x, names) is not x:
        raise ValueError(
            f"The table has the columns {get_column_names(x)!s:.200}, and the model was trained on "
            f"{names!s:.200}. `{method_name}` matches by position, so pass "
            "`table[layer.column_names]`."
        )


def _check_merged_labels(network: Network, y: ArrayTree) -> None:
    if network.layer.decision_rule.merges and y is not None:
        indices = network.classes.encode_labels(as_labels(network.select_output(y)))
        check_no_merged_labels(network, np.bincount(indices, minlength=network.classes.count))


def _run_start_checks(layer_name: str) -> None:
    call = call_stack.find_innermost_call()
    if call is None or not any(layer.name == layer_name for layer in iterate_layers(call.model)):
        return
    network = find_network(call.model, layer_name)
    layer = network.layer
    losses = tree.flatten(getattr(call.model, "loss", None))
    has_corel_loss = any(isinstance(loss, CorelLoss) for loss in losses)
    # Excludes a trained centroid model that is nested as a teacher or a feature extractor.
    trains_internally = (
        layer.trainable and network.has_single_layer and (has_corel_loss or not any(losses))
    )
    trains_layer = network.score_output_indices or trains_internally
    if call.name == "fit":
        has_callback = any(
            getattr(item, "validated_layer", None) is layer for item in call.callbacks
        )
        is_first_epoch = call.arguments.get("epoch") == call.arguments["initial_epoch"]
        if trains_layer and is_first_epoch and not has_callback:
            _check_fit_without_callback(network, call, has_corel_loss)
    elif call_stack.find_fit_call(call.model) is None:
        if trains_layer and call.name == "evaluate":
            check_setup(network, call)
            _check_merged_labels(network, call.arguments["y"])
        _check_columns(network, call.arguments["x"], call.name)
        layer.require_centroids()
        for head in network.heads:
            head.require_threshold()


def _check_fit_without_callback(
    network: Network, call: call_stack.Call, has_corel_loss: bool
) -> None:
    check_setup(network, call)
    layer = network.layer
    training = TrainingData(network, call)
    # A model with a running mean updates its own centroids.
    has_running_mean = getattr(call.model, "running", None) is not None
    if not has_running_mean:
        layer.require_centroids()
    if not training.is_reiterable:
        if not has_running_mean:
            raise ValueError(
                f"`fit` received a {type(training.x).__name__} and no CentroidUpdate, so missing "
                "classes cannot be detected. Pass `callbacks=[CentroidUpdate(x, y)]` with samples "
                "of every class, or pass arrays or a dataset to `fit`."
            )
        return
    if training.is_dataset and not layer.has_centroids:
        return  # No class can be forgotten, and the dataset may be expensive to read.
    training.check_values()
    try:
        class_sizes = training.compute_class_sizes(stop_early=True)
    except ValueError:
        if has_corel_loss:
            raise
        return  # The targets of a custom loss need not be class labels.
    check_all_classes_present(network, class_sizes)
    training.check_label_order()
    if not layer.has_centroids:
        layer.column_names = get_column_names(training.x)
    layer.enable_batch_statistics(False)  # The centroids are fixed, so the mean must be fixed too.
    with network.warn_if_invalidated():
        layer.decision_rule.invalidate()
        if not training.is_dataset:
            layer.decision_rule.log_sizes.assign(layer.decision_rule.compute_log_sizes(class_sizes))


def _check_loss(network: Network) -> None:
    """Raises for a cross-entropy loss that expects softmax outputs, which would train poorly."""
    losses = tree.flatten(getattr(network.model, "loss", None))
    if len(losses) != 1 or isinstance(losses[0], CorelLoss):
        return
    loss = losses[0]
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    last_layer = network.model.layers[-1]
    outputs_scores = (
        getattr(last_layer, "output_mode", None) == "scores" or last_layer is network.layer
    )
    from_logits = isinstance(loss, keras.losses.Loss) and loss.get_config().get("from_logits")
    if outputs_scores and "crossentropy" in name.lower() and not from_logits:
        raise ValueError(
            f"The loss {name!r} expects probabilities, and the model outputs similarity scores. "
            "Compile with `loss=CorelLoss()`."
        )


def _check_metrics(network: Network) -> None:
    if any(head.output_mode != "scores" for head in network.heads):
        return
    config: Config = {}
    # This fails for a schedule without `get_config`, and the metrics then go unchecked.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        config = network.model.get_compile_config()
    # A subclass that inherits `update_state` from a Keras metric is treated as that metric.
    base_names = {
        item.__name__: item.update_state.__qualname__.partition(".")[0]
        for item in list_compiled_objects(network.model)
        if hasattr(item, "update_state") and item.update_state.__module__.startswith("keras.")
    }
    for key in ("metrics", "weighted_metrics"):
        names = network.select_output(_find_probability_metrics(config.get(key), base_names))
        for name in filter(None, tree.flatten(names)):
            raise ValueError(
                f"The metric {name} reads each output as a probability, and the model outputs "
                "similarity scores, so its value would be wrong. Use 'accuracy' or `MacroF1()`, or "
                "with one-hot labels `Precision(top_k=1, class_id=...)` and the same for `Recall`. "
                "For any other, score `serving_model(model, 'probabilities')` with scikit-learn."
            )


def reads_probabilities(metric_name: str) -> bool:
    """Whether the Keras metric `metric_name` compares each output with a threshold."""
    return metric_name.lower().replace("_", "") in _THRESHOLD_METRICS


def _find_probability_metrics(config: object, base_names: dict[str, str]) -> _MetricNames:
    """Maps each metric in `config` to its name if it requires probabilities, otherwise to ""."""
    if isinstance(config, dict) and "class_name" not in config:
        return {key: _find_probability_metrics(value, base_names) for key, value in config.items()}
    if isinstance(config, list | tuple):
        return [_find_probability_metrics(item, base_names) for item in config]
    if isinstance(config, dict):
        name = config["class_name"]
        options = config["config"]
        if name != "__tuple__" and not str(config.get("module")).startswith("keras."):
            if name not in base_names:
                return ""  # A custom metric, even if it has a Keras metric's name.
            name = base_names[name]
        if not isinstance(options, dict):  # A function's name, or a tuple's items.
            return _find_probability_metrics(options, base_names)
    else:
        name = config or ""
        options = {}
    if "crossentropy" in name.lower():
        return "" if options.get("from_logits") else name
    uses_ranks = options.get("top_k") and options.get("thresholds") is None
    has_threshold = options.get("threshold") is not None
    return name if (reads_probabilities(name) and not uses_ranks) or has_threshold else ""


wiring.start_checks.append(_run_start_checks)
