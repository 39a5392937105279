"""Finds the running Keras call, such as `fit`, by stack inspection.

Keras does not expose the training data, the validation data or the running method to layers and
callbacks. No other module inspects the stack.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import keras

from keras_corel.type_aliases import Config

_STEP_BY_METHOD = {"fit": "train", "evaluate": "test", "predict": "predict"}
_STEP_BY_METHOD |= {f"{step}_on_batch": step for step in _STEP_BY_METHOD.values()}


class Call(NamedTuple):
    """A running `fit`, `evaluate` or `predict`. Any `validation_split` is already applied."""

    name: str
    model: keras.Model
    arguments: Config

    @property
    def callbacks(self) -> list[keras.callbacks.Callback]:
        return getattr(self.arguments["callbacks"], "callbacks", [])


def is_method_running(*methods: str) -> bool:
    """Return whether any of the Keras model `methods` is on the stack."""
    return any(_iterate_frames(methods))


def is_called_by(function_name: str) -> bool:
    """Return whether the calling function was called directly by `function_name`."""
    return sys._getframe(2).f_code.co_name == function_name


def get_running_step() -> tuple[keras.Model, str] | None:
    """Return `(model, step)` for the running or traced "train", "test" or "predict" step."""
    frame = next(_iterate_frames(tuple(_STEP_BY_METHOD)), None)
    if frame is None:
        return None
    return frame.f_locals["self"], _STEP_BY_METHOD[frame.f_code.co_name]


def find_innermost_call() -> Call | None:
    """Return the innermost `fit`, `evaluate` or `predict` call of any model."""
    return next(_iterate_calls("fit", "evaluate", "predict"), None)


def find_fit_call(model: keras.Model) -> Call | None:
    """Return the running `fit` call of `model`, or None in a custom training loop."""
    return next((call for call in _iterate_calls("fit") if call.model is model), None)


def _iterate_calls(*methods: str) -> Iterator[Call]:
    for frame in _iterate_frames(methods):
        arguments = dict(frame.f_locals)
        if "epoch_iterator" in arguments:  # Keras's implementation, not a subclass override.
            yield Call(frame.f_code.co_name, arguments["self"], arguments)


def _iterate_frames(methods: tuple[str, ...]) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in methods and isinstance(frame.f_locals.get("self"), keras.Model):
            yield frame
        frame = frame.f_back


def is_checkpoint_callback(callback: keras.callbacks.Callback) -> bool:
    """Return whether `callback` is a Keras or keras-tuner checkpoint callback."""
    type_names = {base.__name__ for base in type(callback).__mro__}
    return bool(type_names & {"ModelCheckpoint", "OrbaxCheckpoint", "SaveBestEpoch"})
