"""Converts text inputs to an array of strings."""

import os

import numpy as np
import pandas as pd
from keras import ops

_NUMERIC_DTYPES = ("integer", "floating", "mixed-integer-float")


def as_texts(X: object) -> np.ndarray:
    """Returns one string per sample, "" if missing or blank. A table's columns are joined."""
    if isinstance(X, os.PathLike | dict | set) or not hasattr(X, "__iter__"):
        raise TypeError(
            "Expected texts as a list, an array or a DataFrame column. Received a "
            f"{type(X).__name__}."
        )
    if isinstance(X, str | bytes):
        X = [X]
    elif ops.is_tensor(X):
        X = ops.convert_to_numpy(X)
    cells = np.asarray(X.to_numpy() if hasattr(X, "to_numpy") else list(X), object)
    if cells.ndim > 2:
        raise ValueError(f"Expected one text per sample. Received the shape {cells.shape}.")
    if cells.size > len(cells) and pd.api.types.infer_dtype(cells.ravel()) in _NUMERIC_DTYPES:
        raise ValueError("Expected texts. Received a table of numbers: use CorelClassifier.")
    samples = cells[:, None] if cells.ndim == 1 else cells
    texts = (
        "\n".join(filter(None, (_cell_to_text(cell, index) for cell in sample)))
        for index, sample in enumerate(samples)
    )
    return np.fromiter(texts, object, len(samples))


def _cell_to_text(cell: object, index: int) -> str:
    if isinstance(cell, bytes):
        try:
            return cell.decode().strip()
        except UnicodeDecodeError as error:
            raise ValueError(
                f"Expected UTF-8 at index {index}, but {error}. Decode it first."
            ) from None
    if not pd.api.types.is_scalar(cell):
        raise TypeError(f"Expected a text at index {index}. Received a {type(cell).__name__}.")
    return "" if pd.isna(cell) else str(cell).strip()
