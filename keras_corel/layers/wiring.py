"""Hooks for accessing a centroid layer inside a user-built model."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import keras

from keras_corel.backend import call_stack
from keras_corel.layers.decision_rule import DecisionRule
from keras_corel.type_aliases import Tensor

_capture: ContextVar[tuple[object, list[Tensor]] | None] = ContextVar("capture", default=None)


@contextlib.contextmanager
def capture_inputs(layer: object) -> Iterator[list[Tensor]]:
    """Within this context, `layer` appends its inputs to the yielded list and skips scoring."""
    captured: list[Tensor] = []
    token = _capture.set((layer, captured))
    try:
        yield captured
    finally:
        _capture.reset(token)


def record_inputs(layer: object, inputs: Tensor) -> bool:
    """Record `inputs` if `layer` is being captured, and return whether it is."""
    capture = _capture.get()
    if capture is None or capture[0] is not layer:
        return False
    capture[1].append(inputs)
    return True


def is_capturing() -> bool:
    """Whether the model is being run only for its representations."""
    return _capture.get() is not None


class Origin(NamedTuple):
    """A tensor's decision rule, and whether the tensor holds probabilities or scores."""

    decision_rule: DecisionRule | None
    probabilities: bool = False
    score_in_distribution: Callable[[Tensor], Tensor] | None = None  # Takes the class scores.


_origins: dict[int, Origin] = {}


def attach_origin(tensor: Tensor, origin: Origin) -> Tensor:
    """Attach `origin` to `tensor` for its lifetime. JAX tensors do not accept attributes.

    Keras passes only the tensor to a head or a loss, and both need the layer's decision rule.
    """
    if hasattr(tensor, "op"):  # An `_origins` entry would keep the TensorFlow graph alive.
        tensor._corel_origin = origin
    else:
        _origins[id(tensor)] = origin
        weakref.finalize(tensor, _origins.pop, id(tensor), None)
    return tensor


def get_origin(tensor: Tensor) -> Origin:
    return getattr(tensor, "_corel_origin", None) or _origins.get(id(tensor), Origin(None))


# Called with the layer's name. The checks register themselves, to avoid an import cycle.
start_checks: list[Callable[[str], None]] = []


def signal_start(layer_name: str) -> None:
    for check in start_checks:
        check(layer_name)


def signal_predict(layer_name: str) -> None:
    """Run the start checks on a variable read, which JAX's `predict` does before purging them.

    An error raised inside the traced step would leave the model without weights.
    """
    if call_stack.is_method_running("predict"):
        signal_start(layer_name)


class StartSignal(keras.metrics.Metric):
    """A no-op metric that runs the start checks when Keras resets it for an epoch or evaluation.

    This is the only hook that a layer has in a `fit` without callbacks. It runs before any weight
    update, even if an earlier `fit` compiled the step.
    """

    def __init__(self, layer_name: str) -> None:
        super().__init__(name=f"{layer_name}_checks")
        self.layer_name = layer_name

    def reset_state(self) -> None:
        signal_start(self.layer_name)

    def update_state(self, *args: object, **kwargs: object) -> None:
        pass

    def result(self) -> dict[str, Tensor]:
        return {}
