"""Validation of labels and sample weights."""

import numpy as np

# The value of `num_classes` while the number of classes is unknown.
UNKNOWN_CLASS_COUNT = 2**31


def validate_labels(y: np.ndarray, sample_count: int, num_classes: int) -> np.ndarray:
    """Converts integer or one-hot labels to class indices of shape `(sample_count,)`."""
    _check_length("label", y, sample_count)
    if is_text(y):
        raise ValueError(
            "Labels must be class indices from 0 here. Received text or objects, such as "
            f"{y.ravel()[:1].tolist()}. Pass `class_names=` to CentroidLayer and "
            "`class_numbers(model, labels)` to `fit`, or use CorelClassifier, which accepts any "
            "labels."
        )
    if is_one_hot(y):
        return _decode_one_hot(y, num_classes)
    if y.size != sample_count:
        raise ValueError(f"Labels must have shape (n,), (n, 1) or one-hot. Received {y.shape}.")
    y = y.reshape(-1)
    y = y.astype("int64") if y.dtype.kind != "f" else y
    invalid = y[~((y >= 0) & (y < num_classes) & (y == np.floor(y)))]
    if invalid.size:
        raise ValueError(
            f"Labels must be integers from 0 to {num_classes - 1}. Received {invalid[0]} "
            f"({invalid.size} invalid in total). Index the classes from 0, or increase "
            "`num_classes`."
        )
    return y.astype("int64")


def is_one_hot(y: np.ndarray) -> bool:
    return y.ndim == 2 and y.shape[1] > 1


def is_text(y: np.ndarray) -> bool:
    return y.dtype.kind not in "biuf"


def _decode_one_hot(y: np.ndarray, num_classes: int) -> np.ndarray:
    if num_classes not in (y.shape[1], UNKNOWN_CLASS_COUNT):
        raise ValueError(
            f"One-hot labels must have {num_classes} columns. Received shape {y.shape}. Check "
            "`num_classes`, or pass class indices."
        )
    invalid = np.flatnonzero(~((y >= 0).all(axis=1) & np.isclose(y.sum(axis=1), 1, atol=1e-2)))
    if invalid.size:
        raise ValueError(
            f"Each one-hot label must be non-negative and sum to 1. Sample {invalid[0]} has "
            f"{y[invalid[0]]}. Assign each sample to one class."
        )
    return y.argmax(axis=1)


def validate_weights(weights: np.ndarray | None, sample_count: int) -> np.ndarray:
    if weights is None:
        return np.broadcast_to(1.0, sample_count)
    _check_length("sample weight", weights, sample_count)
    if weights.size != sample_count or weights.dtype.kind not in "biuf":
        raise ValueError(
            f"Expected one number per sample as `sample_weight`. Received {weights.dtype} of shape "
            f"{weights.shape}."
        )
    weights = weights.reshape(-1).astype("float64")
    invalid = weights[~(np.isfinite(weights) & (weights >= 0))]
    if invalid.size:
        raise ValueError(f"Sample weights must be finite and at least 0. Received {invalid[0]}.")
    return weights


def _check_length(name: str, values: np.ndarray, sample_count: int) -> None:
    if values.ndim == 0:
        raise ValueError(
            f"Expected a {name} for each sample. Received a single value. Pass a list of them. "
            "For a dataset, batch it first: `dataset.batch(128)`."
        )
    if len(values) != sample_count:
        raise ValueError(
            f"Expected one {name} for each of the {sample_count} samples. Received {len(values)}: "
            "the lengths must be equal."
        )
