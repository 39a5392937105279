"""Model cloning by object graph traversal instead of by config.

A config omits adapted statistics, cannot serialize every function, and may not exist.
"""

import copy
import functools
import types
from collections.abc import Mapping
from typing import cast

import keras
import numpy as np
from keras import tree
from keras.layers import Layer

from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.layers.nearest_centroid import NearestCentroid
from keras_corel.models.corel_model import CorelModel
from keras_corel.type_aliases import Tensor

_STATEFUL_TYPES = (keras.Operation, keras.Metric, keras.random.SeedGenerator)
# Keras, TensorFlow and torch track sub-layers with these classes. Keras exports none of them.
_TRACKER_TYPE_NAMES = {"Tracker", "TrackableReference", "Module"}
_TRAINING_FIELDS = ("optimizer", "history", "train_function", "test_function", "predict_function")


def copy_model(model: Layer, replacements: Mapping[Layer, Layer] | None = None) -> Layer:
    """Return an uncompiled clone that shares no weights with `model`.

    `replacements` maps layers of a Sequential or Functional graph to their substitutes.
    """
    return _Copier(model, replacements or {}).copy(model)


def is_graph_model(model: object) -> bool:
    """Return whether `model` is a built Sequential or Functional model."""
    return isinstance(model, keras.Model) and bool(getattr(model, "outputs", None))


class _Copier:
    """A `copy.deepcopy` that bypasses Keras configs and shares objects that have no weights."""

    def __init__(self, model: Layer, replacements: Mapping[Layer, Layer]) -> None:
        self._replacements = {id(old): new for old, new in replacements.items()}
        self._memo: dict[int, object] = {}
        self._keep_alive: list[object] = []  # Prevents reuse of the ids in `_memo`.
        self._parent_layers: list[Layer] = []
        # torch modules also reference the variables' underlying tensors.
        self._variables_by_tensor_id = {id(item.value): item for item in model.variables}

    def copy[T](self, item: T) -> T:
        if id(item) in self._replacements and self._parent_layers:
            raise ValueError(
                f"Layer {cast(Layer, item).name!r} is held by the subclassed "
                f"{self._parent_layers[-1].name!r}, which cannot be rebuilt. Make it one of the "
                "last layers of a Sequential or Functional model, as in `Sequential([Input(...), "
                "encoder, CentroidLayer(...), NearestCentroid()])`. Or reserve unused classes in "
                "`num_classes`, and populate them with `add_examples`."
            )
        if id(item) in self._replacements:
            return self._replacements[id(item)]
        if id(item) not in self._memo:
            self._memoize(item, self._copy_by_type(item))
        return cast(T, self._memo[id(item)])

    def _memoize[T](self, source: object, clone: T) -> T:
        self._keep_alive.append(source)
        self._memo[id(source)] = clone
        return clone

    def _copy_by_type(self, item: object) -> object:
        type_names = {base.__name__ for base in type(item).__mro__}
        if isinstance(item, keras.Variable):
            return self._copy_variable(item)
        if id(item) in self._variables_by_tensor_id:
            return self.copy(self._variables_by_tensor_id[id(item)]).value
        if isinstance(item, CentroidLayer):
            clone = item.copy()
            for old, new in zip(item.variables, clone.variables, strict=True):
                self._memoize(old, new)
            return clone
        if isinstance(item, NearestCentroid):
            return NearestCentroid.from_config(item.get_config())
        if isinstance(item, CorelModel):
            return CorelModel(self.copy(item.model), item.centroids, item.rivals)
        if isinstance(item, keras.Sequential) or is_graph_model(item):
            return self._copy_graph(item)
        if isinstance(item, _STATEFUL_TYPES) or type_names & _TRACKER_TYPE_NAMES:
            return self._copy_object(item)
        if isinstance(item, list | tuple | set | dict):
            return self._copy_container(item)
        if isinstance(item, types.MethodType):
            return types.MethodType(item.__func__, self.copy(item.__self__))
        if isinstance(item, types.FunctionType) and _references_weights(item):
            return self._copy_function(item)
        if isinstance(item, functools.partial) and _references_weights(item):
            function = self._copy_captured(item.func)
            arguments = map(self._copy_captured, item.args)
            return functools.partial(function, *arguments, **self._copy_captured(item.keywords))
        if type_names & {"TensorBase", "ResourceVariable"}:  # For example, a torch module's buffer.
            tensor = cast(Tensor, item)
            return copy.deepcopy(tensor if getattr(tensor, "is_leaf", True) else tensor.detach())
        return item

    def _copy_variable(self, source: keras.Variable) -> keras.Variable:
        value = np.array(source.numpy())
        clone = keras.Variable(
            value, None, source.dtype, source.trainable, True, source.aggregation, name=source.name
        )
        vars(clone).update({k: v for k, v in vars(source).items() if v is not source.value})
        return clone

    def _copy_graph(self, source: keras.Model) -> keras.Model:
        """Rebuild the graph of `source` from clones of its layers."""

        def copy_input(x: keras.KerasTensor) -> keras.KerasTensor:
            options = {"sparse": x.sparse, "ragged": x.ragged, "name": x.name}
            return keras.Input(batch_shape=x.shape, dtype=x.dtype, **options)

        # Skip a subclass's `__init__`, which would create new layers.
        model_class = type(source)
        clone = self._memoize(source, source.__new__(model_class))
        if isinstance(source, keras.Sequential):
            inputs = [copy_input(source.inputs[0])] if is_graph_model(source) else []
            layers = [*inputs, *map(self.copy, source.layers)]
            keras.Sequential.__init__(clone, layers, name=source.name)
        else:
            # `clone_model` compiles the clone of a compiled model.
            uncompiled = keras.Model(source.input, source.output)
            inputs = tree.map_structure(copy_input, source.input)
            graph = keras.models.clone_model(
                uncompiled, input_tensors=inputs, clone_function=self.copy
            )
            type(uncompiled).__init__(clone, graph.input, graph.output, name=source.name)
        clone.dtype_policy = source.dtype_policy
        if model_class.__module__.partition(".")[0] != "keras":  # For example, a backbone.
            for name, value in _get_attributes(source).items():
                if name not in vars(clone) or name.endswith("_config"):
                    setattr(clone, name, self.copy(value))
        return clone

    def _copy_object(self, source: object) -> object:
        clone = self._memoize(source, object.__new__(type(source)))
        if isinstance(source, Layer):
            self._parent_layers.append(source)
        for name, value in _get_attributes(source).items():
            object.__setattr__(clone, name, self.copy(value))
        self._parent_layers = [layer for layer in self._parent_layers if layer is not source]
        return clone

    def _copy_container(self, source: list | tuple | set | dict) -> object:
        """Copy the items before the attributes, so that a Keras container does not track them."""
        if isinstance(source, tuple):
            items = [self.copy(item) for item in source]
            if all(new is old for new, old in zip(items, source, strict=True)):
                return source
            return type(source)(*items) if hasattr(source, "_fields") else type(source)(items)
        if type(source).__module__.startswith("tensorflow"):  # Wraps a built-in container.
            return self.copy(dict(source) if isinstance(source, dict) else list(source))
        clone = self._memoize(source, type(source)())
        if isinstance(source, dict) and isinstance(clone, dict):
            clone.update({self.copy(key): self.copy(value) for key, value in source.items()})
        elif isinstance(clone, set):  # Keras stores the ids of tracked objects in sets.
            clone.update(id(self._memo[x]) if x in self._memo else self.copy(x) for x in source)
        elif isinstance(clone, list):  # Drop graph nodes: the clone is not in a graph yet.
            clone.extend(self.copy(item) for item in source if type(item).__name__ != "Node")
        for name, value in getattr(source, "__dict__", {}).items():
            setattr(clone, name, self.copy(value))
        return clone

    def _copy_function(self, source: types.FunctionType) -> types.FunctionType:
        cells = tuple(types.CellType() for _ in source.__closure__ or ())
        clone = types.FunctionType(source.__code__, source.__globals__, closure=cells)
        self._memoize(source, clone)
        for name in ("__name__", "__qualname__", "__defaults__", "__kwdefaults__"):
            setattr(clone, name, self._copy_captured(getattr(source, name)))
        vars(clone).update(self._copy_captured(vars(source)))
        for cell, source_cell in zip(cells, source.__closure__ or (), strict=True):
            if source_cell != types.CellType():  # Not empty.
                cell.cell_contents = self._copy_captured(source_cell.cell_contents)
        return clone

    def _copy_captured[T](self, value: T) -> T:
        """Copy a function's captured `value` only if it references a layer or variable."""
        return self.copy(value) if _references_weights(value) else value


def _references_weights(item: object) -> bool:
    """Return whether `item` is a layer or variable, or a function or container that has one."""
    visited_ids = set()
    stack = [item]
    while stack:
        item = stack.pop()
        if isinstance(item, Layer | keras.Variable):
            return True
        if id(item) in visited_ids:
            continue
        visited_ids.add(id(item))
        if isinstance(item, list | tuple | dict):
            stack += item.values() if isinstance(item, dict) else item
        elif isinstance(item, types.MethodType):
            stack.append(item.__self__)
        elif isinstance(item, functools.partial):
            stack += [item.func, item.args, item.keywords]
        elif isinstance(item, types.FunctionType):
            cells = (cell for cell in item.__closure__ or () if cell != types.CellType())
            stack += [item.__defaults__, item.__kwdefaults__, *(x.cell_contents for x in cells)]
    return False


def _get_attributes(item: object) -> dict[str, object]:
    """Return the attributes of `item`, without a model's compiled functions or training state."""
    state = {name: getattr(item, name) for name in getattr(type(item), "__slots__", ())}
    state |= getattr(item, "__dict__", {})
    if not isinstance(item, keras.Model):
        return state
    state = {name: value for name, value in state.items() if not name.startswith("_corel")}
    return state | dict.fromkeys(state.keys() & _TRAINING_FIELDS) | {"compiled": False}
