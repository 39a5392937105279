"""Converts any model's inputs to one feature matrix, for methods that use no encoder."""

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize

from keras_corel.data.classes import as_text

_MAX_FEATURE_COUNT = 1024


def contains_tokens(array: np.ndarray, model_reads_tokens: bool) -> bool:
    if array.dtype.kind in "OSU":
        return True
    return model_reads_tokens and array.ndim <= 2 and bool((array % 1 == 0).all())


def to_feature_matrix(arrays: list[np.ndarray], token_flags: list[bool]) -> np.ndarray:
    """Hashes tokens to a bag of words, and sums adjacent columns beyond `_MAX_FEATURE_COUNT`."""
    flattened = (array.reshape(len(array), -1) for array in arrays)
    matrices = [
        _hash_tokens(x) if has_tokens else x
        for x, has_tokens in zip(flattened, token_flags, strict=True)
    ]
    features = np.nan_to_num(np.concatenate(matrices, axis=1, dtype="float32"), False, 0, 0, 0)
    step = -(-features.shape[1] // _MAX_FEATURE_COUNT)
    if step > 1:
        return np.add.reduceat(features, np.arange(0, features.shape[1], step), 1)
    return features


def _hash_tokens(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind in "OSU":
        vectorizer = HashingVectorizer(
            n_features=_MAX_FEATURE_COUNT, token_pattern=r"\w+", binary=True
        )
        return vectorizer.transform(map(" ".join, as_text(samples))).toarray()
    features = np.zeros((len(samples), _MAX_FEATURE_COUNT), "float32")
    tokens = np.nan_to_num(samples).astype(int)
    np.put_along_axis(features, tokens % _MAX_FEATURE_COUNT, 1, axis=1)
    features[:, 0] = 0  # Padding.
    return normalize(features)
