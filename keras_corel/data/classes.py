"""The mapping between class names or labels and class indices."""

import ast
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from keras_corel.checks import check_count
from keras_corel.data.labels import is_text, validate_labels
from keras_corel.type_aliases import Label


class ClassIndex:
    """The classes of one model, in output order. A class keeps its index permanently.

    For a Keras model, a string is a class name and a number is always a class index. Estimators
    use `LabelIndex`, where a number is a label like any other.

    Args:
        count: The number of classes.
        names: One distinct name per class, or None.
        former: The class index of each name that `rename` replaced, which old data still uses.
    """

    def __init__(
        self,
        count: int,
        names: Iterable[object] | None = None,
        former: Mapping[str, int] | None = None,
    ) -> None:
        self.count = count
        self.former_names = dict(former or {})
        self.names = None if names is None else _validate_names(names, count)

    def decode_labels(self, indices: np.ndarray) -> np.ndarray:
        """Converts class indices to class names, if there are any."""
        return indices if self.names is None else self._name_array[indices]

    def is_labelled(self, y: np.ndarray) -> np.ndarray | bool:
        return True

    def encode_labels(self, y: np.ndarray, sample_count: int | None = None) -> np.ndarray:
        """Converts names, indices or one-hot labels to indices of shape `(sample_count,)`."""
        sample_count = len(y) if sample_count is None else sample_count
        if self.names is not None and is_text(y):
            y = _look_up_indices(as_text(y), self._index_by_label)
        return validate_labels(y, sample_count, self.count)

    def encode_label(self, label: object) -> int:
        if isinstance(label, str):
            index_by_label = self._index_by_label if self.names else {}
            return int(_look_up_indices(np.array([label]), index_by_label)[0])
        index = check_count("label", label, minimum=0)
        if index >= self.count:
            raise ValueError(f"`label` must be below {self.count}. Received: {label=}")
        return index

    def find_names(self, y: np.ndarray) -> Sequence[Label] | None:
        """Returns the sorted distinct names in `y`, or None if `y` holds class indices."""
        return sorted(set(as_text(y).flat)) if self.names is not None and is_text(y) else None

    def extend_classes(self, count: int, names: Sequence[Label] | None) -> ClassIndex:
        """Returns a copy with `count` more classes, whose `names` default to their indices."""
        if names is not None and self.names is None:
            raise ValueError(
                f"The model's classes have no names, so omit `class_names`. Received: {names}"
            )
        if names is None and self.names is not None:
            names = range(self.count, self.count + count)
        duplicates = sorted(set(map(str, names or ())).intersection(self.names or ()))
        if duplicates:
            raise ValueError(
                f"Expected the names of new classes. Received {duplicates[:5]}, which the model "
                "has. For existing classes, use `add_examples`."
            )
        names = None if names is None else [*(self.names or ()), *names]
        return ClassIndex(self.count + count, names, self.former_names)

    def has_label(self, label: object) -> bool:
        """Whether `label` is a current name, a former name or a valid class index."""
        if isinstance(label, str):
            return label in self._index_by_label
        return label in range(self.count)

    def rename(self, index: int, name: str) -> None:
        """Renames class `index`. Unnamed classes first get their indices as names."""
        names = list(self.names or map(str, range(self.count)))
        if name in names[:index] + names[index + 1 :]:
            raise ValueError(
                f"Expected an unused class name. Received {name!r}, which is taken. To combine "
                "two classes, use `merge_classes`."
            )
        if self.names is not None:
            self.former_names = self.former_names | {names[index]: index}
        self.former_names.pop(name, None)
        self.set_names([*names[:index], name, *names[index + 1 :]])

    def set_names(self, names: list[str]) -> None:
        self.names = names
        for cached_name in ("_index_by_label", "_name_array"):
            vars(self).pop(cached_name, None)

    @functools.cached_property
    def _index_by_label(self) -> dict[Label, int]:
        current = [(name, index) for index, name in enumerate(self.names or ())]
        return dict([*self.former_names.items(), *current])

    @functools.cached_property
    def _name_array(self) -> np.ndarray:
        return np.array(self.names, object)


class LabelIndex(ClassIndex):
    """Classes identified by `labels` of any type. If `has_unlabelled`, -1 means unlabelled."""

    def __init__(
        self,
        labels: np.ndarray,
        has_unlabelled: bool = False,
        former: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(len(labels), labels.tolist(), former)
        self.labels = labels
        self.has_unlabelled = has_unlabelled

    def decode_labels(self, indices: np.ndarray) -> np.ndarray:
        return self.labels[indices]

    def is_labelled(self, y: np.ndarray) -> np.ndarray | bool:
        return ~is_unlabelled(y) if self.has_unlabelled else True

    def encode_labels(self, y: np.ndarray, sample_count: int | None = None) -> np.ndarray:
        """Unlabelled samples get index 0, so mask the result with `is_labelled`."""
        index_by_label = self._index_by_label | ({-1: 0} if self.has_unlabelled else {})
        sample_count = len(y) if sample_count is None else sample_count
        return validate_labels(_look_up_indices(y, index_by_label), sample_count, self.count)

    def encode_label(self, label: object) -> int:
        if np.ndim(cast(ArrayLike, label)):
            raise ValueError(f"Expected one label. Received {label!r:.200}: pass one per call.")
        return int(_look_up_indices(np.array([label], object), self._index_by_label)[0])

    def find_names(self, y: np.ndarray) -> list[Label]:
        import pandas as pd
        from sklearn.utils.multiclass import unique_labels

        if pd.isna(y).any():
            raise ValueError(f"Sample {pd.isna(y).argmax()} has no label. Remove such samples.")
        labelled = y.ravel()[np.broadcast_to(self.is_labelled(y), y.size)]
        return unique_labels(np.array(labelled.tolist())).tolist()

    def extend_classes(self, count: int, names: Sequence[Label] | None) -> LabelIndex:
        from sklearn.utils.multiclass import unique_labels

        if names is None:
            raise ValueError("An estimator's new classes need labels. Received none: pass `y`.")
        unique_labels(self.labels, np.array(names))  # Raises for a mix of strings and numbers.
        super().extend_classes(count, names)
        labels = np.concatenate([self.labels, np.array(names)])
        return LabelIndex(labels, self.has_unlabelled, self.former_names)

    def has_label(self, label: object) -> bool:
        return label in self._index_by_label

    def replace_label(self, index: int, label: Label) -> np.ndarray:
        """Returns a copy of `labels` with `label` at `index`."""
        from sklearn.utils.multiclass import type_of_target

        has_string_labels = isinstance(self.labels[0], str)
        is_valid = (
            np.isscalar(label)
            and isinstance(label, str) == has_string_labels
            and type_of_target([label]) == "binary"  # A non-integer float is "continuous".
            and np.all(self.is_labelled(np.array([label])))
        )
        if not is_valid:
            raise ValueError(
                "Expected a label of the same kind as the others, such as "
                f"{self.labels.tolist()[0]!r}. Received: {label!r}"
            )
        if not (has_string_labels or isinstance(label, bool | np.bool_)):
            label = int(label)
        labels = self.labels.astype(np.result_type(self.labels, np.array(label)))
        labels[index] = label
        return labels

    @functools.cached_property
    def _index_by_label(self) -> dict[Label, int]:
        parse_name = str if isinstance(self.labels[0], str) else ast.literal_eval
        former = {parse_name(name): index for name, index in self.former_names.items()}
        return {**former, **{label: index for index, label in enumerate(self.labels.tolist())}}


def is_unlabelled(y: np.ndarray) -> np.ndarray:
    """Returns a mask of the labels that equal the number -1."""
    if is_text(y) and (y == "-1").any():
        raise ValueError(
            "Received the string label '-1', which could be a class or a missing label. Mark "
            "unlabelled samples with the number -1, in an array of dtype object."
        )
    return np.ravel(y == -1)


def as_text(y: np.ndarray) -> np.ndarray:
    """Converts labels to strings, decoding the bytes that TensorFlow returns."""
    texts = [x.decode() if isinstance(x, bytes) else str(x) for x in y.ravel().tolist()]
    return np.array(texts, object).reshape(y.shape)


def _look_up_indices(y: np.ndarray, index_by_label: Mapping[Label, int]) -> np.ndarray:
    labels = y.ravel().tolist()
    try:
        return np.array([index_by_label[label] for label in labels], int).reshape(y.shape)
    except KeyError as error:
        raise ValueError(
            f"No class is named {error.args[0]!r}. The first names are "
            f"{list(index_by_label)[:10]}. For a new class, use `add_classes`."
        ) from None


def _validate_names(names: Iterable[object], class_count: int) -> list[str]:
    texts = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(texts) != class_count or len(set(texts)) != class_count:
        raise ValueError(
            f"Expected {class_count} distinct class names, one per class. Received {len(texts)}, "
            f"of which {len(set(texts))} are distinct: {texts[:10]}"
        )
    return texts
