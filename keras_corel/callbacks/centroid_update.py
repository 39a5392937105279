"""The callback that synchronizes the centroids with the weights during `fit`."""

import copy
from collections.abc import Iterable

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_corel.backend import call_stack, execution
from keras_corel.checks import check_count
from keras_corel.class_statistics import compute_effective_counts
from keras_corel.data import datasets
from keras_corel.data.batches import Batch, slice_batch
from keras_corel.data.sampling import (
    ClassCounter,
    DatasetRotatingSampler,
    ReservoirSampler,
    RotatingSampler,
)
from keras_corel.engine import leakage, start_checks
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.network import Network, find_network
from keras_corel.engine.refresh import ClassTotals, LazySample, fit_sub_centroids, set_centroids
from keras_corel.engine.training_data import TrainingData, check_all_classes_present
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.type_aliases import InputData

type Logs = dict[str, float] | None

_MIN_SAMPLES_PER_CENTROID = 32  # The mean of a smaller subset is too noisy to train against.
_ALL_SAMPLES = -1  # The subset index that selects the full data.


class CentroidUpdate(keras.callbacks.Callback):
    """Updates the centroids and priors before training, after each epoch and after training.

    By default it uses the training samples and sample weights of `fit`. Validation and other
    callbacks see centroids that match the weights, regardless of callback order.

    Args:
        x: Other samples for the centroids, such as the training data without augmentation: an
            array, a dict or list of arrays, or a dataset of `(x, y)` or `(x, y, weights)`
            batches. The validation samples of `fit` are excluded.
        y: Their class indices, one-hot labels or class names, for arrays.
        sample_weight: One weight per sample, for arrays.
        batch_size: Samples per forward pass, for arrays. Defaults to 16 to 8,192, by model size.
        steps: The number of batches to read from a dataset, extended until every training class has
            a sample. Defaults to all batches, or a representative number of an infinite dataset.
        sample_size: If the data has over twice this many samples, each update between epochs uses a
            new subset of about this size, with at least 32 samples per centroid. The final update
            uses all samples. None disables subsampling.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        A callback for `fit`. It adds `centroid_distance`, the mean cosine distance between
        centroids, to each epoch's logs.

    Examples:
        >>> model = keras.Sequential([keras.layers.Dense(8), kc.CentroidLayer(3)])
        >>> model.compile("adam", kc.CorelLoss())
        >>> history = model.fit(x, y, callbacks=[kc.CentroidUpdate()], verbose=0)
        >>> sorted(history.history)
        ['centroid_distance', 'loss']
    """

    def __init__(
        self,
        x: InputData | None = None,
        y: InputData | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        sample_size: int | None = 2048,
        layer: str | None = None,
    ) -> None:
        super().__init__()
        if x is None and not (y is None and sample_weight is None):
            raise ValueError(
                "Received `y` or `sample_weight` without `x`. Pass `x` too, or omit all three to "
                "use the training data of `fit`."
            )
        self._data = (x, y, sample_weight)
        self._batch_size = batch_size
        self._steps = steps
        self.sample_size = None if sample_size is None else check_count("sample_size", sample_size)
        self.layer = layer
        self.validated_layer: CentroidLayer | None = None  # Set while a validated `fit` is running.
        self.sampler: ReservoirSampler | None = (
            None  # Collects samples for CorelTensorBoard in one update.
        )

    def __deepcopy__(self, memo: dict[int, object]) -> CentroidUpdate:
        # keras-tuner deep-copies callbacks for each trial. The data is read-only, so share it.
        return copy.copy(self)

    def on_train_begin(self, logs: Logs = None) -> None:
        self.validated_layer = None
        self._has_mixed_batches = True
        self._has_checkpoint = False
        self._lazy_sample: LazySample | None = None
        self._class_counter: ClassCounter | None = None
        self._subsets: RotatingSampler | DatasetRotatingSampler | None = None
        network = find_network(self.model, self.layer)
        call = call_stack.find_fit_call(self.model)
        if call is not None:
            start_checks.check_setup(network, call)
            self._adapter, self._class_totals = self._select_data(
                network, TrainingData(network, call)
            )
            self._reorder_callbacks(call)
            self._has_checkpoint = any(map(call_stack.is_checkpoint_callback, call.callbacks))
        elif self._data[0] is None:
            raise ValueError(
                "`CentroidUpdate()` reads its data from a `model.fit` call, but none is running. "
                "In a custom training loop, call `update_centroids(model, x, y)`."
            )
        else:
            self._adapter = self._make_adapter(network, self._steps)
            self._class_totals = ClassTotals()
        first_batch = next(iter(self._adapter))
        self._configure_subsampling(first_batch)
        self._subset_index = 0
        self._synced_subset_index: int | None = None  # None while the centroids are stale.
        self._fingerprint = np.empty(0)
        self._probe_inputs = slice_batch(first_batch, slice(4)).x
        self.validated_layer = network.layer
        if not network.layer.has_centroids:
            self._adapter.copy_names_to_layer()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        # Not in `on_train_begin`, where BackupAndRestore may still replace the weights.
        self._sync_centroids(epoch)
        self._subset_index = epoch + 1
        self._adapter.network.layer.start_epoch(epoch, self._has_mixed_batches)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._synced_subset_index = None

    def on_test_begin(self, logs: Logs = None) -> None:
        if self.validated_layer is not None:
            self._sync_centroids(self._subset_index)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._sync_centroids(self._subset_index)
        if self._has_checkpoint:
            self._fit_sub_centroids()
        if logs is not None:
            suffix = f"_{self.layer}" if self.layer else ""
            logs[f"centroid_distance{suffix}"] = self._centroid_distance

    def on_train_end(self, logs: Logs = None) -> None:
        self._sync_centroids(_ALL_SAMPLES)
        self._fit_sub_centroids()
        self.validated_layer = None
        self._subsets = None  # Releases any cached dataset samples.

    def _fit_sub_centroids(self) -> None:
        sample = self._lazy_sample
        self._lazy_sample = None
        fit_sub_centroids(self._adapter.network.layer, sample)

    def _select_data(
        self, network: Network, training: TrainingData
    ) -> tuple[DataAdapter, ClassTotals]:
        """Validate the data of `fit`, and return the samples and class totals for updates."""
        x = self._data[0]
        class_sizes = training.compute_class_sizes() if training.is_reiterable else None
        training.check_split_is_shuffled()
        self._has_mixed_batches = training.is_shuffled
        if x is None:
            adapter = training.make_adapter(self._batch_size, self._steps)
            self._class_counter = training.class_counter if self._steps is None else None
        else:
            is_unbounded = datasets.is_dataset(x) and datasets.get_batch_count(x) in (None, np.inf)
            max_steps = training.scanned_steps or training.arguments["steps_per_epoch"]
            default_steps = max_steps if is_unbounded else None
            adapter = self._make_adapter(network, self._steps or default_steps)
            adapter = leakage.exclude_validation_samples(adapter, training)
            training.check_labels_agree(adapter)
        if class_sizes is None:  # The training data is unreadable, so only `x` is available.
            return adapter, ClassTotals(required=network.layer.has_centroid_mask)
        training.check_values()
        if x is None:  # Otherwise the validation data was checked together with `x`.
            training.get_validation_data()
        check_all_classes_present(network, class_sizes)
        training.check_label_order()
        adapter.extend_until_classes(np.flatnonzero(class_sizes), training.scanned_steps)
        return adapter, ClassTotals(class_sizes, required=None if x is None else class_sizes > 0)

    def _make_adapter(self, network: Network, steps: int | None) -> DataAdapter:
        return DataAdapter(network, *self._data, self._batch_size, steps)

    def _configure_subsampling(self, first_batch: Batch) -> None:
        """Enable subsampling between epochs if it at least halves the sample count."""
        adapter = self._adapter
        layer = adapter.network.layer
        if self.sample_size is None or not layer.similarity_function.uses_only_means:
            return
        counter = self._class_counter or ClassCounter(layer.num_classes)
        if self._class_counter is None:
            for batch in adapter if adapter.arrays is None else [adapter.arrays]:
                counter.add(batch.labels, batch.weights)
        min_class_size = _MIN_SAMPLES_PER_CENTROID * layer.centroids_per_class
        class_limit = max(self.sample_size // layer.num_classes, min_class_size)
        if 0 < 2 * np.minimum(counter.counts, class_limit).sum() < counter.counts.sum():
            if adapter.arrays:
                self._subsets = RotatingSampler(adapter.arrays, class_limit)
            else:
                self._subsets = DatasetRotatingSampler(adapter, counter, class_limit, first_batch)
        # Every process must join the all-reduce, even if only other processes subsample.
        totals = map(execution.sum_over_processes, (counter.weights, counter.squares))
        self._class_totals = self._class_totals._replace(counts=compute_effective_counts(*totals))

    def _sync_centroids(self, subset_index: int) -> None:
        """Update from subset `subset_index`, unless that is done and the weights are unchanged."""
        _ = self.model  # On JAX, this property syncs the weights from the training loop.
        network = self._adapter.network
        if self._subsets is None:
            subset_index = _ALL_SAMPLES
        fingerprint = network.encode(self._probe_inputs)
        is_same_subset = self._synced_subset_index == subset_index
        if is_same_subset and np.array_equal(fingerprint, self._fingerprint):
            return
        if self._subsets is None or subset_index < 0:
            self._update_centroids(self._adapter)
        else:
            subset = self._subsets.get_subset(subset_index)
            self._update_centroids(
                self._adapter.with_batch(subset) if isinstance(subset, Batch) else subset
            )
        self._synced_subset_index = subset_index
        self._fingerprint = fingerprint
        # Only the first update may raise for a missing class: later, the weights have changed.
        self._class_totals = self._class_totals._replace(required=None)
        self._centroid_distance = network.compute_centroid_distance()

    def _update_centroids(self, batches: Iterable[Batch]) -> None:
        network = self._adapter.network
        if self.sampler is not None:
            batches = map(self.sampler.add, batches)
            self.sampler = None
        encoded = (batch._replace(x=network.encode(batch.x)) for batch in batches)
        self._lazy_sample = set_centroids(network, encoded, self._class_totals)

    def _reorder_callbacks(self, call: call_stack.Call) -> None:
        """Schedule this callback first, last, and directly after each `SwapEMAWeights`."""
        callbacks: list[keras.callbacks.Callback] = [self]
        for callback in call.callbacks:
            if callback is not self:
                callbacks.append(callback)
                if isinstance(callback, keras.callbacks.SwapEMAWeights):
                    callbacks.append(self)
        call.arguments["callbacks"].callbacks = [*callbacks, self]


class InternalCentroidUpdate(CentroidUpdate):
    """Skips data validation, for internal `fit` calls whose batches are all sampled from `x`."""

    def _select_data(
        self, network: Network, training: TrainingData
    ) -> tuple[DataAdapter, ClassTotals]:
        adapter = self._make_adapter(network, None)
        return adapter, ClassTotals(adapter.compute_class_sizes())
