"""Building, reading, editing, saving and loading the state of a centroid layer."""

import functools
import math
from collections.abc import Mapping, Sequence

import keras
import numpy as np
from keras import ops
from keras.initializers import Constant

from keras_corel.layers import legacy_state, wiring
from keras_corel.layers.decision_rule import DecisionRule
from keras_corel.layers.variables import ObservedVariable, VariableProxy, VariableStore
from keras_corel.ops.similarity import ABSENT_SCORE, compute_absence_bias
from keras_corel.similarities.base import Similarity, State, VariableSpec

MAX_STATE_VALUES = 2**29  # 2 GiB of float32; `kernel` can use the same amount.


class CentroidState(keras.layers.Layer):
    """Base class of `CentroidLayer`, which sets these attributes and implements scoring."""

    num_classes: int
    centroids_per_class: int
    similarity: str
    similarity_function: Similarity
    decision_rule: DecisionRule

    def build(self, input_shape: Sequence[int | None]) -> None:
        if len(input_shape) != 2 or not isinstance(input_shape[1], int):
            raise ValueError(
                "CentroidLayer expects one vector per sample, of shape (n, width). Received shape "
                f"{input_shape}. Put a Flatten or pooling layer before it."
            )
        self.width = input_shape[1]
        size = sum(math.prod(spec.shape) for spec in self.variable_specs.values())
        if size > MAX_STATE_VALUES:
            raise ValueError(
                f"{self.num_classes:,} classes of width {self.width:,} need {size:,} values with "
                f"similarity={self.similarity!r}; the limit is {MAX_STATE_VALUES:,}. Narrow the "
                "last layer, lower `centroids_per_class`, or use covariance='shared'."
            )

        def create_variable(
            name: str, shape: tuple[int, ...], initial_value: float
        ) -> keras.Variable:
            if name == "counts":
                return ObservedVariable(shape, name)
            initializer = Constant(initial_value)
            return self.add_weight(shape, initializer, trainable=False, autocast=False, name=name)

        self.state = {
            name: create_variable(name, spec.shape, spec.initial_value)
            for name, spec in self.variable_specs.items()
        }
        if keras.backend.backend() == "jax":
            self.state["counts"].on_read = functools.partial(wiring.signal_predict, self.name)
        # The centroids as a dense layer. Both are derived from the state and are not saved.
        centroid_count = self.num_classes * self.centroids_per_class
        self.kernel = create_variable(
            "kernel", (self.similarity_function.get_kernel_width(self.width), centroid_count), 0
        )
        self.bias = create_variable("bias", (centroid_count,), ABSENT_SCORE)

    @property
    def variable_specs(self) -> dict[str, VariableSpec]:
        """Variable specs in saved order. A change needs a new `FORMAT_VERSION` and a migration."""
        specs = {
            "centroids": VariableSpec((self.num_classes, self.width), True),
            "counts": VariableSpec((self.num_classes,), True),
        }
        if self.centroids_per_class > 1:
            shape = (self.num_classes, self.centroids_per_class)
            specs |= {
                "modes": VariableSpec((*shape, self.width), True),
                "mode_counts": VariableSpec(shape, True),
            }
        return specs | self.similarity_function.get_variable_specs(self.width)

    def update_kernel(self) -> None:
        """Recompute `kernel` and `bias`. Must be called after every state change."""
        points, counts = (self.state[name] for name in self.scored_variable_names)
        kernel, bias = self.similarity_function.compute_stored_kernel(
            self.state, ops.reshape(points, (-1, self.width))
        )
        self.kernel.assign(kernel)
        self.bias.assign(bias + compute_absence_bias(ops.reshape(counts, (-1,))))

    @property
    def scored_variable_names(self) -> tuple[str, str]:
        return ("modes", "mode_counts") if "modes" in self.state else ("centroids", "counts")

    @property
    def has_centroids(self) -> bool:
        return "state" in vars(self) and self.state["counts"].is_set

    @property
    def has_centroid_mask(self) -> np.ndarray:
        """Mask of classes that have a centroid. Of merged classes, only the target is set."""
        if not self.has_centroids:
            return np.zeros(self.num_classes, bool)
        return self.decision_rule.merges.sum_members(self.state["counts"].numpy()) > 0

    def require_centroids(self) -> None:
        if not self.has_centroids:
            raise ValueError(
                f"Layer {self.name!r} has no centroids yet. Pass `callbacks=[CentroidUpdate()]` to "
                "`fit`, or call `update_centroids(model, x, y)` first."
            )

    def get_state(self) -> State:
        """A writable copy of the state, by name."""
        return {name: self.read_variable(name) for name in self.state}

    def read_variable(self, name: str) -> np.ndarray:
        """A writable copy of one state array."""
        return np.require(ops.convert_to_numpy(self.state[name]), requirements=["W", "O"])

    def get_shared_state(self) -> State:
        """The state that is not per class, whose size is independent of `num_classes`."""
        shared = (name for name, spec in self.variable_specs.items() if not spec.per_class)
        return {name: self.state[name].numpy() for name in shared}

    def reset_columns(self, state: State, columns: np.ndarray) -> None:
        """Reset `columns` of `state` to their initial values."""
        for name, spec in self.variable_specs.items():
            if spec.per_class:
                state[name][columns] = spec.initial_value
        self.similarity_function.clear_sub_centroids(state, columns)

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, variable in self.state.items():
            variable.assign(np.asarray(state[name], "float32"))
        self.update_kernel()

    def _assign_user_value(self, name: str, value: np.ndarray) -> None:
        """Handle a user's `assign`. An empty class that receives a centroid gets a count of 1."""
        if self.similarity_function.is_solved:
            raise ValueError(
                f"With similarity={self.similarity!r}, `{name}` must match the second moment and "
                "cannot be assigned. Use `update_centroids` or `add_examples`."
            )
        centroids_name, counts_name = self.scored_variable_names
        if name not in (centroids_name, counts_name):
            raise ValueError(
                f"With `centroids_per_class` > 1, assign to `{centroids_name}` instead."
            )
        self.state[name].assign(value)
        state = self.get_state()
        if name == centroids_name:
            state[counts_name][(state[counts_name] == 0) & value.any(axis=-1)] = 1
        state["counts"] = state[counts_name].reshape(self.num_classes, -1).sum(axis=1)
        self.similarity_function.clear_sub_centroids(state, np.arange(self.num_classes))
        self.set_state(state)
        self.decision_rule.invalidate()

    def _get_proxy(self, name: str) -> keras.Variable:
        if name not in vars(self).get("state", ()):
            raise AttributeError(f"Layer {self.name!r} has no {name}, or is not built yet.")
        return VariableProxy(self.state[name], functools.partial(self._assign_user_value, name))

    centroids = property(lambda self: self._get_proxy("centroids"))
    counts = property(lambda self: self._get_proxy("counts"))
    modes = property(lambda self: self._get_proxy("modes"))
    mode_counts = property(lambda self: self._get_proxy("mode_counts"))

    def _set_padded(self, values: State) -> None:
        """Set the state, padding missing or smaller arrays with their initial values."""
        state = {}
        for name, (shape, _, initial_value) in self.variable_specs.items():
            state[name] = np.full(shape, initial_value, "float32")
            if name in values:
                state[name][tuple(map(slice, values[name].shape))] = values[name]
        self.set_state(state)

    def save_own_variables(self, store: VariableStore) -> None:
        for index, variable in enumerate(self.state.values() if self.built else ()):
            store[str(index)] = variable
        self.decision_rule.save(store)

    def load_own_variables(self, store: VariableStore) -> None:
        shapes = (
            {name: entry.shape for name, entry in self.variable_specs.items()} if self.built else {}
        )
        saved = [store[str(index)] for index in range(sum(map(str.isdigit, store.keys())))]
        shapes = legacy_state.get_expected_parts(shapes, len(saved))
        if [entry.shape for entry in saved] != list(shapes.values()):
            raise ValueError(
                f"Layer {self.name!r} expects saved state of the shapes {shapes}. Received "
                f"{[entry.shape for entry in saved]}. Build the model as it was when saved."
            )
        if saved:
            self._set_padded(
                {name: np.asarray(array) for name, array in zip(shapes, saved, strict=True)}
            )
        self.decision_rule.load(store)
