"""Augments few-shot classes of a table with the within-class residuals of the other classes."""

import numpy as np

from keras_corel.class_statistics import ClassStatistics
from keras_corel.data.batches import Batch, concatenate_batches, slice_batch

_MAX_SAMPLES_PER_CLASS = 200
_MAX_SAMPLE_COUNT = 20_000
_RESIDUAL_SCALE = 0.7  # Below 1, because each source sample has a residual of its own.


def augment_classes(samples: Batch, classes: np.ndarray, rng: np.random.Generator) -> Batch:
    """Returns `samples`, a table of floats, followed by synthetic samples of `classes`."""
    x, labels, weights = samples
    statistics = ClassStatistics(labels.max() + 1, x.shape[1])
    statistics.add(np.nan_to_num(x), labels, weights)
    count = min(_MAX_SAMPLES_PER_CLASS, _MAX_SAMPLE_COUNT // len(classes))
    indices = [np.resize(np.flatnonzero(labels == label), count) for label in classes]
    sources = slice_batch(samples, np.concatenate(indices))
    donors = rng.choice(np.flatnonzero(~np.isin(labels, classes)), len(sources.labels))
    residuals = np.nan_to_num(x[donors] - statistics.compute_class_means()[labels[donors]])
    augmented = (sources.x + _RESIDUAL_SCALE * residuals).clip(np.fmin.reduce(x), np.fmax.reduce(x))
    return concatenate_batches([samples, sources._replace(x=augmented.astype(x.dtype))])
