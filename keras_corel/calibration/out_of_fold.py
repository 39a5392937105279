"""Selects the regularization and calibrates a layer from out-of-fold scores."""

import functools
import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from keras_corel.calibration.held_out import compute_threshold
from keras_corel.data.batches import Batch, concatenate_batches, slice_batch
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.network import Network
from keras_corel.engine.refresh import ClassTotals, fit_sub_centroids, set_centroids
from keras_corel.engine.solver import SolvedStatistics, normalize_features
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.ops.likelihood import (
    MAX_SCORED_CLASSES,
    ScoredSamples,
    compute_centered_logs,
    compute_log_loss,
    concatenate_scores,
)

# With a smaller value, float32 rounding of the statistics would change scores noticeably.
_REGULARIZATION_GRID = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
# Regularization weakens rejection, so each step up the grid must lower the log-loss by this much.
_GRID_STEP_PENALTY = 0.01
# Comparing values of the regularization is paired, so it needs fewer samples than calibration.
_MAX_SELECTION_SAMPLES = 800
_MIN_SELECTION_SAMPLES = 20
_MAX_VALIDATION_SAMPLES = 10_000  # Their features stay in memory.


@dataclass
class _Split:
    """The statistics of all training samples under one encoder, and the folds to score."""

    network: Network
    statistics: SolvedStatistics
    folds: list[Batch]
    contains_folds: bool
    _views: dict[float, SolvedStatistics] = field(default_factory=dict)
    _scores: dict[tuple[int, float], ScoredSamples] = field(default_factory=dict)

    def get_view(self, regularization: float) -> SolvedStatistics:
        if regularization not in self._views:
            # Each view holds a factorization, and the search returns to the previous one at most.
            self._views = dict(list(self._views.items())[-1:])
            view = self.statistics.with_regularization(regularization, "float32")
            self._views[regularization] = view
        return self._views[regularization]

    def score_fold(self, index: int, regularization: float) -> ScoredSamples:
        if (key := (index, regularization)) not in self._scores:
            solver = self.get_view(regularization).get_solver()
            self._scores[key] = solver.score_samples(*self.folds[index], self.contains_folds)
        return self._scores[key]


class Calibrator:
    """Fits a layer's state, regularization, priors, temperature, threshold and quantiles.

    Args:
        layer: The layer to fit. Every network that this is given ends in it.
        samples: The training samples, with a mean weight of 1.
        class_sizes: The empirical priors, up to a constant factor.
    """

    def __init__(self, layer: CentroidLayer, samples: Batch, class_sizes: np.ndarray) -> None:
        self.layer = layer
        self.samples = samples
        self.class_sizes = class_sizes
        self.scored_count = 0
        self._splits: list[_Split] = []
        self._scores: list[ScoredSamples] = []

    def add_folds(self, network: Network, folds: list[np.ndarray]) -> None:
        """Adds folds of sample indices, which the encoder of `network` has not trained on."""
        if not folds:
            return
        indices = np.concatenate(folds)
        held_out = slice_batch(self.samples, indices)
        if self.layer.similarity_function.is_solved:
            self._add_split(network, held_out, [len(fold) for fold in folds], True)
            return
        is_training = np.isin(np.arange(len(self.samples.labels)), indices, invert=True)
        self._score_held_out(network, slice_batch(self.samples, is_training), held_out)

    def add_validation(self, network: Network, validation: Batch) -> None:
        if self.layer.similarity_function.is_solved:
            order = np.random.default_rng(0).permutation(len(validation.labels))
            validation = slice_batch(validation, np.sort(order[:_MAX_VALIDATION_SAMPLES]))
            self._add_split(network, validation, [len(validation.labels)], False)
        else:
            self._score_held_out(network, self.samples, validation)

    def fit(self, network: Network, is_added: np.ndarray) -> ScoredSamples | None:
        """Fits the layer behind the final encoder, and returns the out-of-fold scores, if any.

        `is_added` marks the classes that have too few samples to be given a prior.
        """
        layer = self.layer
        rule = layer.decision_rule
        if layer.similarity_function.is_solved:
            layer.regularization = self._select_regularization()
            self._scores = self._score_folds(layer.regularization, math.inf)
            if self._splits and self._splits[-1].network is network:
                solved = self._splits[-1].statistics.with_regularization(layer.regularization)
            else:
                solved = self._accumulate_statistics(network)
            self._splits.clear()
            solved.write_to(layer, is_added)
            rule.set_sizes(self.class_sizes)
            is_added = is_added | (solved.statistics.counts == 0)
        else:
            self._set_centroids(network, self.samples)
        rule.mark_added(np.flatnonzero(is_added))
        if not self.scored_count:
            return None
        scores = concatenate_scores(self._scores)
        accept = rule.get_feasible_acceptance(scores.weights)
        rule.calibrate(scores, accept and compute_threshold(scores, accept))
        return scores

    def _add_split(
        self, network: Network, held_out: Batch, fold_sizes: list[int], contains_folds: bool
    ) -> None:
        encoded = DataAdapter(network, *held_out).iterate_encoded()
        features = normalize_features(concatenate_batches(list(encoded)))
        bounds = itertools.pairwise(np.cumsum([0, *fold_sizes]))
        folds = [slice_batch(features, slice(start, end)) for start, end in bounds]
        statistics = self._accumulate_statistics(network)
        self._splits.append(_Split(network, statistics, folds, contains_folds))
        self.scored_count += len(features.labels)

    def _accumulate_statistics(self, network: Network) -> SolvedStatistics:
        layer = self.layer
        assert layer.regularization is not None
        statistics = SolvedStatistics.make_empty(
            layer.num_classes, layer.width, layer.regularization
        )
        return statistics.add_batches(DataAdapter(network, *self.samples).iterate_encoded())

    def _score_folds(self, regularization: float, max_count: float) -> list[ScoredSamples]:
        scores: list[ScoredSamples] = []
        for split in self._splits:
            for fold_index in range(len(split.folds)):
                if sum(len(part.labels) for part in scores) < max_count:
                    scores.append(split.score_fold(fold_index, regularization))
        return scores

    def _select_regularization(self) -> float:
        """Moves along the grid from the layer's value for as long as the log-loss falls."""
        assert self.layer.regularization is not None
        if self.scored_count < _MIN_SELECTION_SAMPLES:
            return self.layer.regularization
        log_sizes = compute_centered_logs(self.class_sizes)

        @functools.cache
        def compute_loss(index: int) -> float:
            if index not in range(len(_REGULARIZATION_GRID)):
                return math.inf
            try:
                scores = self._score_folds(_REGULARIZATION_GRID[index], _MAX_SELECTION_SAMPLES)
            except np.linalg.LinAlgError:  # The value is too small for float32.
                return math.inf
            loss = compute_log_loss(concatenate_scores(scores), log_sizes)
            return loss + _GRID_STEP_PENALTY * index

        start = int(np.searchsorted(_REGULARIZATION_GRID[:-1], self.layer.regularization))
        best = start
        for step in (1, -1):
            while compute_loss(best + step) < compute_loss(best):
                best += step
            if best != start:
                break
        return _REGULARIZATION_GRID[best]

    def _score_held_out(self, network: Network, training: Batch, held_out: Batch) -> None:
        """For a similarity that cannot subtract samples exactly."""
        self._set_centroids(network, training)
        scores = network.score_samples(DataAdapter(network, *held_out), MAX_SCORED_CLASSES)
        self._scores.append(scores)
        self.scored_count += len(scores.labels)

    def _set_centroids(self, network: Network, samples: Batch) -> None:
        encoded = DataAdapter(network, *samples).iterate_encoded()
        fit_sub_centroids(
            self.layer, set_centroids(network, encoded, ClassTotals(self.class_sizes))
        )
