"""The one procedure that fits every estimator's Keras classifier."""

import math
from dataclasses import dataclass

import keras
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from keras_corel.calibration.out_of_fold import Calibrator
from keras_corel.data.batches import Batch, slice_batch
from keras_corel.data.splitting import SMALL_DATASET_SIZE, make_folds, make_holdouts
from keras_corel.encoders.fitters import EncoderFitter
from keras_corel.engine.network import Network, find_network
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.layers.nearest_centroid import NearestCentroid
from keras_corel.ops.likelihood import ScoredSamples
from keras_corel.preprocessing.base import Matrix

# Small folds make out-of-fold scores close to those of the final model, and cost no more.
_MAX_FOLD_SIZE = 200
_MAX_FOLD_FRACTION = 0.1
_MIN_FOLD_COUNT = 10
_MAX_SCORED_SAMPLES = 2000
_MIN_SCORED_SAMPLES = 600  # Up to this count, a fast encoder is fitted again on another holdout.


@dataclass
class TrainingSet:
    """Preprocessed samples with class indices.

    Attributes:
        samples: The labelled samples, and then any auxiliary ones, such as class names and
            pseudo-labelled samples. Those are learned but never scored, and leave the priors alone.
        groups: A group index for each labelled sample.
        validation: Samples to calibrate on, in place of folds.
        candidates: The indices of the samples that may be scored. None stands for all.
        class_sizes: The empirical priors. By default they are the labelled samples' total weights.
        is_added: A mask of the classes that get no prior, as after `add_classes`.
        unlabelled: Samples without labels, which only the column scaling uses.
    """

    samples: Batch
    groups: np.ndarray
    validation: Batch | None = None
    candidates: np.ndarray | None = None
    class_sizes: np.ndarray | None = None
    is_added: np.ndarray | None = None
    unlabelled: Matrix | None = None

    @property
    def labelled(self) -> Batch:
        return slice_batch(self.samples, slice(len(self.groups)))


def stack_samples(first: Matrix, second: Matrix) -> Matrix:
    if sparse.issparse(first):
        return sparse.vstack([first, second])
    return np.concatenate([first, second])


def encode_groups(groups: ArrayLike, sample_count: int) -> np.ndarray:
    """Group labels of any type as indices."""
    values = np.asarray(groups)
    if values.shape not in ((sample_count,), (sample_count, 1)):
        raise ValueError(
            f"Expected one entry of `groups` for each of the {sample_count} samples. Received "
            f"shape {values.shape}."
        )
    indices = pd.factorize(values.ravel())[0]
    if (indices < 0).any():
        raise ValueError(
            f"Sample {indices.argmin()} has a missing value in `groups`. Give each sample that "
            "belongs to no group a value of its own."
        )
    return indices


def fit_classifier(
    fitter: EncoderFitter, layer: CentroidLayer, data: TrainingSet, seed: int
) -> tuple[keras.Model, ScoredSamples | None]:
    """Fits an encoder and then `layer`. Returns the model and its out-of-fold scores, if any."""
    samples = data.samples._replace(weights=data.samples.weights / data.samples.weights.mean())
    labelled = data.labelled
    class_sizes = data.class_sizes
    if class_sizes is None:
        class_sizes = np.bincount(labelled.labels, labelled.weights, layer.num_classes)
    calibrator = Calibrator(layer, samples, class_sizes)

    def fit_network(training: Batch, validation: Batch | None = None) -> Network:
        inputs = keras.Input(samples.x.shape[1:])
        encoder = fitter.fit(training, validation)
        return find_network(keras.Sequential([inputs, *encoder, layer, NearestCentroid()]))

    if data.validation is not None:
        network = fit_network(samples, data.validation)
        calibrator.add_validation(network, data.validation)
    elif not fitter.uses_labels or data.candidates is not None:
        network = fit_network(samples)
        calibrator.add_folds(network, _choose_folds(data, data.candidates, seed))
    else:
        holdouts = make_holdouts(labelled.labels, data.groups, seed)
        for holdout in holdouts[: fitter.max_holdout_count]:
            is_training = np.isin(np.arange(len(samples.labels)), holdout, invert=True)
            network = fit_network(slice_batch(samples, is_training), slice_batch(samples, holdout))
            calibrator.add_folds(network, _choose_folds(data, holdout, seed))
            if calibrator.scored_count >= _MIN_SCORED_SAMPLES:
                break
        is_small = len(np.unique(data.groups)) <= SMALL_DATASET_SIZE
        if not holdouts or (is_small and fitter.can_refit):
            network = fit_network(samples)
    is_added = np.zeros(layer.num_classes, bool) if data.is_added is None else data.is_added
    return network.model, calibrator.fit(network, is_added)


def _choose_folds(data: TrainingSet, candidates: np.ndarray | None, seed: int) -> list[np.ndarray]:
    sample_count = len(data.groups)
    fold_size = np.clip(_MAX_FOLD_FRACTION * sample_count, 1, _MAX_FOLD_SIZE)
    fold_count = math.ceil((sample_count if candidates is None else len(candidates)) / fold_size)
    labels = data.samples.labels[:sample_count]
    folds = make_folds(labels, data.groups, fold_count, seed, candidates)
    # With few large groups, several folds are needed whatever their size.
    counts = np.cumsum([len(fold) for fold in folds])
    return folds[: max(int(np.searchsorted(counts, _MAX_SCORED_SAMPLES)) + 1, _MIN_FOLD_COUNT)]
