"""The user's callbacks and the progress bar of one estimator `fit`."""

from collections.abc import Sequence

import keras
from tqdm import tqdm

from keras_corel.callbacks.centroid_update import CentroidUpdate

PROGRESS_DELAY_SECONDS = 8
_LEARNING_RATE_CALLBACKS = (
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.LearningRateScheduler,
)

type Callbacks = Sequence[keras.callbacks.Callback] | None


def make_progress_bar(description: str, unit: str, enabled: bool) -> tqdm:
    """A bar that appears only once the work has run for several seconds."""
    return tqdm(
        desc=description,
        total=0,
        unit=unit,
        leave=False,
        position=0,
        disable=not enabled,
        delay=PROGRESS_DELAY_SECONDS,
    )


class FitMonitor:
    def __init__(self, callbacks: Callbacks, verbose: int | str) -> None:
        if isinstance(callbacks, keras.callbacks.Callback):
            callbacks = [callbacks]
        self.callbacks = list(callbacks or ())
        for callback in self.callbacks:
            if isinstance(callback, CentroidUpdate):
                raise ValueError(
                    "The estimator sets the centroids. Remove CentroidUpdate from `callbacks`."
                )
            if not isinstance(callback, keras.callbacks.Callback):
                raise TypeError(f"`callbacks` must be Keras callbacks. Received: {callback!r}")
        self.sets_learning_rate = self.has_callback(_LEARNING_RATE_CALLBACKS)
        self.keras_verbose = 0 if verbose == "auto" else verbose
        self.reads_logs = bool(self.callbacks or self.keras_verbose)
        self.progress_bar = make_progress_bar("Training", "epoch", verbose == "auto")

    def has_callback(self, classes: type | tuple[type, ...]) -> bool:
        return any(isinstance(callback, classes) for callback in self.callbacks)

    def make_progress_callback(self, event: str = "on_epoch_end") -> keras.callbacks.Callback:
        return keras.callbacks.LambdaCallback(
            **{event: lambda *_, **__: self.progress_bar.update()}
        )
