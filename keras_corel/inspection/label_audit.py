"""Label error detection by an ensemble of leave-one-out classifiers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, cast

import numpy as np
from keras import tree
from scipy.special import expit, logit, logsumexp

from keras_corel.checks import check_count
from keras_corel.data.batches import Batch, count_values_per_sample, slice_batch, split_batch
from keras_corel.data.sampling import ReservoirSampler
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.introspection import has_categorical_inputs
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import Network, TrainedModel, find_network
from keras_corel.engine.routing import find_nearest_centroids
from keras_corel.engine.sample_order import iterate_in_fixed_order
from keras_corel.engine.solver import SolvedStatistics
from keras_corel.inspection.input_classifiers import MIN_CLASS_SIZE, InputClassifiers
from keras_corel.inspection.input_features import contains_tokens, to_feature_matrix
from keras_corel.layers.decision_rule import DEFAULT_TEMPERATURE
from keras_corel.layers.table_columns import TableColumns
from keras_corel.ops.discriminant import DiscriminantSolver
from keras_corel.ops.likelihood import ScoredSamples, fit_temperature
from keras_corel.ops.similarity import ABSENT_SCORE, normalize_numpy
from keras_corel.type_aliases import ArrayTree, InputData

# The number of reference samples that each sample is compared with.
_SUBSAMPLE_SIZE = 2**14
# Its weight is ten samples, so it matters only for small datasets.
_PRIOR_NOISE_RATE = 0.05
_MAX_SCORES_PER_BATCH = 2**22
_MAX_CALIBRATION_SCORES = 2**16


class Suspects(np.ndarray):
    """Sample indices, with the `score` and the `suggested` label of each."""

    # Both are None on a derived array, such as the result of `np.sort`.
    score: np.ndarray | None = None
    suggested: np.ndarray | None = None

    def __array_wrap__[ArrayT: np.ndarray](
        self, array: ArrayT, context: object = None, return_scalar: bool = False
    ) -> ArrayT:
        return cast(ArrayT, array[()] if return_scalar else np.asarray(array))

    # As in `np.ndarray`, the result's type depends on the index: a scalar or an array.
    def __getitem__(self, index: Any) -> Any:
        """A slice or a mask keeps the matching `score` and `suggested` entries."""
        result = np.asarray(self)[index]
        if np.ndim(result) != 1 or self.score is None or self.suggested is None:
            return result
        return _make_suspects(result, self.score[index], self.suggested[index])

    def copy(self, order: str | None = "C") -> Self:
        return self[np.arange(len(self))]

    def sort(self, *args: Any, **kwargs: Any) -> None:
        """Sorts in place, and permutes `score` and `suggested` to match."""
        result = self[np.argsort(np.asarray(self), *args, **kwargs)]
        self[:] = result
        self.__dict__ = getattr(result, "__dict__", {})

    def __reduce__(self) -> tuple[Callable[..., Suspects], tuple[np.ndarray | None, ...]]:
        return _make_suspects, (np.asarray(self), self.score, self.suggested)


def _make_suspects(indices: np.ndarray, score: np.ndarray, suggested: np.ndarray) -> Suspects:
    result = indices.view(Suspects)
    result.score = score
    result.suggested = suggested
    return result


@with_model_lock
def suspect_rows(
    model: TrainedModel,
    x: InputData,
    y: InputData | None = None,
    k: int = 20,
    *,
    layer: str | None = None,
) -> Suspects:
    """Label error detection: finds the samples most likely to be mislabelled, without training.

    Each sample is scored by leave-one-out centroids and by the other samples with similar inputs,
    so `x` may be the training data.

    Args:
        model: A trained model, or a fitted estimator.
        x: Samples, in a format that `update_centroids` accepts. A dataset must iterate in a fixed
            order.
        y: The labels, if `x` is not a dataset.
        k: The maximum number of samples to return.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        An array of sample indices, the most likely error first, with two attributes. `score`
        approximates the probability that the label is wrong. `suggested` is the most likely label,
        which may equal the given one if `score` is low.

    Examples:
        >>> y[7] = 0
        >>> found = kc.suspect_rows(model, x, y, k=1)
        >>> found.tolist(), found.suggested.tolist(), bool(found.score[0] > 0.9)
        ([7], ['dog'], True)
    """
    network = find_network(model, layer)
    k = check_count("k", k)
    network.layer.require_centroids()
    adapter = DataAdapter(network, x, y)
    ensemble = _LabelEnsemble(
        network, _iterate_indexed_batches(iterate_in_fixed_order(adapter), network)
    )
    result = [ensemble.score_labels(batch) for batch in _iterate_indexed_batches(adapter, network)]
    empty = np.empty(0, int), np.empty(0), np.empty(0, int)
    indices, log_odds, class_indices = map(np.concatenate, zip(empty, *result, strict=True))
    top_indices = np.argsort(-log_odds, kind="stable")[:k]
    probabilities = _compute_error_probabilities(
        log_odds, int(network.layer.has_centroid_mask.sum())
    )
    return _make_suspects(
        indices[top_indices],
        probabilities[top_indices],
        network.classes.decode_labels(class_indices[top_indices]),
    )


def _compute_error_probabilities(log_odds: np.ndarray, num_classes: int) -> np.ndarray:
    """The posterior probability of a label error, with the noise rate estimated by EM."""
    noise_rate = _PRIOR_NOISE_RATE
    for _ in range(20):
        probabilities = expit(log_odds + logit(noise_rate) - np.log(num_classes - 1))
        noise_rate = (probabilities.sum() + 10 * _PRIOR_NOISE_RATE) / (len(log_odds) + 10)
    return probabilities


def _iterate_indexed_batches(batches: Iterable[Batch], network: Network) -> Iterator[Batch]:
    """Yields the samples that can be scored, with `x` replaced by `(inputs, sample indices)`."""
    present = network.layer.has_centroid_mask
    start = 0
    for source_batch in batches:
        batch = source_batch._replace(
            x=(source_batch.x, start + np.arange(len(source_batch.labels)))
        )
        start += len(source_batch.labels)
        usable = present[batch.labels] & (batch.weights > 0)
        batch_size = _MAX_SCORES_PER_BATCH // max(len(present), network.layer.width)
        yield from split_batch(slice_batch(batch, usable), max(batch_size, 1))


class _LabelEnsemble:
    """The model and the `InputClassifiers`, each with a temperature fitted on a subsample."""

    def __init__(self, network: Network, batches: Iterable[Batch]) -> None:
        self.network = network
        layer = network.layer
        self.state = layer.get_state()
        centroids, counts = (self.state[name] for name in layer.scored_variable_names)
        self.centroids = layer.similarity_function.whiten(
            self.state, centroids.reshape(-1, layer.width)
        )
        self.counts = counts.ravel()
        self.solver = None
        if layer.similarity_function.is_solved:
            self.solver = SolvedStatistics.from_layer(layer).get_solver()
        sampler = ReservoirSampler(_SUBSAMPLE_SIZE)
        widths = set()
        for batch in batches:
            widths.add(count_values_per_sample(sampler.add(batch).x))
        self.input_classifiers: InputClassifiers | None = None
        self.temperatures = [DEFAULT_TEMPERATURE]
        if not widths:
            return
        subsample = sampler.get_samples()
        num_classes = layer.num_classes
        sizes = np.unique(subsample.labels, return_counts=True)[1]
        x, indices = subsample.x
        has_categories = has_categorical_inputs(network.model)
        self.token_flags = [contains_tokens(part, has_categories) for part in tree.flatten(x)]
        same_width = len(widths) == 1 or all(self.token_flags)
        if same_width and len(sizes) > 1 and np.median(sizes) >= MIN_CLASS_SIZE:
            self.input_classifiers = InputClassifiers(
                self._extract_features(x), subsample.labels, indices, num_classes
            )
            calibration_batch = slice_batch(
                subsample, slice(max(_MAX_CALIBRATION_SCORES // num_classes, 256))
            )
            self.temperatures = [
                _fit_member_temperature(x, calibration_batch.labels)
                for x in self._compute_member_scores(calibration_batch)
            ]
            # Memorized samples would make the model overconfident.
            self.temperatures[0] = max(self.temperatures[0], DEFAULT_TEMPERATURE)

    def score_labels(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sample indices, the log odds against each label, and the most likely classes."""
        scores = zip(self._compute_member_scores(batch), self.temperatures, strict=True)
        logits = np.sum([part / np.float64(temperature) for part, temperature in scores], axis=0)
        predictions = logits.argmax(axis=1)
        targets = (np.arange(len(logits)), batch.labels)
        target_scores = logits[targets]
        logits[targets] = -np.inf
        return batch.x[1], logsumexp(logits, axis=1) - target_scores, predictions

    def _compute_member_scores(self, batch: Batch) -> list[np.ndarray]:
        x, indices = batch.x
        scores = [self._score_leave_one_out(batch._replace(x=x))]
        if self.input_classifiers is not None:
            has_enough_samples = self.input_classifiers.counts[batch.labels, None] >= MIN_CLASS_SIZE
            result = self.input_classifiers.compute_scores(
                self._extract_features(x), batch.labels, indices
            )
            scores += [part * has_enough_samples for part in result]
        return scores

    def _score_leave_one_out(self, batch: Batch) -> np.ndarray:
        """The model's scores, with each sample excluded from its own centroid."""
        layer = self.network.layer
        state = self.state
        if self.solver is not None:
            return self._regress_leave_one_out(batch, self.solver)
        targets = np.arange(len(batch.labels)), batch.labels
        result = self.network.reduce(
            "scores and representations", lambda x, _: (layer.compute_scores(x), x), [batch]
        )
        scores, representations = result[:2]
        class_indices, sub_centroids = find_nearest_centroids(
            layer, state, batch._replace(x=representations)
        )
        centroid_indices = class_indices * layer.centroids_per_class + sub_centroids
        similarity = layer.similarity_function
        centroids = self.centroids[centroid_indices]
        counts = self.counts[centroid_indices]
        representations = similarity.whiten(state, representations)
        leave_one_out = (
            centroids + (centroids - representations) / np.maximum(counts - 1, 1)[:, None]
        )
        representations = similarity.project(representations)
        offsets, leave_one_out_offsets = (
            representations - similarity.project(x) for x in (centroids, leave_one_out)
        )
        score_drop = (
            np.einsum("ij,ij->i", leave_one_out_offsets, leave_one_out_offsets)
            - np.einsum("ij,ij->i", offsets, offsets)
        ) / 2
        target_scores = scores[targets] - score_drop
        scores[targets] = ABSENT_SCORE
        # A singleton class's centroid is the sample itself, which is no evidence for its label.
        scores[targets] = np.where(
            counts < 1.5, np.minimum(target_scores, scores.max(axis=1)), target_scores
        )
        return scores

    def _regress_leave_one_out(self, batch: Batch, solver: DiscriminantSolver) -> np.ndarray:
        """For `similarity="discriminant"`, whose covariance memorizes samples too."""
        merges = self.network.layer.decision_rule.merges
        features = normalize_numpy(self.network.encode(batch.x))
        outputs, leverages = solver.compute_ridge_outputs(features)
        scores = np.zeros_like(outputs)
        np.add.at(scores.T, merges.targets, outputs.T)
        # A leverage of 1 or more shows that the sample is not in the statistics.
        scores[np.arange(len(scores)), batch.labels] -= leverages * (leverages < 1)
        scores /= np.where(leverages < 1, 1 - leverages, 1).clip(0.05)[:, None]
        return np.where(self.network.layer.has_centroid_mask, scores, ABSENT_SCORE)

    def _extract_features(self, x: ArrayTree) -> np.ndarray:
        first_layer = self.network.model.layers[0]
        if isinstance(first_layer, TableColumns):
            return to_feature_matrix([first_layer.transform_numpy(x)], self.token_flags)
        return to_feature_matrix(tree.flatten(x), self.token_flags)


def _fit_member_temperature(scores: np.ndarray, labels: np.ndarray) -> float:
    target_scores = scores[np.arange(len(labels)), labels]
    ones = np.ones(len(labels))
    classes = np.broadcast_to(np.arange(scores.shape[1]), scores.shape)
    zeros = 0 * scores[0]
    samples = ScoredSamples(scores, classes, target_scores, ones, labels, ones)
    return fit_temperature(samples, zeros, zeros)[0]
