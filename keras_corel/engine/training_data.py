"""The training data of the running `fit`: class sizes and validation checks."""

import itertools
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops, tree

from keras_corel.backend import execution
from keras_corel.backend.call_stack import Call
from keras_corel.data import datasets
from keras_corel.data.batches import Batch, as_arrays, is_array
from keras_corel.data.classes import ClassIndex
from keras_corel.data.sampling import ClassCounter, take_representative_prefix
from keras_corel.engine import value_checks
from keras_corel.engine.data_adapter import DataAdapter, LabelReader
from keras_corel.engine.network import Network
from keras_corel.type_aliases import ArrayTree, Tensor

# Bounds the search of an infinite dataset, because an unused class never appears.
_MAX_SEARCH_EPOCHS = 50
_MAX_EXTRA_PASSES = 8
_PROBE_SAMPLE_COUNT = 512


class TrainingData:
    """The data passed to `fit`, after any `validation_split`."""

    def __init__(self, network: Network, call: Call) -> None:
        self.network = network
        self.arguments = call.arguments
        self.x = call.arguments["x"]
        self.y = call.arguments["y"]
        self.is_dataset = datasets.is_dataset(self.x)
        # A generator can be iterated only once, and `fit` needs that pass.
        self.is_reiterable = self.is_dataset or all(map(is_array, tree.flatten(self.x)))
        # `fit` accepts class indices only, so the reader has no names.
        self._reader = LabelReader(network, None, ClassIndex(network.classes.count))
        # `compute_class_sizes` sets the following attributes.
        self.scanned_steps: int | None = None  # The batches read from an unbounded dataset.
        self.is_shuffled = True  # Whether the classes are shuffled across batches.
        self.class_counter: ClassCounter | None = None  # From the last pass over a dataset.

    def make_adapter(self, batch_size: int | None = None, steps: int | None = None) -> DataAdapter:
        if not self.is_reiterable:
            raise TypeError(
                f"`fit` received a {type(self.x).__name__}, which cannot be iterated a second "
                "time. Pass arrays, a tf.data.Dataset or a PyDataset, or pass the training data as "
                "`CentroidUpdate(x, y)`."
            )
        weights = self.arguments["sample_weight"]
        return DataAdapter(
            self.network, self.x, self.y, weights, batch_size, steps or self.scanned_steps
        )

    def compute_class_sizes(self, stop_early: bool = False) -> np.ndarray:
        """Returns each class's total weight in the loss, without running the encoder.

        If `stop_early`, a dataset is read only until every class with a centroid has appeared, and
        no further than `fit` will read it.
        """
        has_centroid = self.network.layer.has_centroid_mask
        class_weights = np.ones(self.network.classes.count)
        for index, weight in (self.arguments["class_weight"] or {}).items():
            if int(index) in range(len(class_weights)):
                class_weights[int(index)] = weight
        if not self.is_dataset:
            labels, weights = self._reader.read_labels(self.y, self.arguments["sample_weight"])
            if not self.arguments["shuffle"]:
                lag = max((self.arguments["batch_size"] or 32) // 2, 1)
                self.is_shuffled = _is_shuffled(labels[lag:] != labels[:-lag], np.bincount(labels))
            sizes = np.bincount(labels, weights, len(class_weights))
            return execution.sum_over_processes(sizes * class_weights)
        sizes = first_sizes = self._sum_class_weights(stop_early)
        for _ in range(_MAX_EXTRA_PASSES):  # A randomly sampled dataset can miss a rare class.
            if sizes[has_centroid].all():
                break
            next_sizes = self._sum_class_weights(stop_early)
            if np.array_equal(next_sizes, first_sizes):
                break
            sizes = sizes + next_sizes
        if next(datasets.iterate_batches(self.x), None) is None:
            raise ValueError(
                "The dataset is empty, or can be iterated only once. Expected a re-iterable one: "
                "pass `from_generator` a function that creates a new generator."
            )
        return execution.sum_over_processes(sizes * class_weights)

    def _sum_class_weights(self, stop_early: bool) -> np.ndarray:
        """Makes one pass, and updates `scanned_steps`, `is_shuffled` and `class_counter`."""
        steps = self.arguments["steps_per_epoch"]
        has_centroid = self.network.layer.has_centroid_mask
        epochs = max(self.arguments["epochs"] - self.arguments["initial_epoch"], 1)
        is_unbounded = steps and datasets.get_batch_count(self.x) in (None, np.inf)
        max_steps = None
        if is_unbounded:
            max_steps = steps * min(epochs, _MAX_SEARCH_EPOCHS)
        elif steps and stop_early:
            max_steps = steps * epochs
        batches: Iterator[Batch] = itertools.islice(self._iterate_batches(), max_steps)
        if is_unbounded and not stop_early:
            batches = take_representative_prefix(batches, steps, len(has_centroid))
        self.class_counter = counter = ClassCounter(len(has_centroid))
        pair_differs = [np.zeros(0, bool)]
        for step, (_, labels, weights) in enumerate(batches, 1):
            counter.add(labels, weights)
            pair_differs.append((labels != labels[::-1])[: min(len(labels) // 2, 4)])
            self.scanned_steps = step if is_unbounded else None
            if stop_early and counter.weights[has_centroid].all():
                break
        self.is_shuffled = _is_shuffled(np.concatenate(pair_differs), counter.counts)
        return counter.weights

    def _iterate_batches(self) -> Iterator[Batch]:
        for step, (x, y, weights) in enumerate(datasets.iterate_batches(self.x)):
            x = as_arrays(x, self.network.model)
            value_checks.check_finite(self.network, x, f" of batch {step}")
            yield Batch(x, *self._reader.read_labels(y, weights))

    def check_values(self) -> None:
        """Checks arrays, or a first batch. `compute_class_sizes` checks other batches for NaN."""
        steps = 1 if self.is_dataset else None
        data = DataAdapter(self.network, self.x, steps=steps, labelled=False)
        x = (data.arrays or next(iter(data))).x
        value_checks.check_scale(self.network, x, value_checks.MIN_TRAINING_MAGNITUDE)

    def get_validation_data(self) -> DataAdapter | None:
        """Returns re-iterable validation data. Validates arrays, which compiled steps cannot."""
        data = self.arguments["validation_data"]
        if datasets.is_dataset(data):
            return DataAdapter(self.network, data, steps=self.arguments["validation_steps"])
        if not isinstance(data, list | tuple):
            return None
        x, y, _ = keras.utils.unpack_x_y_sample_weight(tuple(data))
        try:
            return DataAdapter(self.network, x, y) if all(map(is_array, tree.flatten(x))) else None
        except ValueError as error:
            raise ValueError(f"In the validation data: {error}") from None

    def shares_memory(self, x: ArrayTree) -> bool:
        """Whether `x` and the training inputs are identical views of the same memory."""
        if self.is_dataset or not self.is_reiterable:
            return False
        return _get_buffer_ids(x) == _get_buffer_ids(as_arrays(self.x, self.network.model))

    def check_label_order(self) -> None:
        """Raises if the labels index the sorted class names, as those from `np.unique` do.

        Such labels are valid indices, so only a trained model's predictions reveal the mismatch.
        """
        network = self.network
        names = network.classes.names
        if names is None or names == sorted(names) or not network.layer.has_centroids:
            return
        if self.is_dataset and datasets.find_label_mapping(self.x) is not None:
            return
        data = DataAdapter(network, self.x, self.y, steps=16 if self.is_dataset else None)
        sorted_indices = np.array(sorted(range(len(names)), key=names.__getitem__))

        def predict_classes(representations: Tensor, labels: Tensor) -> tuple[Tensor]:
            return (ops.argmax(network.layer.compute_similarities(representations), axis=1),)

        subset = data.with_batch(data.draw_subsample(_PROBE_SAMPLE_COUNT).get_samples())
        predictions, labels, _ = network.reduce("most similar", predict_classes, subset)
        remapped = sorted_indices[labels]
        differs = remapped != labels
        original_match_count = (predictions == labels)[differs].sum()
        remapped_match_count = (predictions == remapped)[differs].sum()
        if remapped_match_count > max(differs.sum() / 2, 4 * original_match_count, 5):
            raise ValueError(
                "The labels seem to index the class names in sorted order, as `np.unique` does. "
                f"The model's class order is {names[:10]}, so training would swap the names. Pass "
                "`class_numbers(model, labels)` to `fit`."
            )

    def check_labels_agree(self, data: DataAdapter) -> None:
        """Raises if the callback's `data` has the inputs of `fit` with inconsistent labels."""
        if data.arrays is None or not self.shares_memory(data.arrays.x):
            return
        labels = data.arrays.labels
        differs = labels != self._reader.read_labels(self.y, None)[0]
        # Allow individual corrected labels, but not a class whose labels all differ.
        if not np.isin(labels[differs], labels[~differs]).all():
            raise ValueError(
                f"`fit` and CentroidUpdate have the same samples, and put {differs.sum()} of them "
                "in different classes. Pass `class_numbers(model, labels)` to `fit`, and use "
                "`CentroidUpdate()` without data."
            )

    def check_split_is_shuffled(self) -> None:
        if not self.arguments["validation_split"] or not self.is_reiterable or self.is_dataset:
            return
        validation = self.arguments["validation_data"]
        if datasets.is_dataset(validation):
            return
        _, y, _ = keras.utils.unpack_x_y_sample_weight(validation)
        training_labels = self._reader.read_labels(self.y, None)[0]
        validation_labels = self._reader.read_labels(y, None)[0]
        unseen = validation_labels[~np.isin(validation_labels, training_labels)]
        # Require many samples per class: a very small class can be held out by chance.
        if 2 * len(unseen) > len(validation_labels) and len(unseen) > 5 * len(np.unique(unseen)):
            raise ValueError(
                "`validation_split` holds out the last samples, which include every sample of the "
                f"classes {np.unique(unseen)[:5].tolist()}. Expected a random order: shuffle the "
                "samples first."
            )


def check_no_merged_labels(network: Network, class_sizes: np.ndarray) -> None:
    """Keras losses and metrics compare class indices, and do not apply merges."""
    merged = np.flatnonzero(network.layer.decision_rule.merges.is_merged & (class_sizes > 0))
    if len(merged):
        raise ValueError(
            f"The class indices {merged[:5].tolist()} were merged into other classes, so Keras "
            "would count their samples as misclassified. Pass `class_numbers(model, labels)`."
        )


def check_all_classes_present(network: Network, class_sizes: np.ndarray) -> None:
    """Training without a class's samples makes its centroid stale as the encoder changes."""
    check_no_merged_labels(network, class_sizes)
    missing = np.flatnonzero(network.layer.has_centroid_mask & (class_sizes == 0))
    if len(missing) and network.model.trainable_weights:
        raise ValueError(
            f"This training would forget {len(missing)} of the model's classes, such as "
            f"{network.classes.decode_labels(missing)[:5].tolist()}: they have centroids, and no "
            "training samples with positive weight. Include samples of every class, and shuffle "
            "them if you use `validation_split`. Or drop those classes with `remove_class`. To "
            "learn from these samples alone, use `add_examples`, which does not train."
        )


def _get_buffer_ids(x: ArrayTree) -> list[object]:
    return [getattr(array, "__array_interface__", id(array)) for array in tree.flatten(x)]


def _is_shuffled(pair_differs: np.ndarray, class_counts: np.ndarray) -> bool:
    """Whether within-batch pairs differ in class at least half as often as random pairs."""
    chance_rate = 1 - np.square(class_counts / max(class_counts.sum(), 1)).sum()
    return bool(pair_differs.sum() >= len(pair_differs) * chance_rate / 2)
