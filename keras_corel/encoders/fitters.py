"""The encoders and feature maps that an estimator puts before its `CentroidLayer`."""

import abc

import keras
import numpy as np

from keras_corel.data.batches import Batch, to_dense_array
from keras_corel.encoders.metric_learning import KERNEL_GAMMA, learn_metric
from keras_corel.layers.learned_metric import LearnedMetric
from keras_corel.layers.random_fourier_features import RandomFourierFeatures
from keras_corel.layers.table_columns import TableColumns
from keras_corel.ops.similarity import normalize_numpy
from keras_corel.preprocessing.base import Matrix

_EMBEDDING_FEATURE_COUNT = 4096
LEARNED_FEATURE_COUNT = 2048
_MAX_PROBE_COUNT = 1024


class EncoderFitter(abc.ABC):
    """Builds the layers from an estimator's preprocessed input to its features."""

    uses_labels = True  # If so, the scores of its training samples are optimistic.
    max_holdout_count = 1  # The number of encoders that may be fitted for calibration.
    can_refit = True
    iteration_count = 1

    @abc.abstractmethod
    def fit(self, samples: Batch, validation: Batch | None) -> list[keras.Layer]: ...


class EmbeddingFitter(EncoderFitter):
    """For pretrained embeddings. Only the kernel's width depends on the data."""

    uses_labels = False

    def __init__(self, input_layers: list[keras.Layer], seed: int, use_kernel: bool) -> None:
        self.input_layers = input_layers
        self.seed = seed
        self.use_kernel = use_kernel

    def fit(self, samples: Batch, validation: Batch | None) -> list[keras.Layer]:
        if not self.use_kernel:
            return self.input_layers
        probes = np.nan_to_num(select_probes(samples.x))
        return [*self.input_layers, build_feature_map(probes, _EMBEDDING_FEATURE_COUNT, self.seed)]


class MetricFitter(EncoderFitter):
    """For tables: kernel features under a learned metric."""

    max_holdout_count = 4

    def __init__(self, columns: TableColumns, seed: int) -> None:
        self.columns = columns
        self.seed = seed

    def fit(self, samples: Batch, validation: Batch | None) -> list[keras.Layer]:
        scaled = samples._replace(x=self.columns.transform_numpy(samples.x))
        metric = learn_metric(scaled, np.random.default_rng(self.seed))
        feature_map = RandomFourierFeatures(
            LEARNED_FEATURE_COUNT, KERNEL_GAMMA, normalize=False, seed=self.seed
        )
        return [self.columns, LearnedMetric.from_metric(metric), feature_map]


def select_probes(x: Matrix) -> np.ndarray:
    return to_dense_array(x[:: x.shape[0] // _MAX_PROBE_COUNT + 1])


def build_feature_map(vectors: np.ndarray, units: int, seed: int) -> RandomFourierFeatures:
    """Random Fourier features whose kernel width suits the directions of `vectors`."""
    variance = float(normalize_numpy(vectors).var(axis=0, ddof=1).sum())
    return RandomFourierFeatures(units, KERNEL_GAMMA / max(variance, 1e-6), seed=seed)
