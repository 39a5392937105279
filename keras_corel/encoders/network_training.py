"""Trains a network against centroids, to serve as an estimator's encoder."""

import math
from typing import NamedTuple

import keras
import numpy as np

from keras_corel.backend.seeding import seed_layer_creation
from keras_corel.callbacks.centroid_update import InternalCentroidUpdate
from keras_corel.callbacks.fit_monitor import FitMonitor
from keras_corel.data.batch_datasets import PlannedBatches, SequentialBatches
from keras_corel.data.batches import Batch
from keras_corel.data.splitting import SMALL_DATASET_SIZE
from keras_corel.encoders.fitters import (
    LEARNED_FEATURE_COUNT,
    EncoderFitter,
    build_feature_map,
    select_probes,
)
from keras_corel.engine.introspection import iterate_layers
from keras_corel.engine.network import find_network
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.layers.keep_input import KeepInput
from keras_corel.layers.nearest_centroid import NearestCentroid
from keras_corel.losses import CorelLoss
from keras_corel.models.compiling import make_warmup_cosine_schedule

_LEARNING_RATE = 3e-3
_WARM_START_LEARNING_RATE = 2e-3
_WARM_START_STEP_FRACTION = 0.2
_EARLY_STOPPING_PATIENCE = 15
_MIN_STEPS_FOR_XLA = 800
_MIN_STEPS_PER_EPOCH = 25  # An epoch has fixed costs, so a short one repeats its samples.


class Schedule(NamedTuple):
    epochs: int
    steps_per_epoch: int
    batch_size: int
    learning_rate: float = _LEARNING_RATE


def choose_schedule(sample_count: int, is_wide: bool, epochs: int | None) -> Schedule:
    """Enough steps to learn from few samples, and a bounded number of passes over many."""
    batch_size = min(sample_count, 128 if sample_count < 10_000 or is_wide else 256)
    steps = math.ceil(sample_count / batch_size)
    if epochs is not None:
        return Schedule(epochs, steps, batch_size)
    total_steps = np.clip(steps * (12 if is_wide else 70), 150, max(8000, 5 * steps))
    steps = max(steps, _MIN_STEPS_PER_EPOCH)
    return Schedule(math.ceil(total_steps / steps), steps, batch_size)


def choose_warm_start_schedule(sample_count: int, is_wide: bool, steps: int | None) -> Schedule:
    """`steps` in all, or by default a fraction of a full schedule."""
    full = choose_schedule(sample_count, is_wide, None)
    if steps is None:
        steps = math.ceil(_WARM_START_STEP_FRACTION * full.epochs * full.steps_per_epoch)
    epochs = math.ceil(steps / full.steps_per_epoch)
    return Schedule(epochs, math.ceil(steps / epochs), full.batch_size, _WARM_START_LEARNING_RATE)


def make_training_head(head: CentroidLayer) -> CentroidLayer:
    """The layer to train an encoder against. The discriminant similarity trains it poorly."""
    if not head.similarity_function.is_solved:
        return head
    priors = head.decision_rule.priors
    return CentroidLayer(head.num_classes, class_names=head.class_names, priors=priors)


class NetworkFitter(EncoderFitter):
    """Trains `layers`, from the same initial weights on every call of `fit`."""

    def __init__(
        self,
        layers: list[keras.Layer],
        head: CentroidLayer,
        schedule: Schedule,
        monitor: FitMonitor,
        seed: int,
        *,
        input_width: int,
        hardness: float | None,
        supports_xla: bool,
    ) -> None:
        self.layers = layers
        self.schedule = schedule
        self.monitor = monitor
        self.seed = seed
        self.use_kernel = head.similarity_function.is_solved
        self.rng = np.random.default_rng(seed)
        with seed_layer_creation(seed):
            inputs = keras.Input((input_width,))
            self.model = keras.Sequential(
                [inputs, *layers, make_training_head(head), NearestCentroid()]
            )
        self._compile(hardness, supports_xla)
        variables = [*self.model.weights, *self.model.optimizer.variables]
        self._initial_values = [(variable, np.array(variable.numpy())) for variable in variables]
        self._is_first_run = True

    def fit(self, samples: Batch, validation: Batch | None) -> list[keras.Layer]:
        if self.model.trainable_weights:
            self._train(samples, validation)
        if not self.use_kernel:
            return self.layers
        vectors = find_network(self.model).encode(select_probes(samples.x))
        return [*self.layers, build_feature_map(vectors, LEARNED_FEATURE_COUNT, self.seed)]

    def _compile(self, hardness: float | None, supports_xla: bool) -> None:
        if hardness is None:
            # Training changes only the learned share of each cosine, so scale the logits up.
            shares = [x.share for x in iterate_layers(self.model) if isinstance(x, KeepInput)]
            default = find_network(self.model).layer.decision_rule.inverse_temperature
            hardness = min(default / (1 - max(shares, default=0)), default + 11)
        epochs, steps_per_epoch, _, learning_rate = self.schedule
        total_steps = epochs * steps_per_epoch
        is_long = total_steps >= _MIN_STEPS_FOR_XLA and keras.backend.backend() != "torch"
        self.model.compile(
            keras.optimizers.Adam(
                learning_rate
                if self.monitor.sets_learning_rate
                else make_warmup_cosine_schedule(learning_rate, total_steps)
            ),
            CorelLoss(hardness=hardness),
            metrics=["accuracy"] if self.monitor.reads_logs else None,
            jit_compile=True if is_long and supports_xla else "auto",
            steps_per_execution=32 if is_long else 1,
        )
        self.model.optimizer.build(self.model.trainable_variables)

    def _train(self, samples: Batch, validation: Batch | None) -> None:
        for variable, value in self._initial_values:
            variable.assign(value)
        monitor = self.monitor
        epochs, steps_per_epoch, batch_size, _ = self.schedule
        sample_count = len(samples.labels)
        batches = PlannedBatches(samples.x, steps_per_epoch)
        weights = (samples.weights / samples.weights.mean()).astype("float32")

        def shuffle_samples(*_: object) -> None:
            size = steps_per_epoch * batch_size
            passes = [self.rng.permutation(sample_count) for _ in range(-(-size // sample_count))]
            order = np.concatenate(passes)[:size]
            batches.set_epoch_order(order, samples.labels[order], weights[order])

        shuffle_samples()  # Keras reads a batch before the first epoch starts.
        callbacks = [
            InternalCentroidUpdate(*samples),
            keras.callbacks.LambdaCallback(on_epoch_begin=shuffle_samples),
            monitor.make_progress_callback(),
        ]
        stops_early = validation is not None and sample_count > SMALL_DATASET_SIZE
        if stops_early and not monitor.has_callback(keras.callbacks.EarlyStopping):
            callbacks.append(
                keras.callbacks.EarlyStopping(
                    patience=_EARLY_STOPPING_PATIENCE, restore_best_weights=True
                )
            )
        validation_batches = None
        if validation is not None and (stops_early or monitor.reads_logs):
            validation_batches = SequentialBatches(validation, 1024)
        monitor.progress_bar.total += epochs
        history = self.model.fit(
            batches,
            epochs=epochs,
            shuffle=False,
            validation_data=validation_batches,
            callbacks=[*callbacks, *(monitor.callbacks if self._is_first_run else ())],
            verbose=monitor.keras_verbose,
        )
        self._is_first_run = False
        self.iteration_count = len(history.epoch)
        # A second run would override a callback that stopped the first or set its learning rate.
        self.can_refit = self.iteration_count == epochs and not monitor.sets_learning_rate
