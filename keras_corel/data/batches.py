"""In-memory samples: arrays, or dicts and lists of arrays, with labels and weights."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, cast

import keras
import numpy as np
from keras import ops, tree
from scipy import sparse

from keras_corel.type_aliases import ArrayTree

if TYPE_CHECKING:
    from pandas import DataFrame

type Array = np.ndarray | sparse.csr_array

_MAX_DENSE_VALUES = 2**22


class Batch(NamedTuple):
    x: ArrayTree
    labels: np.ndarray
    weights: np.ndarray


def to_numpy(value: object) -> Array:
    """Converts `value` to a NumPy array, or to CSR format if it is sparse."""
    if sparse.issparse(value):
        return cast(sparse.sparray, value).tocsr()
    if isinstance(value, Iterator):
        raise TypeError(
            f"Received a {type(value).__name__}, which can be iterated only once. Expected arrays, "
            "a tf.data.Dataset or another re-iterable dataset."
        )
    if ops.is_tensor(value):
        return np.asarray(ops.convert_to_numpy(value))
    array = np.asarray(value)
    if array.dtype == object and not any(isinstance(item, str | bytes) for item in array.flat):
        import pandas

        # A DataFrame with mixed numeric dtypes, which may contain `pandas.NA`.
        return np.where(pandas.isna(array), np.nan, array).astype("float64")
    return array


def get_column_names(x: object) -> list[str] | None:
    """Returns a DataFrame's column names if all are strings. Integers are usually positional."""
    names = list(getattr(x, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def reorder_columns[Input](x: Input, names: list[str] | None) -> Input:
    """Orders a DataFrame's columns by `names`. Any other `x` is returned unchanged."""
    received = get_column_names(x)
    if names is None or received is None or received == names:
        return x
    missing = sorted(set(names) - set(received))
    unexpected = sorted(set(received) - set(names))
    if missing or unexpected or len(set(names)) < len(received):
        raise ValueError(
            "Expected the columns that the model was trained on, once each. The table lacks "
            f"{missing[:5]}, and has {unexpected[:5]} in addition. Select or rename its "
            "columns, or pass an array to match by position. An estimator's Keras model takes the "
            "output of `preprocess`."
        )
    return cast("DataFrame", x)[list(names)]


def as_labels(y: object) -> np.ndarray:
    """Like `to_numpy`, but numbers in a list that also has strings are not cast to strings."""
    is_mixed = isinstance(y, list | tuple) and len({isinstance(label, str) for label in y}) > 1
    return np.array(y, object) if is_mixed else to_numpy(y)


def as_arrays(x: object, model: keras.Model) -> ArrayTree:
    """Converts `x` to one array per model input. A plain list is a list of samples."""
    if isinstance(x, tuple) and hasattr(x, "_fields"):  # The model may use the field names.
        return type(x)(*map(to_numpy, x))
    if isinstance(x, dict):
        return {key: to_numpy(value) for key, value in x.items()}
    if isinstance(x, list | tuple) and x:
        if inputs := getattr(model, "inputs", None):
            is_input_list = len(inputs) > 1 or (
                len(x) == 1 and np.ndim(x[0]) == len(inputs[0].shape)
            )
        else:
            is_input_list = all(len(getattr(item, "shape", ())) > 1 for item in x)
        if is_input_list:
            return [to_numpy(item) for item in x]
    return to_numpy(x)


def count_samples(x: ArrayTree) -> int:
    shapes = [array.shape for array in tree.flatten(x)]
    if () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(
            f"Every input must have the same number of samples. Received the shapes {shapes}."
        )
    return shapes[0][0]


def check_shape(x: ArrayTree, model: keras.Model) -> None:
    """Validates `x.shape` early, because Keras's errors are obscure inside compiled functions."""
    inputs = getattr(model, "inputs", None) or []
    if len(inputs) != 1 or not is_array(x):
        return
    expected = inputs[0].shape
    if x.shape == expected[1:] != (1,):
        raise ValueError(
            f"Expected inputs of shape {expected}. Received shape {x.shape}, which has no batch "
            "axis. Pass `x[None]` or, for a dataset, batch it first."
        )
    sizes = zip(expected[1:], x.shape[1:], strict=False)
    if len(expected) == len(x.shape) and any(size not in (None, actual) for size, actual in sizes):
        raise ValueError(f"Expected inputs of shape {expected}. Received shape {x.shape}.")


def slice_batch(batch: Batch, index: slice | np.ndarray) -> Batch:
    x = tree.map_structure(lambda array: array[index], batch.x)
    return Batch(x, batch.labels[index], batch.weights[index])


def concatenate_batches(batches: list[Batch]) -> Batch:
    x = tree.map_structure(_concatenate_padded, *(batch.x for batch in batches))
    _, labels, weights = zip(*batches, strict=True)
    return Batch(x, np.concatenate(labels), np.concatenate(weights))


def _concatenate_padded(*arrays: np.ndarray) -> np.ndarray:
    """Zero-pads sequences to a common length, as `padded_batch` does."""
    shapes = np.array([array.shape for array in arrays])
    paddings = shapes.max(axis=0) - shapes
    paddings[:, 0] = 0
    padded = [
        np.pad(array, [(0, width) for width in padding]) if padding.any() else array
        for array, padding in zip(arrays, paddings, strict=True)
    ]
    return np.concatenate(padded)


def densify_batch(batch: Batch) -> Batch:
    return batch._replace(x=tree.map_structure(to_dense_array, batch.x))


def to_dense_array(array: Array) -> np.ndarray:
    return cast(sparse.sparray, array).toarray() if sparse.issparse(array) else array


def count_values_per_sample(x: ArrayTree) -> int:
    return max(sum(math.prod(array.shape[1:]) for array in tree.flatten(x)), 1)


def split_batch(batch: Batch, batch_size: int) -> Iterator[Batch]:
    for start in range(0, len(batch.labels), batch_size):
        yield densify_batch(slice_batch(batch, slice(start, start + batch_size)))


def hash_samples(x: ArrayTree) -> np.ndarray:
    """Returns one hash per sample. It ignores trailing zeros, and rounds floats to float32."""
    hashes = [map(hash, _iterate_sample_keys(array)) for array in tree.flatten(x)]
    return np.fromiter(map(hash, zip(*hashes, strict=True)), "int64")


def factorize_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first index of each distinct key, and codes in order of first occurrence.

    Sorted order would not be reproducible, because hashes differ between processes.
    """
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.sort(first_indices), np.argsort(np.argsort(first_indices))[inverse]


def _iterate_sample_keys(array: Array) -> Iterator[object]:
    if sparse.issparse(array):
        size = _MAX_DENSE_VALUES // array.shape[1] + 1
        blocks = (array[start : start + size] for start in range(0, array.shape[0], size))
        return (key for block in blocks for key in _iterate_sample_keys(to_dense_array(block)))
    samples = array.reshape(len(array), -1)
    if array.dtype.kind in "OSU":
        return (
            tuple(value.encode() if isinstance(value, str) else value for value in sample)
            for sample in samples.tolist()
        )
    rounded = samples.astype("float32", copy=False)
    if array.dtype.kind in "iu" and not np.can_cast(array.dtype, "float32"):
        # float32 rounds integers above 2**24. The modulus exceeds any error, and avoids overflow.
        errors = (samples.astype("int64") - np.fmod(rounded, 2.0**48).astype("int64")) % 2**48
        return (
            (_to_unpadded_bytes(sample), error_key) if error_key else _to_unpadded_bytes(sample)
            for sample, error_key in zip(rounded, map(_to_unpadded_bytes, errors), strict=True)
        )
    return map(_to_unpadded_bytes, rounded)


def _to_unpadded_bytes(values: np.ndarray) -> bytes:
    return values.tobytes().rstrip(b"\0")


def is_array(value: object) -> bool:
    return hasattr(value, "shape") or sparse.issparse(value)
