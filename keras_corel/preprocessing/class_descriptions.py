"""Class names and descriptions as additional training texts."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np

from keras_corel.class_statistics import ClassStatistics
from keras_corel.data.texts import as_texts
from keras_corel.ops.similarity import normalize_numpy
from keras_corel.type_aliases import Label

type Descriptions = Mapping[Label, str | Sequence[str]] | Sequence[str]

# The minimum cosine between a centered name embedding and its centered class mean. With one sample
# per class, 90% of true intent names reach it and 90% of unrelated words do not.
_MIN_NAME_SIMILARITY = 0.12
_ACCEPT_ALL_FRACTION = 0.85  # If more than this fraction of the names pass, all are accepted.


def parse_descriptions(descriptions: Descriptions | None) -> list[tuple[str, Label]]:
    """Returns (text, label) pairs. In a list of class names, each name is its own description."""
    if descriptions is None:
        return []
    if hasattr(descriptions, "keys"):  # Includes a pandas Series.
        by_label = dict(cast(Mapping[Label, str | Sequence[str]], descriptions))
    elif np.ndim(descriptions) == 1:
        by_label = {name: split_name(name) for name in descriptions}
    else:
        raise TypeError(
            "`descriptions` must be a dict from each label to a text or a list of texts, or a "
            f"list of class names. Received: {descriptions!r:.100}"
        )
    pairs = []
    for label, value in by_label.items():
        texts = [text for text in as_texts([value] if np.ndim(value) == 0 else value) if text]
        if not texts:
            raise ValueError(f"Expected words that describe the class {label!r}. Received none.")
        pairs += [(text, label) for text in texts]
    return pairs


def split_name(label: Label) -> str:
    """Splits `lost_parcel` or `LostParcel` into words. Returns "" if `label` is not a string."""
    if not isinstance(label, str):
        return ""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", label)
    return " ".join(spaced.replace("_", " ").split())


def select_informative_names(
    labels: np.ndarray,
    embeddings: np.ndarray,
    class_indices: np.ndarray,
    encode: Callable[[list[str]], np.ndarray],
    mean: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the embeddings and class indices of the names that are similar to their class mean.

    `class_indices` gives each embedding's index into `labels`. Vectors are centered on `mean`,
    which defaults to the mean of the class means.
    """
    texts = [split_name(label) for label in labels.tolist()]
    # Skips names with no word, such as "C17", or no distinctive word, such as "class 1".
    keys = [" ".join(re.findall(r"\b[^\W\d]{2,}\b", text.lower())) for text in texts]
    key_counts = Counter(keys)
    candidates = np.flatnonzero([bool(key) and key_counts[key] == 1 for key in keys])
    if not len(candidates):
        return embeddings[:0], candidates
    name_embeddings = encode([texts[index] for index in candidates])
    statistics = ClassStatistics(len(labels), embeddings.shape[1])
    statistics.add(normalize_numpy(embeddings), class_indices, np.ones(len(class_indices)))
    class_means = statistics.compute_class_means()
    if mean is None:
        mean = class_means.mean(axis=0)
    name_directions = normalize_numpy(normalize_numpy(name_embeddings) - mean)
    class_directions = normalize_numpy(class_means[candidates] - mean)
    accepted = np.einsum("ij,ij->i", name_directions, class_directions) > _MIN_NAME_SIMILARITY
    accepted |= accepted.mean() > _ACCEPT_ALL_FRACTION
    return name_embeddings[accepted], candidates[accepted]
