"""Indexing of samples by class label."""

import numpy as np


def group_indices(labels: np.ndarray) -> dict[int, np.ndarray]:
    """Maps each label to its sample indices, in time independent of the number of classes."""
    order = np.argsort(labels, kind="stable")
    classes, starts = np.unique(labels[order], return_index=True)
    return dict(zip(classes.tolist(), np.split(order, starts[1:]), strict=False))


def rank_within_class(labels: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sample indices sorted by label and then key, and the rank of each within its class."""
    order = np.lexsort((keys, labels))
    return order, np.arange(len(order)) - np.searchsorted(labels[order], labels[order])


def select_per_class(labels: np.ndarray, keys: np.ndarray, limit: int) -> np.ndarray:
    """Indices of the `limit` samples with the lowest keys per class, by class and then key."""
    order, ranks = rank_within_class(labels, keys)
    return order[ranks < limit]
