"""Batched datasets: tf.data, `PyDataset`, torch's `DataLoader` and Grain."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np

from keras_corel.data.labels import is_text
from keras_corel.data.workers import read_batches
from keras_corel.type_aliases import ArrayTree, Dataset, Tensor

_DATASET_CLASS_NAMES = {"DatasetV2", "DistributedDatasetInterface", "PyDataset", "DataLoader"}
_DATASET_CLASS_NAMES |= {"MapDataset", "IterDataset"}  # Grain.
_MAX_FINITE_LENGTH = 2**40  # Grain reports a very large length for an infinite dataset.
# The tf.data and Grain transformations that do not modify labels.
_LABEL_PRESERVING_PATTERN = re.compile(
    "_?(Padded|Parallel)?"
    "(Batch|Cache|Concatenate|Filter|Options|Prefetch|Repeat|Shard|Shuffle|Skip|Take|Unbatch)"
)


class LabelMapping(NamedTuple):
    """The class name for each integer label of a dataset, such as one read from directories."""

    names: list[str]
    is_reliable: bool  # False if a transformation may have modified the labels.


def is_dataset(x: object) -> bool:
    """Compares class names, to avoid importing any backend."""
    return any(base.__name__ in _DATASET_CLASS_NAMES for base in type(x).__mro__)


def get_batch_count(dataset: Dataset) -> float | None:
    """Returns the number of batches: `np.inf` if infinite, None if unknown."""
    if isinstance(dataset, keras.utils.PyDataset):
        return np.inf if dataset.num_batches is None else dataset.num_batches
    if hasattr(dataset, "cardinality"):
        cardinality = dataset.cardinality  # A method, except on a distributed dataset.
        count = int(cardinality() if callable(cardinality) else cardinality)
        return {-1: np.inf, -2: None}.get(count, count)
    if not hasattr(getattr(dataset, "dataset", dataset), "__len__"):
        return None
    return np.inf if len(dataset) > _MAX_FINITE_LENGTH else len(dataset)


def iterate_batches(dataset: Dataset) -> Iterator[tuple[ArrayTree, ArrayTree, ArrayTree]]:
    """Yields each batch as `(x, y, sample_weight)`, with None for missing elements."""
    if isinstance(dataset, keras.utils.PyDataset):
        batches = read_batches(dataset)
    elif type(dataset).__name__.startswith("DistributedDataset"):
        batches = (keras.tree.map_structure(_concatenate_replicas, batch) for batch in dataset)
    else:
        batches = getattr(dataset, "as_numpy_iterator", dataset.__iter__)()
    return map(keras.utils.unpack_x_y_sample_weight, batches)


def _concatenate_replicas(value: Tensor) -> np.ndarray | Tensor:
    """`value` is a `PerReplica`, or a plain tensor if there is only one device."""
    return np.concatenate(value.values) if type(value).__name__ == "PerReplica" else value


def find_label_mappings(dataset: Dataset, is_reliable: bool = True) -> list[LabelMapping]:
    """Returns the class names of `dataset`, or of each of its source datasets."""
    # Keras's directory loaders set `class_names`, and torchvision's set `classes`.
    names = getattr(dataset, "class_names", getattr(dataset, "classes", None))
    if isinstance(names, list | tuple) or (isinstance(names, np.ndarray) and is_text(names)):
        return [LabelMapping([str(name) for name in names], is_reliable)]
    # Transformations drop `class_names`, and tf.data has no public API for their inputs.
    if hasattr(dataset, "_inputs") and hasattr(dataset, "cardinality"):
        sources = dataset._inputs()
        is_reliable = is_reliable and _preserves_labels(dataset)
    elif type(dataset).__module__.startswith("grain"):
        sources = getattr(dataset, "parents", [])
        is_reliable = is_reliable and bool(_LABEL_PRESERVING_PATTERN.match(type(dataset).__name__))
    else:
        sources = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])
        is_reliable = is_reliable and type(dataset).__module__.startswith("torch.")
    return [
        mapping
        for source in sources
        if source is not None
        for mapping in find_label_mappings(source, is_reliable)
    ]


def find_label_mapping(dataset: Dataset | None) -> LabelMapping | None:
    """Returns the label mapping, or None if it is unknown or differs between sources."""
    mappings = find_label_mappings(dataset)
    if mappings and all(mapping.is_reliable and mapping == mappings[0] for mapping in mappings):
        return mappings[0]
    return None


def _preserves_labels(dataset: Dataset) -> bool:
    if not type(dataset).__name__.endswith(("_MapDataset", "_ParallelMapDataset")):
        return bool(_LABEL_PRESERVING_PATTERN.match(type(dataset).__name__))
    graph = dataset._map_func.function.graph
    input_spec = dataset._inputs()[0].element_spec
    if not (isinstance(input_spec, tuple) and len(graph.outputs) == len(input_spec) == 2):
        return False
    label = graph.outputs[1]
    while label.op.type == "Identity":
        label = label.op.inputs[0]
    return label is graph.inputs[1]
