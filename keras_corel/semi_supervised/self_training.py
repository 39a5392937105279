"""Self-training (section 5): learning from unlabelled samples of known classes."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import keras
import numpy as np
from keras import tree
from numpy.typing import ArrayLike

from keras_corel.callbacks.centroid_update import CentroidUpdate, InternalCentroidUpdate, Logs
from keras_corel.checks import check_choice, check_count, check_number
from keras_corel.data.batch_datasets import PlannedBatches
from keras_corel.data.batches import Batch, concatenate_batches, slice_batch
from keras_corel.data.datasets import is_dataset
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.introspection import count_outputs
from keras_corel.engine.network import Network, TrainedModel, find_network
from keras_corel.engine.refresh import ClassTotals, set_centroids
from keras_corel.engine.training_data import check_all_classes_present
from keras_corel.losses import CorelLoss
from keras_corel.models.compiling import make_warmup_cosine_schedule
from keras_corel.semi_supervised import assignment
from keras_corel.type_aliases import Dataset, InputData

Method = Literal["graph", "hard", "soft"]

_POOL_SIZE = 30_000
_BATCH_SIZE = 128
_MIN_STEPS = 200
_ESTIMATOR_LEARNING_RATE = 2e-3
_MAX_PROBABILITY_COUNT = 2**27  # Samples times classes.


class SelfTraining(NamedTuple):
    """The result of `self_train`."""

    # Per unlabelled sample, its pseudo-label or else the predicted class.
    labels: np.ndarray
    history: dict[str, list[float]]
    reason: Literal["converged", "max_epochs", "callback", "no_gain"]


def self_train(
    model: TrainedModel,
    x: InputData,
    y: ArrayLike,
    unlabelled: InputData,
    *,
    method: Method = "graph",
    epochs: int = 8,
    tolerance: float = 0.002,
    pool_size: int = _POOL_SIZE,
    batch_size: int = _BATCH_SIZE,
    validation_data: Sequence[InputData] | Dataset | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: int | str = "auto",
    seed: int = 0,
    layer: str | None = None,
) -> SelfTraining:
    """Trains a compiled single-output model in place on labelled and unlabelled arrays.

    Each epoch pseudo-labels the unlabelled samples and trains on both sets. The logs gain
    `assigned` and `changed` (sample counts) and `confidence`. It updates the centroids itself,
    without `CentroidUpdate`. A model with no centroids first trains on the labelled samples.

    Args:
        model: A compiled model with one output, or a fitted estimator.
        x: The labelled samples. They must include every class that the model has.
        y: Their class indices, one-hot vectors or names.
        unlabelled: Samples of the same shape, mostly of the same classes.
        method: `"graph"` propagates the true labels over a nearest-neighbor graph. `"hard"` and
            `"soft"` use the model's own scores, which can reduce accuracy.
        epochs: The maximum number of epochs.
        tolerance: Stop once at most this fraction of the assignments changes.
        pool_size: Train on at most this many unlabelled samples, drawn at random.
        batch_size: The number of samples per training step.
        validation_data: As in Keras's `fit`. Its labels may be names.
        callbacks: As in Keras's `fit`.
        verbose: As in Keras's `fit`.
        seed: The random seed for sampling.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        `labels`, with a class index for each unlabelled sample, or an estimator's own label; the
        `history` of the logs; and the `reason` for stopping.

    Examples:
        >>> result = kc.self_train(model, x[:6], y[:6], x[6:], epochs=1, verbose=0)
        >>> result.labels[:3].tolist()
        [0, 1, 2]
    """
    check_choice("method", method, ("graph", "hard", "soft"))
    check_count("epochs", epochs)
    check_count("batch_size", batch_size)
    network = find_network(model, layer)
    if network.estimator is None and (not network.model.compiled or count_outputs(model) != 1):
        raise ValueError("Expected a model with one output, compiled with `loss=CorelLoss()`.")
    if is_dataset(x) or is_dataset(unlabelled):
        raise ValueError(
            "`x` and `unlabelled` must be arrays, because self-training indexes samples. "
            "Received a dataset."
        )
    if any(isinstance(callback, CentroidUpdate) for callback in callbacks):
        raise ValueError(
            "Self-training sets the centroids itself. Remove CentroidUpdate from `callbacks`."
        )
    labelled = concatenate_batches(list(DataAdapter(network, x, y)))
    labelled = slice_batch(labelled, labelled.weights > 0)
    check_all_classes_present(
        network, np.bincount(labelled.labels, minlength=network.classes.count)
    )
    unlabelled_adapter = DataAdapter(network, unlabelled, labelled=False)
    size = min(
        check_count("pool_size", pool_size), _MAX_PROBABILITY_COUNT // network.layer.num_classes
    )
    pool_indices, pool = _sample_pool(unlabelled_adapter, labelled, size, seed)
    trains = bool(network.model.trainable_weights)
    one_hot = np.ndim(y) == 2 and np.shape(y)[1] > 1
    labeler = _PseudoLabelCallback(labelled, pool, method, batch_size, one_hot, seed, layer, trains)
    labeler.tolerance = check_number("tolerance", tolerance, below=1)
    if isinstance(validation_data, list | tuple):
        validation_batch = concatenate_batches(list(DataAdapter(network, *validation_data)))
        validation_data = (
            validation_batch.x,
            labeler.format_labels(validation_batch.labels, network),
            validation_batch.weights,
        )
    compiled_model = network.model
    if network.estimator is not None:
        compiled_model = _compile_copy(network.model, epochs * labeler.batches.steps)
    if not network.layer.has_centroids:
        labeler.warm_up(compiled_model)
    # Keras reads a batch before the first epoch starts.
    labeler.sample_epoch(labeler.batches, compiled_model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The model does not have any trainable weights")
        history = compiled_model.fit(
            labeler.batches,
            epochs=epochs,
            shuffle=False,
            validation_data=validation_data,
            callbacks=[labeler, *callbacks],
            verbose=verbose,
        ).history
    labels = network.compute_top_k(unlabelled_adapter, 1)[1][:, 0]
    labels[pool_indices] = np.where(
        labeler.assigned.labels < 0, labels[pool_indices], labeler.assigned.labels
    )
    labels = labels if network.estimator is None else network.classes.decode_labels(labels)
    if labeler.converged:
        return SelfTraining(labels, history, "converged" if history["assigned"][-1] else "no_gain")
    return SelfTraining(
        labels, history, "max_epochs" if labeler.epoch == epochs - 1 else "callback"
    )


def _compile_copy(classifier: keras.Model, steps: int) -> keras.Model:
    """A second model of the same layers, so that an estimator's own stays free of an optimizer."""
    model = keras.Sequential([keras.Input(classifier.input_shape[1:]), *classifier.layers])
    schedule = make_warmup_cosine_schedule(_ESTIMATOR_LEARNING_RATE, steps)
    model.compile(keras.optimizers.Adam(schedule), CorelLoss())
    return model


def _sample_pool(
    adapter: DataAdapter, labelled: Batch, size: int, seed: int
) -> tuple[np.ndarray, Batch]:
    assert adapter.arrays is not None
    shapes = [[a.shape[1:] for a in tree.flatten(x)] for x in (labelled.x, adapter.arrays.x)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"`unlabelled` must have the labelled samples' shape, {shapes[0]}. "
            f"Received {shapes[1]}."
        )
    usable = np.flatnonzero(adapter.arrays.weights)
    if not len(usable):
        raise ValueError("Expected non-empty samples in `unlabelled`. Received only blank ones.")
    pool_indices = np.sort(np.random.default_rng(seed).permutation(usable)[:size])
    pool = adapter.with_batch(slice_batch(adapter.arrays, pool_indices))
    return pool_indices, concatenate_batches(list(pool))


class _PseudoLabelCallback(InternalCentroidUpdate):
    """Pseudo-labels the pool at the start of each epoch, and sets centroids from both sets."""

    tolerance = 0.0

    def __init__(
        self,
        labelled: Batch,
        pool: Batch,
        method: Method,
        batch_size: int,
        one_hot: bool,
        seed: int,
        layer: str | None,
        trains: bool,
    ) -> None:
        super().__init__(labelled.x, labelled.labels, sample_size=None, layer=layer)
        self.all_samples = concatenate_batches([labelled, pool])
        self.true_labels = labelled.labels
        self.method = method
        self.batch_size = batch_size
        self.one_hot = one_hot
        self.rng = np.random.default_rng(seed)
        self.epoch = -1
        self.converged = False
        self.assigned: assignment.Assignment
        # A frozen encoder learns through the centroid updates alone.
        steps = (
            max(math.ceil(len(self.all_samples.labels) / batch_size), _MIN_STEPS) if trains else 1
        )
        self.batches = PlannedBatches(self.all_samples.x, steps)
        # Sample indices, labels and weights. An unlabelled sample has one entry per class.
        self.entries: tuple[np.ndarray, ...]
        self.entries = (
            np.arange(len(self.true_labels)),
            self.true_labels,
            np.ones(len(self.true_labels)),
        )

    def warm_up(self, model: keras.Model) -> None:
        """Trains for three short epochs on the labelled samples only."""
        batches = PlannedBatches(
            self.all_samples.x, max(math.ceil(len(self.true_labels) / self.batch_size), 20)
        )
        self.sample_epoch(batches, model)
        update = InternalCentroidUpdate(*self._data[:2], layer=self.layer)
        model.fit(batches, epochs=3, shuffle=False, callbacks=[update], verbose=0)

    def sample_epoch(self, batches: PlannedBatches, model: keras.Model) -> None:
        """Samples labels by weight, which emulates soft labels with any loss and metric."""
        indices, labels, weights = self.entries
        sampled = self.rng.choice(
            len(indices), batches.steps * self.batch_size, p=weights / weights.sum()
        )
        batches.set_epoch_order(
            indices[sampled], self.format_labels(labels[sampled], find_network(model, self.layer))
        )

    def format_labels(self, labels: np.ndarray, network: Network) -> np.ndarray:
        """One-hot if the user's labels were, since the model's metrics may expect that."""
        return keras.utils.to_categorical(labels, network.classes.count) if self.one_hot else labels

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_begin(epoch, logs)
        if epoch == self.epoch:
            return
        network = self._adapter.network
        check: assignment.ReliabilityCheck = "default" if self.epoch < 0 else None
        new_assignment = assignment.assign_pseudo_labels(
            network, self.encoded, self.true_labels, self.method, check
        )
        previous_labels = self.assigned.labels if self.epoch >= 0 else -1
        self.changed = int((new_assignment.labels != previous_labels).sum())
        max_changed = self.tolerance * len(new_assignment.labels)
        self.converged = self.epoch >= 0 and self.changed <= max_changed
        self.converged |= not new_assignment.weights.any()
        self.assigned = new_assignment
        self.epoch = epoch
        self.entries = new_assignment.get_weighted_labels(self.true_labels)
        self._set_centroids()
        network.layer.start_epoch(epoch, use_batch_statistics=True)
        self.sample_epoch(self.batches, self.model)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        is_assigned = self.assigned.weights > 0
        confidence = (
            float(self.assigned.confidence[is_assigned].mean()) if is_assigned.any() else 0.0
        )
        if logs is not None:
            logs |= {
                "assigned": int(is_assigned.sum()),
                "changed": self.changed,
                "confidence": confidence,
            }
        if self.converged:
            self.model.stop_training = True

    def _update_centroids(self, batches: Iterable[Batch]) -> None:
        encoded = self._adapter.with_batch(self.all_samples).iterate_encoded()
        self.encoded = np.concatenate([batch.x for batch in encoded])
        self._set_centroids()

    def _set_centroids(self) -> None:
        indices, labels, weights = self.entries
        chunks = (slice(start, start + 4096) for start in range(0, len(indices), 4096))
        batches = (
            Batch(self.encoded[indices[chunk]], labels[chunk], weights[chunk]) for chunk in chunks
        )
        # Compute the priors from true labels only: pseudo-labels would reinforce their own errors.
        self._lazy_sample = set_centroids(
            self._adapter.network, batches, ClassTotals(self._class_totals.sizes)
        )
