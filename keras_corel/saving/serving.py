"""Inference copies of a model, for prediction, saving and export."""

import keras
import numpy as np
from keras import tree

from keras_corel.engine import value_checks
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import Network, TrainedModel, find_network
from keras_corel.layers import legacy_state
from keras_corel.layers.nearest_centroid import NearestCentroid, Output
from keras_corel.models.copying import copy_model, is_graph_model
from keras_corel.models.corel_model import CorelModel
from keras_corel.models.served_model import ServedModel
from keras_corel.type_aliases import ArrayTree

_DYNAMIC_AXIS_SIZE = 64  # The size of a probe sample along a dynamic axis.
_MAX_PROBED_COLUMNS = 256  # A wider input counts as imputed in all columns or in none.


@with_model_lock
def serving_model(
    model: TrainedModel,
    output: Output = "labels",
    reject: bool = False,
    *,
    layer: str | None = None,
) -> keras.Model:
    """Creates an inference copy of a model that outputs class indices or probabilities.

    The copy applies no augmentation. A sample with infinity, or with NaN that the encoder does not
    impute, gets the label -1 in every runtime. Its `export` also writes the class names, as JSON.

    Args:
        model: A trained Sequential or Functional model that ends in `NearestCentroid`, or a fitted
            estimator.
        output: `"labels"`, `"probabilities"` or `"scores"`. `"answer"` gives a dict of `label`,
            `confidence` and `known`, as `answer` does, and requires `calibrate`.
        reject: Whether to output the label -1 for out-of-distribution samples. It requires
            `calibrate`.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        An uncompiled Keras model. Further training of `model` does not affect it. Its columns are
        those of `class_numbers`.

    Examples:
        >>> kc.serving_model(model).predict(x[:4], verbose=0).tolist()
        [0, 1, 2, 0]
    """
    network = find_network(model, layer)
    network.layer.require_centroids()
    source = network.model if network.estimator is None else network.estimator.model_
    source = source.model if isinstance(source, CorelModel) else source
    if not network.heads:
        raise ValueError(
            f"Model {source.name!r} has no NearestCentroid layer to predict with. Add "
            "`NearestCentroid()` after the CentroidLayer."
        )
    if network.get_calibration().threshold is None and (reject or output == "answer"):
        raise ValueError(
            "Rejection needs a threshold, and the model has none: it was never "
            "calibrated, or has trained since. Call `calibrate(model, x_val, y_val)` first."
        )
    if is_graph_model(source) and find_network(source, layer).score_output_indices:
        clone = _clone_with_input_validation(find_network(source, layer), output, reject)
    elif output == "answer":
        raise ValueError(
            "`output='answer'` needs a Sequential or Functional model that starts with "
            f"`keras.Input` and ends in NearestCentroid. Model {source.name!r} is not one."
        )
    else:
        heads = {head: NearestCentroid(output, reject, name=head.name) for head in network.heads}
        clone = copy_model(source, heads)
        if is_graph_model(clone):
            clone = ServedModel(*_get_inputs_and_outputs(clone), name=source.name)
    # `find_network` also connects the heads to the layer.
    decision_rule = find_network(clone, layer).layer.decision_rule
    if output != "scores":
        legacy_state.apply_serving_offsets(decision_rule)
    # Keras exports a model only after it has been called on tensors.
    if is_graph_model(clone) and all(map(_can_probe, clone.inputs)):
        clone(tree.map_structure(lambda x: np.zeros(_get_probe_shape(x, 2), x.dtype), clone.input))
    return clone


def _can_probe(x: keras.KerasTensor) -> bool:
    """Token sequences may have any length, but an image can be too small for its network."""
    return x.dtype != "string" and (None not in x.shape[1:] or "int" in x.dtype)


def _get_probe_shape(x: keras.KerasTensor, batch_size: int = 1) -> tuple[int, ...]:
    return (batch_size, *(size or _DYNAMIC_AXIS_SIZE for size in x.shape[1:]))


def _clone_with_input_validation(network: Network, output: Output, reject: bool) -> ServedModel:
    """A copy whose heads also receive the model inputs, so that they can flag invalid samples."""
    score_heads = {head: NearestCentroid(name=head.name) for head in network.heads}
    clone = copy_model(network.model, score_heads)
    inputs, outputs = _get_inputs_and_outputs(clone)
    validated_inputs: dict[str, list[keras.KerasTensor]] = {}
    for index, x in enumerate(clone.inputs):
        if "float" in x.dtype and not (x.sparse or x.ragged):
            unimputed = _find_unimputed_columns(network, index)
            validated_inputs.setdefault("whole" if unimputed is None else "filled", []).append(x)
            if unimputed:
                validated_inputs.setdefault("whole", []).append(
                    keras.ops.take(x, unimputed, axis=-1)
                )
    replaced = {id(head.output): head for head in score_heads.values() if head in clone.layers}
    score_output_ids = {id(clone.outputs[index]) for index in network.score_output_indices}

    def attach_head(scores: keras.KerasTensor) -> ArrayTree:
        if id(scores) not in score_output_ids:
            return scores
        old_head = replaced.get(id(scores))
        head = NearestCentroid(output, reject, name=old_head and old_head.name)
        return head(scores if old_head is None else old_head.input, **validated_inputs)

    outputs = tree.map_structure(attach_head, outputs)
    if output == "answer" and len(clone.outputs) > 1:  # An export cannot nest its outputs.
        keys = list(outputs) if isinstance(outputs, dict) else clone.output_names
        named_outputs = zip(
            keys, outputs.values() if isinstance(outputs, dict) else outputs, strict=True
        )
        output_dicts = [
            item if isinstance(item, dict) else {key: item} for key, item in named_outputs
        ]
        outputs = {key: value for item in output_dicts for key, value in item.items()}
    return ServedModel(inputs, outputs, name=network.model.name)


def _get_inputs_and_outputs(model: keras.Model) -> tuple[ArrayTree, ArrayTree]:
    if isinstance(model, keras.Sequential):
        return model.inputs[0], model.outputs[0]
    return model.input, model.output


def _find_unimputed_columns(network: Network, index: int) -> list[int] | None:
    """The last-axis indices at which the input's NaN is not imputed, or None for all."""
    shape = network.model.inputs[index].shape
    if _imputes_nan(network, index, slice(None)):
        return []
    width = shape[-1] if len(shape) > 1 and (shape[-1] or np.inf) <= _MAX_PROBED_COLUMNS else 0
    unimputed = [column for column in range(width) if not _imputes_nan(network, index, column)]
    return unimputed if len(unimputed) < width else None


def _imputes_nan(network: Network, index: int, columns: int | slice) -> bool:
    """Whether the encoder imputes NaN in `columns` of the input, judged by one probe sample."""
    model = network.model
    probe_inputs = []
    for x in model.inputs:
        shape = _get_probe_shape(x)
        is_text = x.dtype == "string"
        probe_inputs.append(np.full(shape, "a", object) if is_text else np.ones(shape, x.dtype))
    # In a sequence NaN may mean padding, so keep the first time step finite.
    probe = probe_inputs[index]
    if probe.ndim > 2 and probe.shape[1] > 1:
        probe = probe[:, 1:]
    probe[..., columns] = np.nan
    try:
        return value_checks.encoder_replaces_non_finite(
            network, tree.pack_sequence_as(_get_inputs_and_outputs(model)[0], probe_inputs)
        )
    except Exception:  # The probe may be invalid, such as an image too small for the network.
        return False
