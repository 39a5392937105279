"""Corrections for the sampling noise in a centroid that is the mean of few samples."""

import numpy as np

from keras_corel.ops.similarity import normalize_numpy

MAX_LOGIT_SCALE = 2**0.5
_MAX_BATCH_VALUES = 2**24


def compute_max_cosines(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The maximum dot product of each of `points` with `others`, in bounded memory."""
    batches = np.array_split(points, -(-len(points) * len(others) // _MAX_BATCH_VALUES))
    return np.concatenate([(batch @ others.T).max(axis=1) for batch in batches])


def compute_logit_scale(x: np.ndarray, max_cosine: float, reference_count: float) -> float:
    """The factor for cosines with the mean of `x`.

    Sampling noise inflates the norm of the mean, which lowers every cosine with it. The factor
    removes the noise in excess of that of a class with `reference_count` samples. It is capped at
    `max_cosine ** -0.5`, so that the nearest existing class keeps its samples.
    """
    if len(x) < 2:
        return 1.0
    squared_norm = np.square(x.mean(axis=0)).sum()
    noise = x.var(axis=0, ddof=1).sum() / len(x)
    if squared_norm <= noise:
        return 1.0
    corrected = squared_norm - noise * max(1 - len(x) / reference_count, 0)
    max_scale = np.clip(max_cosine, MAX_LOGIT_SCALE**-2, 1) ** -0.5
    return float(min(np.sqrt(squared_norm / corrected), max_scale))


def compute_leave_one_out_cosines(x: np.ndarray) -> np.ndarray:
    """The cosine of each sample with the mean of the other samples."""
    return np.einsum("ij,ij->i", normalize_numpy(x), normalize_numpy(x.sum(axis=0) - x))


def estimate_low_cosine(x: np.ndarray) -> float:
    """A normal estimate of the 10th percentile of a new sample's cosine with the mean of `x`."""
    cosines = compute_leave_one_out_cosines(x)
    return float(cosines.mean() - 1.3 * cosines.std(ddof=1))
