"""Trains a copy of a pretrained encoder against centroids."""

import math
import warnings

import keras
import numpy as np
from keras import tree

from keras_corel.backend.seeding import seed_layer_creation
from keras_corel.callbacks.centroid_update import InternalCentroidUpdate
from keras_corel.callbacks.fit_monitor import FitMonitor
from keras_corel.checks import check_count
from keras_corel.data.batch_datasets import to_keras_input
from keras_corel.data.batches import Batch, slice_batch
from keras_corel.data.sampling import reweight_to_class_sizes
from keras_corel.encoders.network_training import make_training_head
from keras_corel.encoders.pretrained import PretrainedEncoder
from keras_corel.engine.introspection import iterate_layers
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.layers.nearest_centroid import NearestCentroid
from keras_corel.losses import CorelLoss
from keras_corel.models.copying import copy_model
from keras_corel.ops.grouping import select_per_class
from keras_corel.preprocessing.pretrained import clone_inputs
from keras_corel.type_aliases import ArrayTree

_BATCH_SIZE = 32
_DEFAULT_EPOCHS = 4
_MIN_STEPS = 40
_CENTROID_SAMPLE_COUNT = 2048  # For each centroid update between epochs.
_MIN_CENTROID_SAMPLES_PER_CLASS = 8
_BATCHES_PER_BUCKET = 16  # Sorting more batches by length would mix the classes less.
# For up to a million parameters. It falls to 2.5e-4 for MiniLM, 7e-5 for BERT, and 1.5e-5 for
# DINOv2-small, which diverges after one step at the rate for text.
_MAX_LEARNING_RATE = 3e-3
_MIN_PRETRAINED_PARAMETERS = 10**6
# For a pretrained text encoder. The default inverse temperature would collapse each class to a
# point, and the full weight change would lose features that new texts need.
_INVERSE_TEMPERATURE_FACTOR = 1.7
_WEIGHT_INTERPOLATION = 0.6


class FineTuner:
    """One fine-tuning run. The `x` of its batches holds raw samples."""

    def __init__(
        self,
        pretrained: PretrainedEncoder,
        hardness: float | None,
        epochs: int | None,
        monitor: FitMonitor,
        seed: int,
    ) -> None:
        if pretrained.model is None:
            raise ValueError(
                "`fine_tune=True` needs a preset or a Keras model as `encoder`. Received a "
                "function, which has no weights to train."
            )
        self.pretrained = pretrained
        self.original = pretrained.model
        self.loss = CorelLoss(hardness=hardness)
        self.epochs = None if epochs is None else check_count("epochs", epochs)
        self.monitor = monitor
        self.seed = seed
        self.is_language_model = _is_pretrained(self.original) and not _takes_images(self.original)
        self.rng = np.random.default_rng(seed)

    def fit(
        self, head: CentroidLayer, samples: Batch, validation: Batch | None
    ) -> PretrainedEncoder:
        monitor = self.monitor
        batches = _LengthBucketedBatches(self.pretrained, samples, self.rng)
        epochs = self.epochs or max(_DEFAULT_EPOCHS, min(_MIN_STEPS // len(batches), 10))
        with seed_layer_creation(self.seed):
            encoder = copy_model(self.original)
            model = self._build_model(encoder, head, epochs * len(batches))
        validation_batches = None
        if validation is not None and monitor.reads_logs:
            validation_batches = _LengthBucketedBatches(self.pretrained, validation)
        centroid_batches = _LengthBucketedBatches(self.pretrained, self._subsample(samples))
        monitor.progress_bar.unit = "step"
        monitor.progress_bar.total = epochs * len(batches)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Gradients do not exist")  # For BERT's unused pooler.
            history = model.fit(
                batches,
                epochs=epochs,
                shuffle=False,
                validation_data=validation_batches,
                callbacks=[
                    InternalCentroidUpdate(centroid_batches),
                    monitor.make_progress_callback("on_train_batch_end"),
                    *monitor.callbacks,
                ],
                verbose=monitor.keras_verbose,
            )
        self.epoch_count = len(history.epoch)
        if self.is_language_model:
            for tuned, initial in zip(encoder.weights, self.original.weights, strict=True):
                if tuned.trainable:
                    tuned.assign(initial + _WEIGHT_INTERPOLATION * (tuned - initial))
        return type(self.pretrained)(encoder, self.pretrained.hub_preprocessor)

    def _subsample(self, samples: Batch) -> Batch:
        sizes = np.bincount(samples.labels, samples.weights)
        limit = max(_CENTROID_SAMPLE_COUNT // len(sizes), _MIN_CENTROID_SAMPLES_PER_CLASS)
        indices = select_per_class(samples.labels, self.rng.random(len(samples.labels)), limit)
        return reweight_to_class_sizes(slice_batch(samples, indices), sizes)

    def _build_model(self, encoder: keras.Model, head: CentroidLayer, steps: int) -> keras.Model:
        head = make_training_head(head.copy(built=False))
        inputs = clone_inputs(encoder)
        model = keras.Model(inputs, NearestCentroid()(head(encoder(inputs))))
        _freeze_layers(encoder)
        size = max(encoder.count_params() / _MIN_PRETRAINED_PARAMETERS, 1)
        rate = _MAX_LEARNING_RATE * size ** (-1.7 if _takes_images(encoder) else -0.8)
        warmup_steps = steps // 10 + 1
        schedule = keras.optimizers.schedules.CosineDecay(
            rate / warmup_steps,
            max(steps - warmup_steps, 1),
            warmup_target=rate,
            warmup_steps=warmup_steps,
        )
        loss = self.loss
        if self.is_language_model and loss.hardness is None:
            loss = CorelLoss(
                hardness=_INVERSE_TEMPERATURE_FACTOR * head.decision_rule.inverse_temperature
            )
        model.compile(
            keras.optimizers.Adam(rate if self.monitor.sets_learning_rate else schedule),
            loss,
            metrics=["accuracy"] if self.monitor.reads_logs else None,
            # On TensorFlow, XLA would compile again for each sequence length.
            jit_compile=keras.backend.backend() == "jax",
        )
        return model


def _takes_images(encoder: keras.Model) -> bool:
    return len(encoder.inputs[0].shape) == 4


def _find_layers(encoder: keras.Model, classes: type | tuple[type, ...]) -> list[keras.Layer]:
    return [layer for layer in iterate_layers(encoder) if isinstance(layer, classes)]


def _is_pretrained(encoder: keras.Model) -> bool:
    embedding_size = sum(x.count_params() for x in _find_layers(encoder, keras.layers.Embedding))
    return encoder.count_params() - embedding_size > _MIN_PRETRAINED_PARAMETERS


def _freeze_layers(encoder: keras.Model) -> None:
    """Freezes embeddings, batch statistics and early image layers, where training gains little."""
    if not encoder.trainable_weights:  # Otherwise the user has chosen which layers to train.
        encoder.trainable = True
    if _is_pretrained(encoder):
        for layer in _find_layers(
            encoder, (keras.layers.Embedding, keras.layers.BatchNormalization)
        ):
            layer.trainable = False
        for backbone in encoder.layers if _takes_images(encoder) else ():
            for weight in backbone.trainable_weights[: len(backbone.trainable_weights) * 2 // 3]:
                weight.trainable = False
    if not encoder.trainable_weights:
        raise ValueError("`fine_tune=True` needs an encoder with weights. Received one with none.")


class _LengthBucketedBatches(keras.utils.PyDataset):
    """Loads raw samples of similar length a batch at a time. `rng` reshuffles them each epoch."""

    def __init__(
        self, pretrained: PretrainedEncoder, samples: Batch, rng: np.random.Generator | None = None
    ) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.samples = samples
        self.weights = (samples.weights / samples.weights.mean()).astype("float32")
        self.lengths = pretrained.compute_lengths(samples.x)
        self.rng = rng
        self.on_epoch_end()

    def on_epoch_end(self) -> None:
        rng = self.rng or np.random.default_rng(0)
        steps = math.ceil(len(self.lengths) / _BATCH_SIZE)
        order = rng.permutation(len(self.lengths))
        buckets = np.arange(len(order)) // (_BATCH_SIZE * _BATCHES_PER_BUCKET)
        batches = np.array_split(order[np.lexsort((self.lengths[order], buckets))], steps)
        # Keras infers the variable dimensions from the first two batches.
        max_lengths = np.array([self.lengths[batch].max() for batch in batches])
        extremes = np.argsort(max_lengths, kind="stable")[[-1, 0]].tolist()
        self.batches = [batches[i] for i in dict.fromkeys([*extremes, *rng.permutation(steps)])]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, step: int) -> tuple[ArrayTree, np.ndarray, np.ndarray]:
        indices = self.batches[step]
        loaded = self.pretrained.load_samples(self.samples.x, indices.tolist())
        x = tree.map_structure(to_keras_input, self.pretrained.make_batch(loaded))
        return x, self.samples.labels[indices], self.weights[indices]
