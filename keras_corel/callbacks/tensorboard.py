"""The callback that logs centroid metrics and figures to TensorBoard."""

import copy
import os
import posixpath
import time
from typing import TYPE_CHECKING, Literal

import keras
import numpy as np
from sklearn.preprocessing import normalize

from keras_corel import plots
from keras_corel.backend import call_stack
from keras_corel.callbacks.centroid_update import CentroidUpdate, Logs
from keras_corel.callbacks.event_log import EventLog, find_unused_directory
from keras_corel.callbacks.sample_monitor import SampleMonitor, make_loss_gradient
from keras_corel.checks import check_count
from keras_corel.data.datasets import is_dataset
from keras_corel.data.sampling import ReservoirSampler
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.introspection import iterate_layers
from keras_corel.engine.network import find_network
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.type_aliases import FilePath, InputData

if TYPE_CHECKING:
    from keras_tuner.engine.trial import Trial

_MAX_PLOTTED_CLASSES = 160
_MAX_PROJECTOR_CENTROIDS = 2000
_MAX_SNAPSHOTS = 64
_SPLITS = ("train", "validation")


class CorelTensorBoard(keras.callbacks.Callback):
    """Logs distances, F1, gradient norm, centroid velocity, figures and projector embeddings.

    It reads its samples from the `fit` call, and writes the runs `train` and `validation`. In a
    keras-tuner search it writes one directory per trial and populates the HParams table.

    Args:
        log_dir: The directory for `tensorboard --logdir`. It may be remote, as in Keras.
        picture_freq: The plotting interval in epochs. The last epoch is also plotted. `"auto"`
            limits plotting to 5% of the run time. 0 disables figures and the projector.
        sample_size: The number of samples to evaluate per split.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        A callback for `fit`. After training, `centroid_history` holds up to 64 evenly spaced
        snapshots of the plotted classes' centroids, for `plots.centroid_paths`.

    Examples:
        >>> callback = kc.CorelTensorBoard("logs", picture_freq=0)
        >>> _ = model.fit(x, y, epochs=2, callbacks=[kc.CentroidUpdate(), callback], verbose=0)
        >>> len(callback.centroid_history)
        3
    """

    def __init__(
        self,
        log_dir: FilePath,
        picture_freq: int | Literal["auto"] = "auto",
        sample_size: int = 1000,
        layer: str | None = None,
    ) -> None:
        super().__init__()
        self.log_dir = log_dir  # Not converted to Path, which collapses the "//" of a URL.
        if picture_freq != "auto":
            check_count("picture_freq", picture_freq, minimum=0)
        self.picture_freq = picture_freq
        self.layer = layer
        self.sample_size = check_count("sample_size", sample_size, minimum=2)
        self.centroid_history: list[np.ndarray] = []

    def __deepcopy__(self, memo: dict[int, object]) -> CorelTensorBoard:
        return copy.copy(self)  # `on_train_begin` resets all state, so a shallow copy suffices.

    def on_train_begin(self, logs: Logs = None) -> None:
        call = call_stack.find_fit_call(self.model)
        if call is None:
            raise ValueError(
                "CorelTensorBoard reads its data from `model.fit`. Pass it in `callbacks`."
            )
        trial = next((other.trial for other in call.callbacks if hasattr(other, "trial")), None)
        directory = os.fspath(self.log_dir) if trial is None else self._start_trial(trial)
        self._event_logs = {split: EventLog(posixpath.join(directory, split)) for split in _SPLITS}
        self._samplers: dict[str, ReservoirSampler] = {}
        self._monitors: dict[str, SampleMonitor] = {}
        self._last_centroids = np.empty(0)
        self._present = np.empty(0)
        self.centroid_history = []
        self._snapshot_interval = 1
        self._epoch: int | None = None
        self._last_plot_epoch = -1
        self._next_plot_time = time.perf_counter() + 60
        if trial is not None and not any(
            isinstance(layer, CentroidLayer) for layer in iterate_layers(self.model)
        ):
            return  # A softmax baseline trial logs only the metrics of `fit`.
        self._network = find_network(self.model, self.layer)
        self._samplers = {"train": self._get_training_sampler(call)}
        validation_data = call.arguments["validation_data"]
        if validation_data is not None:
            x, y = (validation_data, None) if is_dataset(validation_data) else validation_data[:2]
            steps = call.arguments["validation_steps"]
            self._samplers["validation"] = self._make_sampler(x, y, steps)

    def _get_training_sampler(self, call: call_stack.Call) -> ReservoirSampler:
        x = call.arguments["x"]
        # Share CentroidUpdate's pass: another pass over a shuffled dataset changes the batch order.
        if is_dataset(x):
            for callback in call.callbacks:
                if type(callback) is CentroidUpdate and callback.layer == self.layer:
                    callback.sampler = callback.sampler or ReservoirSampler(self.sample_size)
                    return callback.sampler
        return self._make_sampler(x, call.arguments["y"], call.arguments["steps_per_epoch"])

    def _make_sampler(
        self, x: InputData, y: InputData | None, steps: int | None
    ) -> ReservoirSampler:
        adapter = DataAdapter(self._network, x, y, steps=steps if is_dataset(x) else None)
        return adapter.draw_subsample(self.sample_size)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if not self._samplers:
            return
        compute_gradients = make_loss_gradient(self._network)
        for split in list(self._samplers):
            adapter = DataAdapter(self._network, *self._samplers.pop(split).get_samples())
            self._monitors[split] = SampleMonitor(adapter, compute_gradients)
        if self._network.layer.has_centroids:
            self._record_centroids(*self._get_centroids(), epoch=0)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch
        scalars: dict[str, dict[str, float]] = {split: {} for split in self._event_logs}
        for name, value in (logs or {}).items():
            if np.ndim(value) == 0:
                split = "validation" if name.startswith("val_") else "train"
                scalars[split][f"fit/{name.removeprefix('val_')}"] = float(value)
        if self._monitors:
            centroids, present = self._get_centroids()
            for split, monitor in self._monitors.items():
                scalars[split] |= _prefix_tags(monitor.compute_metrics(centroids, present))
            scalars["train"] |= _prefix_tags(self._record_centroids(centroids, present, epoch + 1))
        for split, values in scalars.items():
            if values:
                self._event_logs[split].write_scalars(values, epoch)
        if self.picture_freq == "auto":
            if time.perf_counter() > self._next_plot_time:
                self._write_figures(epoch)
        elif self.picture_freq and (epoch + 1) % self.picture_freq == 0:
            self._write_figures(epoch)

    def on_train_end(self, logs: Logs = None) -> None:
        if self.picture_freq and self._epoch not in (None, self._last_plot_epoch):
            self._write_figures(self._epoch)
        self._monitors = {}
        for event_log in self._event_logs.values():
            event_log.close()

    def _start_trial(self, trial: Trial) -> str:
        """Log the hyperparameters to a new directory, even for a repeated or resumed `trial`."""
        name = f"trial_{trial.trial_id}"
        directory = find_unused_directory(posixpath.join(self.log_dir, name))
        event_log = EventLog(directory)
        event_log.write_hyperparameters(trial.hyperparameters.values, name)
        event_log.close()
        return directory

    def _get_centroids(self) -> tuple[np.ndarray, np.ndarray]:
        layer = self._network.layer
        return np.array(layer.centroids.numpy()), layer.counts.numpy() > 0

    def _record_centroids(
        self, centroids: np.ndarray, present: np.ndarray, epoch: int
    ) -> dict[str, float]:
        """Store `centroids`, and return their mean displacement since the last call (Fig. 7)."""
        metrics = {}
        if self.centroid_history:
            displacements = normalize(centroids[present]) - normalize(self._last_centroids[present])
            metrics["centroid_velocity"] = float(np.linalg.norm(displacements, axis=1).mean())
        else:
            self._plotted_classes = np.flatnonzero(present)[:_MAX_PLOTTED_CLASSES]
        self._last_centroids = centroids
        self._present = present
        if epoch % self._snapshot_interval == 0:
            self.centroid_history.append(centroids[self._plotted_classes])
        if len(self.centroid_history) > _MAX_SNAPSHOTS:
            self.centroid_history = self.centroid_history[::2]
            self._snapshot_interval *= 2
        return metrics

    def _write_figures(self, epoch: int) -> None:
        if not self._monitors:
            return
        start_time = time.perf_counter()
        centroids = self._last_centroids[self._plotted_classes]
        names = self._get_class_names(self._plotted_classes)
        history = self.centroid_history
        if not np.array_equal(history[-1], centroids):
            history = [*history, centroids]
        figures = {
            split: monitor.make_figures(self._plotted_classes, centroids, names)
            for split, monitor in self._monitors.items()
        }
        figures["train"] |= {
            "centroid_paths_tsne": plots.centroid_paths(history, "tsne", names),
            "centroid_paths_pca": plots.centroid_paths(history, "pca", names),
            "class_similarity": plots.class_similarity(centroids, names),
        }
        classes = np.flatnonzero(self._present)[:_MAX_PROJECTOR_CENTROIDS]
        for split, monitor in self._monitors.items():
            self._event_logs[split].write_figures(_prefix_tags(figures[split]), epoch)
            features, labels, _ = monitor.encoded
            self._event_logs[split].write_embedding(
                np.concatenate([self._last_centroids[classes], features]),
                self._get_class_names(np.concatenate([classes, labels])),
                ["centroid"] * len(classes) + ["sample"] * len(labels),
            )
        self._last_plot_epoch = epoch
        self._next_plot_time = start_time + 20 * (time.perf_counter() - start_time)

    def _get_class_names(self, labels: np.ndarray) -> list[str]:
        return [str(label) for label in self._network.classes.decode_labels(labels)]


def _prefix_tags[T](values: dict[str, T]) -> dict[str, T]:
    """Prefix each tag, to avoid collisions with those of `keras.callbacks.TensorBoard`."""
    return {f"corel/{name}": value for name, value in values.items()}
