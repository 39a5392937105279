"""Makes Keras retrace a model's step functions when an assumed condition changes."""

import weakref

import keras

from keras_corel.backend import call_stack


class TraceRegistry:
    """The conditions that each traced step assumed, for every model that calls one layer.

    A traced step omits no-op work, such as adding all-zero offsets.
    """

    def __init__(self) -> None:
        self._assumed: weakref.WeakKeyDictionary[keras.Model, dict[str, set[str]]]
        self._assumed = weakref.WeakKeyDictionary()

    def record(self, conditions: set[str]) -> None:
        """Record that the step being traced, if any, depends on `conditions`."""
        running = call_stack.get_running_step() if keras.backend.backend() != "torch" else None
        if running is not None:
            model, step = running
            self._assumed.setdefault(model, {}).setdefault(step, set()).update(conditions)

    def invalidate_stale(self, conditions: set[str]) -> None:
        """Discard each step that depends on a condition that is not in `conditions`."""
        for model, steps in list(self._assumed.items()):
            for step in [step for step, assumed in steps.items() if not assumed <= conditions]:
                del steps[step]
                if step == "predict" or call_stack.find_fit_call(model) is None:
                    setattr(model, f"{step}_function", None)
                else:  # A running `fit` will not rebuild the function itself.
                    getattr(model, f"make_{step}_function")(force=True)
