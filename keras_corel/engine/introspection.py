"""Inspects a Keras model's layers and outputs, and detects modifications."""

import operator
import types
from collections.abc import Callable, Iterator

import keras
import numpy as np

from keras_corel.type_aliases import ArrayTree

_COMPILE_TYPES = (
    keras.Metric,
    keras.Loss,
    keras.Optimizer,
    keras.optimizers.schedules.LearningRateSchedule,
)


def iterate_layers(root: keras.layers.Layer) -> Iterator[keras.layers.Layer]:
    """Yields `root` and every nested layer once, including those in lists, tuples and dicts."""
    seen = set()
    stack = [root]
    while stack:
        layer = stack.pop()
        if id(layer) in seen:
            continue
        seen.add(id(layer))
        yield layer
        for value in vars(layer).values():
            items = value.values() if isinstance(value, dict) else value
            children = items if isinstance(value, dict | list | tuple) else [value]
            stack.extend(child for child in children if isinstance(child, keras.layers.Layer))


def count_outputs(model: keras.Model) -> int:
    """A subclassed or unbuilt model has no `outputs`, and is assumed to have one output."""
    return len(getattr(model, "outputs", None) or [None])


def find_output_branches(model: keras.Model, layer: keras.layers.Layer) -> dict[int, keras.Model]:
    """Maps the index of each output that depends on `layer` to the submodel that computes it."""
    if count_outputs(model) == 1:
        return {0: model}
    branches = enumerate(keras.Model(model.inputs, output) for output in model.outputs)
    return {index: branch for index, branch in branches if layer in iterate_layers(branch)}


def select_output_entry(
    model: keras.Model, output_indices: list[int], per_output: ArrayTree
) -> ArrayTree:
    """Returns the entry of the dict or list `per_output` for one of `output_indices`.

    Returns None for a dict without such an entry, and any other value unchanged.
    """
    if isinstance(per_output, dict):
        names = getattr(model, "output_names", None) or []
        output = model.output if names else None
        dict_keys = sorted(output) if isinstance(output, dict) else []
        keys = (order[index] for order in (dict_keys, names) if order for index in output_indices)
        return per_output.get(next((key for key in keys if key in per_output), None))
    is_per_output = isinstance(per_output, list | tuple) and len(per_output) == count_outputs(model)
    if is_per_output and (len(per_output) > 1 or np.ndim(per_output[0])):
        return per_output[output_indices[0]]
    return per_output


def list_compiled_objects(model: keras.Model) -> list[Callable[..., object]]:
    """Returns the classes and functions used by the model's optimizer, loss and metrics."""
    return list(_iterate_compiled_objects([model.optimizer, model.loss, model.metrics], set()))


def _iterate_compiled_objects(item: object, seen: set[int]) -> Iterator[Callable[..., object]]:
    if id(item) in seen:
        return
    seen.add(id(item))
    if isinstance(item, types.FunctionType):
        yield item
    elif isinstance(item, _COMPILE_TYPES):
        yield type(item)
        yield from _iterate_compiled_objects(vars(item), seen)
    elif isinstance(item, dict | list | tuple):
        for child in item.values() if isinstance(item, dict) else item:
            yield from _iterate_compiled_objects(child, seen)


def get_structure_ids(model: keras.Model) -> list[int]:
    """Returns a list that changes when layers or variables are added or removed."""
    layers = list(model.layers)
    for layer in layers:
        layers.extend(layer.layers if isinstance(layer, keras.Model) else ())
    return [id(item) for item in (*layers, *model.variables)]


class AttributeSnapshot:
    """A snapshot of the layer attributes that a traced function captures as constants.

    `adapt` and `load_weights` replace such attributes, and `compile` signals a retrace in Keras.
    """

    def __init__(self, model: keras.Model) -> None:
        self._namespaces = [vars(model)] * 2
        self._names = ["optimizer", "loss"]
        for layer in iterate_layers(model):
            names = [name for name in vars(layer) if not name.startswith("_")]
            if isinstance(layer, keras.Model):  # `fit` stores transient state on the model.
                names = [name for name in names if keras.ops.is_tensor(vars(layer)[name])]
            self._namespaces += [vars(layer)] * len(names)
            self._names += names
        self._values = self._read_values()

    def is_current(self) -> bool:
        return all(map(operator.is_, self._read_values(), self._values, strict=True))

    def _read_values(self) -> list[object]:
        return list(map(dict.get, self._namespaces, self._names, strict=True))


def has_categorical_inputs(model: keras.Model) -> bool:
    """Whether some inputs are token or category IDs, whose numeric distances are meaningless."""
    layers = keras.layers
    layer_types = (layers.CategoryEncoding, layers.Embedding, layers.Hashing, layers.IntegerLookup)
    return any(isinstance(layer, layer_types) for layer in iterate_layers(model))
