"""Converts any supported input to validated batches for one network."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
from keras import tree

from keras_corel.backend import execution
from keras_corel.checks import check_count
from keras_corel.data import datasets
from keras_corel.data.batches import (
    Batch,
    as_arrays,
    as_labels,
    check_shape,
    count_samples,
    count_values_per_sample,
    densify_batch,
    get_column_names,
    reorder_columns,
    slice_batch,
    split_batch,
    to_numpy,
)
from keras_corel.data.classes import ClassIndex
from keras_corel.data.labels import is_text, validate_labels, validate_weights
from keras_corel.data.sampling import ReservoirSampler
from keras_corel.engine import value_checks
from keras_corel.engine.network import Network
from keras_corel.type_aliases import ArrayTree, Dataset, InputData

_MAX_VALUES_PER_BATCH = 2**22  # In the encoder's widest layer: 16 MiB of float32.
_MIN_SEARCH_STEPS = 250  # For a dataset whose period is unknown.


class DataAdapter:
    """A re-iterable source of batches whose labels are the layer's class indices.

    Arrays are validated immediately and datasets during iteration. If `labelled` is False, every
    label is 0; if None, it is inferred. `classes` encodes labels and defaults to the network's.
    """

    def __init__(
        self,
        network: Network,
        x: InputData,
        y: InputData | None = None,
        sample_weight: InputData | None = None,
        batch_size: int | None = None,
        steps: int | None = None,
        labelled: bool | None = True,
        classes: ClassIndex | None = None,
    ) -> None:
        self.network = network
        self.labelled = labelled
        if labelled and network.estimator is not None:
            x, y = network.estimator.preprocessor_.resolve_labels(x, y)
        self.steps = None if steps is None else check_count("steps", steps)
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.arrays: Batch | None = None
        self.column_names: list[str] | None = None
        self.dataset: Dataset | None = x if datasets.is_dataset(x) else None
        labelled_dataset = None if labelled is False else self.dataset
        self.label_reader = LabelReader(network, labelled_dataset, classes)
        self.sample_filter: Callable[[Batch], np.ndarray] | None = None  # For datasets only.
        self._required_classes = np.empty(0, int)
        self._max_steps = self.steps
        if self.dataset is None:
            if steps is not None:
                raise ValueError(f"`steps` is for datasets. Received arrays and {steps=}.")
            self.arrays = self._validate_batch(x, y, sample_weight)
            self.column_names = get_column_names(x)
            if not len(self.arrays.labels):
                raise ValueError("Expected at least one sample. Received empty arrays.")
        elif not (y is None and sample_weight is None and batch_size is None):
            raise ValueError(
                "A dataset supplies its own labels, weights and batches. Received one together "
                "with `y`, `sample_weight` or `batch_size`: omit those arguments."
            )
        elif steps is None and datasets.get_batch_count(x) == np.inf:
            raise ValueError(
                "Expected a finite dataset. Received an infinite one. Limit it to one pass over "
                "the samples, for example with tf.data's `take(steps)`."
            )

    def __iter__(self) -> Iterator[Batch]:
        if self.arrays is not None:
            batch_size = self.batch_size or self._infer_batch_size(self.arrays.x)
            yield from split_batch(self.arrays, batch_size)
            return
        is_empty = True
        missing_classes = self._required_classes
        items = itertools.islice(datasets.iterate_batches(self.dataset), self._max_steps)
        for step, item in enumerate(items):
            batch = self._validate_batch(*item, location=f" of batch {step}")
            if self.sample_filter is not None:
                batch = slice_batch(batch, self.sample_filter(batch))
            if len(batch.labels):
                is_empty = False
                yield densify_batch(batch)
            if len(missing_classes):
                missing_classes = np.setdiff1d(missing_classes, batch.labels[batch.weights > 0])
            if self.steps and step + 1 >= self.steps and not len(missing_classes):
                break
        if is_empty:
            raise ValueError(
                "Expected at least one sample. Received an empty dataset, or one that can be "
                "iterated only once."
            )

    def extend_until_classes(self, classes: np.ndarray, previous_steps: int | None) -> None:
        """Makes iteration continue past `steps` until each of `classes` has had a sample.

        `previous_steps` batches sufficed before, but a reshuffled dataset may need more.
        """
        if self.steps is not None:
            is_finite = datasets.get_batch_count(self.dataset) not in (None, np.inf)
            search_steps = 4 * max(self.steps, previous_steps or 0, _MIN_SEARCH_STEPS)
            self._required_classes = classes
            self._max_steps = None if is_finite else search_steps

    def iterate_encoded(self) -> Iterator[Batch]:
        """Yields batches whose `x` is the encoder's output."""
        return (batch._replace(x=self.network.encode(batch.x)) for batch in self)

    def copy_names_to_layer(self) -> None:
        """Copies the class and column names, for a layer that is getting its first centroids."""
        self.label_reader.copy_class_names()
        self.network.layer.column_names = self.column_names

    def with_batch(self, batch: Batch) -> DataAdapter:
        """Returns an adapter over the already validated `batch`, for the same network."""
        adapter = copy.copy(self)
        adapter.arrays = batch
        adapter.dataset = None
        adapter.steps = None
        return adapter

    def get_possible_labels(self) -> np.ndarray:
        """Returns the sorted distinct labels of arrays, or every class index for a dataset."""
        if self.arrays is None:
            return np.arange(self.network.classes.count)
        return np.unique(self.arrays.labels)

    def compute_class_sizes(self) -> np.ndarray | None:
        """Returns the total sample weight per class, or None for a dataset."""
        if self.arrays is None:
            return None
        sizes = np.bincount(self.arrays.labels, self.arrays.weights, self.network.classes.count)
        return execution.sum_over_processes(sizes)

    def draw_subsample(self, size: int) -> ReservoirSampler:
        """Draws `size` samples uniformly with a fixed seed, or fewer if memory requires it."""
        sampler = ReservoirSampler(size)
        for batch in self if self.arrays is None else [self.arrays]:
            sampler.add(batch)
        return sampler

    def _validate_batch(
        self, x: InputData, y: InputData | None, weights: InputData | None, location: str = ""
    ) -> Batch:
        model = self.network.model
        estimator = self.network.estimator
        if estimator is None:
            inputs = as_arrays(reorder_columns(x, self.network.layer.column_names), model)
        else:
            inputs = estimator.preprocessor_.transform(x)
        sample_count = count_samples(inputs)
        check_shape(inputs, model)
        value_checks.check_finite(self.network, inputs, location)
        if self.labelled is None:
            self.labelled = y is not None
        if self.labelled:
            labels, sample_weight = self.label_reader.read_labels(y, weights, sample_count)
        else:
            labels = np.zeros(sample_count, int)
            sample_weight = np.ones(sample_count)
        if estimator:
            sample_weight = sample_weight * estimator.preprocessor_.has_content(inputs)
        return Batch(inputs, labels, sample_weight)

    def _infer_batch_size(self, x: ArrayTree) -> int:
        """Returns a power of two, limited by the size of the largest activation."""
        length = max(max(array.shape[1:], default=1) for array in tree.flatten(x))
        shapes = self.network.activation_shapes
        sizes = [math.prod(n or length for n in shape) for shape in shapes if shape is not None]
        values_per_sample = max([count_values_per_sample(x), *sizes])
        # Attention and subclassed layers can have internal activations that `shapes` omits.
        max_size = 8192 if sizes and all(shape and len(shape) == 1 for shape in shapes) else 512
        power_of_two = 1 << (_MAX_VALUES_PER_BATCH // values_per_sample).bit_length() >> 1
        return min(max(power_of_two, 16), max_size)


def iterate_unlabelled_batches(network: Network, x: InputData) -> Iterator[Batch]:
    """Yields the batches of `x` once, in order."""
    estimator = network.estimator
    for chunk in (
        [x]
        if estimator is None or datasets.is_dataset(x)
        else estimator.preprocessor_.iterate_chunks(x)
    ):
        yield from DataAdapter(network, chunk, labelled=False)


class LabelReader:
    """Converts labels to class indices, matching by name if `dataset` has class names.

    Unless `classes` is passed, a merged class maps to the class that it was merged into.
    """

    def __init__(
        self, network: Network, dataset: Dataset | None, classes: ClassIndex | None = None
    ) -> None:
        self.network = network
        self.classes = classes or network.classes
        self.merges = network.layer.decision_rule.merges if classes is None else None
        self.label_mapping = datasets.find_label_mapping(dataset)
        # The class index for each dataset label, or None if they are identical.
        self.class_indices: np.ndarray | None = None
        names = self.classes.names
        if names is None:
            if self.label_mapping and classes is None:
                class_count = network.layer.has_centroid_mask.sum()
                if len(self.label_mapping.names) < class_count:
                    raise ValueError(
                        f"The dataset has only the classes {self.label_mapping.names[:10]}, and "
                        f"the model's {class_count} classes have no names to match them with. Pass "
                        "`class_names=` to CentroidLayer, or pass arrays with class indices."
                    )
            return
        mismatched = [
            mapping.names
            for mapping in datasets.find_label_mappings(dataset)
            if names[: len(mapping.names)] != mapping.names
        ]
        if not mismatched:
            return
        dataset_names = mismatched[0]
        class_index = ClassIndex(len(names), names, self.classes.former_names)
        if self.label_mapping is None or not all(map(class_index.has_label, dataset_names)):
            raise ValueError(
                f"The dataset's source has the classes {dataset_names[:10]}, and the model has "
                f"{names[:10]}. Specify the model's class for each label 0, 1, ... with "
                "`dataset.class_names = [...]`. For a new class, use `add_classes`."
            )
        self.class_indices = class_index.encode_labels(np.array(dataset_names))

    def copy_class_names(self) -> None:
        """Copies the dataset's class names to a model that has none."""
        names = self.label_mapping.names if self.label_mapping else []
        if self.classes.names is None and len(set(names)) == len(names) == self.classes.count:
            self.classes.set_names(names)

    def read_labels(
        self, y: ArrayTree, weights: ArrayTree, sample_count: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns class indices and sample weights. Unlabelled samples get weight 0."""
        labels = self.network.select_output(y)
        weights = self.network.select_output(weights)
        if labels is None:
            detail = f" for layer {self.network.layer.name!r} in {list(y)}" if y else ""
            raise ValueError(
                f"Expected labels, and received none{detail}. Pass the class labels as `y`, or a "
                "dataset of (x, y) batches."
            )
        labels = as_labels(labels)
        sample_count = len(np.atleast_1d(labels)) if sample_count is None else sample_count
        if self.class_indices is None or is_text(labels):
            indices = self.classes.encode_labels(labels, sample_count)
        elif len(self.class_indices) == 1:  # One-hot labels of one class would be read as index 1.
            indices = self.class_indices.repeat(sample_count)
        else:
            dataset_indices = validate_labels(labels, sample_count, len(self.class_indices))
            indices = self.class_indices[dataset_indices]
        indices = self.merges.targets[indices] if self.merges else indices
        weights = validate_weights(None if weights is None else to_numpy(weights), sample_count)
        is_labelled = self.classes.is_labelled(labels)
        return indices, weights if is_labelled is True else weights * is_labelled
