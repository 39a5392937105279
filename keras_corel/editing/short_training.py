"""Fine-tunes a copy of a trained network for a small number of steps."""

from collections.abc import Iterator

import keras
import numpy as np
from keras import tree

from keras_corel.backend.seeding import seed_training_steps
from keras_corel.callbacks.centroid_update import InternalCentroidUpdate, Logs
from keras_corel.data.batch_datasets import PlannedBatches
from keras_corel.data.batches import Batch, count_values_per_sample, slice_batch
from keras_corel.data.classes import ClassIndex
from keras_corel.editing.examples import add_samples
from keras_corel.editing.retraining_data import ClassDistribution
from keras_corel.encoders.dense import WIDE_INPUT_WIDTH
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.introspection import count_outputs
from keras_corel.engine.network import Network, find_network
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.losses import CorelLoss
from keras_corel.models.compiling import compile_like, make_warmup_cosine_schedule
from keras_corel.models.copying import copy_model
from keras_corel.models.corel_model import CorelModel

_BASE_STEPS = 80
_MAX_EXTRA_STEPS = 2000
_STEPS_PER_ERROR = 0.25
_STEPS_PER_ADDED_CLASS_ERROR = 2.5
# Epochs over all samples that the model has had: a fifth of those of training from scratch.
_MAX_EPOCHS = 15
_MAX_WIDE_INPUT_EPOCHS = 2
_FULL_RATE_STEPS = 100  # Longer runs get a lower learning rate, to limit forgetting.
_STEPS_PER_REFRESH = 40
_MAX_REFRESHES = 8
_BATCH_SIZE = 128
_IMAGE_BATCH_SIZE = 32
_MIN_IMAGE_VALUES = 2**14
# Logit adjustment: the prior of a few-shot class is scaled by `relative_count ** _MARGIN_EXPONENT`
# in the loss, so its samples need a larger margin, which generalizes better.
_MARGIN_EXPONENT = 0.75


def check_model(model: keras.Model, steps: int | None) -> None:
    if not model.trainable_weights:
        if steps is not None:
            raise ValueError(
                "The encoder has no trainable weights, and takes no steps. Received: "
                f"{steps=}. Omit `steps`."
            )
    elif not model.compiled or count_outputs(model) != 1:
        raise ValueError(
            "Expected a model with one output, compiled with `loss=CorelLoss()` and an optimizer "
            "with a suitable learning rate. Train any other model with `fit`."
        )


def build_extended_layer(network: Network, classes: ClassIndex, samples: Batch) -> CentroidLayer:
    """The layer that `add_classes` would return, without training."""
    layer = network.layer.copy(classes)
    if (is_new := ~layer.has_centroid_mask[samples.labels]).any():
        new_samples = slice_batch(samples, is_new)
        add_samples(layer, _encode(network, new_samples), np.unique(new_samples.labels))
    return layer


def _encode(network: Network, samples: Batch) -> Iterator[Batch]:
    """Skips label validation, because `samples` may have classes that `network` lacks."""
    return DataAdapter(network, samples.x, labelled=False).with_batch(samples).iterate_encoded()


def choose_step_count(
    network: Network, layer: CentroidLayer, samples: Batch, distribution: ClassDistribution
) -> int:
    """Increases with the errors of `layer`, most for those that involve a large added class."""
    head = find_network(keras.Sequential([layer]))
    predicted = head.compute_top_k(_encode(network, samples), 1, True)[1][:, 0]
    is_added = distribution.is_added & (distribution.relative_counts == 1)
    involves_added = is_added[predicted] | is_added[samples.labels]
    steps = np.where(involves_added, _STEPS_PER_ADDED_CLASS_ERROR, _STEPS_PER_ERROR)
    is_wide = count_values_per_sample(samples.x) >= WIDE_INPUT_WIDTH
    epochs = _MAX_WIDE_INPUT_EPOCHS if is_wide else _MAX_EPOCHS
    max_steps = epochs * distribution.max_counts.sum() / _get_batch_size(samples)
    extra_steps = min(steps[predicted != samples.labels].sum(), max_steps, _MAX_EXTRA_STEPS)
    return _BASE_STEPS + int(extra_steps)


def _get_batch_size(samples: Batch) -> int:
    is_image = count_values_per_sample(samples.x) >= _MIN_IMAGE_VALUES
    return _IMAGE_BATCH_SIZE if is_image else _BATCH_SIZE


def train_copy(
    network: Network,
    classes: ClassIndex,
    samples: Batch,
    relative_counts: np.ndarray,
    steps: int,
    rng: np.random.Generator,
) -> keras.Model:
    """Samples batches by weight. `relative_counts` is below 1 for few-shot classes."""
    seed = int(rng.integers(2**31))
    layer = network.layer.copy(classes)
    layer.decision_rule.invalidate()
    clone = copy_model(network.model, {network.layer: layer})
    find_network(clone, layer.name)  # Connects the clone's heads to the new layer.
    compile_like(clone, network.model, network.classes.count, classes.count)
    if not clone.trainable_weights:
        return clone
    trainer = _compile_for_fine_tuning(clone, steps)
    epochs = min(-(-steps // _STEPS_PER_REFRESH), _MAX_REFRESHES)
    batches = PlannedBatches(samples.x, -(-steps // epochs))
    probabilities = samples.weights / samples.weights.sum()

    def sample_epoch(*_: object) -> None:
        count = batches.steps * _get_batch_size(samples)
        indices = rng.choice(len(probabilities), count, p=probabilities)
        batches.set_epoch_order(indices, samples.labels[indices])

    sample_epoch()  # Keras reads a batch before the first epoch starts.
    weights = samples.weights * relative_counts[samples.labels] ** _MARGIN_EXPONENT
    callbacks = [
        _EpochBeginUpdate(samples.x, samples.labels, weights),
        keras.callbacks.LambdaCallback(on_epoch_begin=sample_epoch),
    ]
    with seed_training_steps(seed):
        trainer.fit(batches, epochs=epochs, shuffle=False, callbacks=callbacks, verbose=0)
    compile_like(clone, network.model, network.classes.count, classes.count)
    return clone


class _EpochBeginUpdate(InternalCentroidUpdate):
    """Skips the final update, which the caller makes from other samples."""

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        pass

    def on_train_end(self, logs: Logs = None) -> None:
        _ = self.model  # On JAX, this property syncs the weights from the training loop.
        self.validated_layer = None


def _compile_for_fine_tuning(model: keras.Model, steps: int) -> keras.Model:
    """Keeps the optimizer type and the loss, with a new schedule from the peak learning rate."""
    if not model.compiled:
        raise ValueError(
            "Keras could not copy the model's optimizer, loss or metrics. Compile it with ones "
            "that have a `get_config`."
        )
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    config = optimizer.get_config() | {"use_ema": False, "gradient_accumulation_steps": None}
    optimizer = type(optimizer).from_config(config)
    rates = []
    for step in (0, *2 ** np.arange(20)):
        optimizer.iterations.assign(step)
        rates.append(float(keras.ops.convert_to_numpy(optimizer.learning_rate)))
    peak_rate = max(rates) * min(_FULL_RATE_STEPS / steps, 1) ** 0.5
    config["learning_rate"] = make_warmup_cosine_schedule(peak_rate, steps)
    loss = next((x for x in tree.flatten(model.loss) if isinstance(x, CorelLoss)), CorelLoss())
    inner = model.model if isinstance(model, CorelModel) else model
    inner.compile(
        type(optimizer).from_config(config),
        CorelLoss.from_config(loss.get_config() | {"centroid_repulsion": 0.0}),
        run_eagerly=model.run_eagerly,
        jit_compile=model.jit_compile,
        steps_per_execution=min(model.steps_per_execution, _STEPS_PER_REFRESH),
    )
    return inner
