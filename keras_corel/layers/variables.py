"""Keras variables that report reads and assignments to Python code."""

import contextlib
from collections.abc import Callable, Collection
from typing import Protocol

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_corel.backend import call_stack
from keras_corel.type_aliases import Tensor


class VariableStore(Protocol):
    """The `store` that Keras passes to `save_own_variables` and `load_own_variables`."""

    def keys(self) -> Collection[str]: ...

    def __getitem__(self, key: str) -> np.ndarray: ...

    def __setitem__(self, key: str, value: Tensor | np.ndarray) -> None: ...


class ObservedVariable(keras.Variable):
    """A float32 variable whose `is_set` tells, even during tracing, if it is not `unset_value`.

    A traced step cannot raise or branch on a variable's value. Loading and `set_weights` do not
    notify layers, but both call `assign`.
    """

    on_read: Callable[[], None] | None = None
    on_assign: Callable[[np.ndarray], None] | None = None  # Not called for symbolic values.

    def __init__(self, shape: tuple[int, ...], name: str, unset_value: float = 0.0) -> None:
        initializer = keras.initializers.Constant(unset_value)
        super().__init__(
            initializer, shape, "float32", False, False, "only_first_replica", name=name
        )
        self.unset_value = np.float32(unset_value)
        self.is_set = False

    @property
    def value(self) -> Tensor:
        if self.on_read is not None:
            self.on_read()
        return super().value

    def assign(self, value: Tensor | ArrayLike) -> Tensor:
        result = super().assign(value)
        values = None
        # JAX reassigns every variable after each step, too often to copy values to the host.
        if not call_stack.is_called_by("state_sync"):
            # A traced value cannot be read; `is_set` is updated at the next host assignment.
            with contextlib.suppress(TypeError, NotImplementedError):
                values = value if isinstance(value, np.ndarray) else ops.convert_to_numpy(value)
        if values is not None:
            self.is_set = bool((np.asarray(values, "float32") != self.unset_value).any())
            if self.on_assign is not None:
                self.on_assign(np.array(values, "float32"))
        return result


class VariableProxy(keras.Variable):
    """A proxy that reads from `variable` and forwards `assign` to `write`."""

    def __init__(self, variable: keras.Variable, write: Callable[[np.ndarray], None]) -> None:
        self._variable = variable
        self._write = write

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_variable"), name)

    @property
    def value(self) -> Tensor:
        return self._variable.value

    def assign(self, value: Tensor | ArrayLike) -> Tensor:
        self._write(np.array(ops.convert_to_numpy(value), "float32"))
        return self.value
