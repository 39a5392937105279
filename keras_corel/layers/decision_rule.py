"""Converts similarities to a class, a confidence and a rejection decision."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_corel.data.classes import ClassIndex
from keras_corel.layers.merges import MergeMapping
from keras_corel.layers.traces import TraceRegistry
from keras_corel.layers.variables import ObservedVariable, VariableStore
from keras_corel.ops import conformal
from keras_corel.ops.likelihood import ScoredSamples, compute_centered_logs, fit_temperature
from keras_corel.ops.similarity import ABSENT_SCORE
from keras_corel.type_aliases import Label, Tensor

Priors = str | Sequence[float] | Mapping[Label, float]

DEFAULT_ACCEPTANCE_RATE = (
    0.95  # Default fraction of in-distribution samples that the threshold accepts.
)
DEFAULT_TEMPERATURE = 0.1  # Suits cosine similarity; `calibrate` replaces it.
_NO_THRESHOLD = 1e30  # Unreachable, so a previously traced step rejects every sample.
_MIN_IMBALANCE_RATIO = 1.2  # Smaller class size ratios count as balanced, as in a random split.


class Calibration(NamedTuple):
    """The temperature and rejection threshold that `calibrate` fits."""

    temperature: float
    threshold: float | None


class CalibrationState(NamedTuple):
    """All calibrated values, in the argument order of `DecisionRule.set`."""

    calibration: Calibration
    offsets: np.ndarray
    quantiles: np.ndarray


class DecisionRule:
    """A centroid layer's priors, class merges, temperature, threshold and conformal quantiles.

    A score is a similarity plus the class offset, and the prediction is always the highest score.
    The offsets are log priors scaled to the units of the similarities. Rejection uses only the in-
    distribution score, so that priors do not penalise samples of rare classes.

    A class added from a few samples has no prior, because its frequency is unknown. It is predicted
    exactly where it has the highest similarity.
    """

    def __init__(
        self, num_classes: int, priors: str | list[float], inverse_temperature: float
    ) -> None:
        self.priors = priors
        self.inverse_temperature = inverse_temperature  # The loss's default.
        self.log_sizes = ObservedVariable((num_classes,), "log_sizes")  # Read by the loss.
        self.offsets = ObservedVariable((num_classes,), "offsets")
        self.is_added = ObservedVariable((num_classes,), "unsized")  # 1 for an added class.
        self.temperature = ObservedVariable((), "temperature", unset_value=DEFAULT_TEMPERATURE)
        self.threshold = ObservedVariable((), "threshold", unset_value=_NO_THRESHOLD)
        # The last requested `accept`, used to recompute the threshold.
        self.acceptance_rate = ObservedVariable((), "accept", unset_value=DEFAULT_ACCEPTANCE_RATE)
        # Per coverage level, the minimum log probability of a class in a prediction set.
        self.quantiles = ObservedVariable(
            conformal.MISCOVERAGE_RATES.shape, "floors", unset_value=conformal.NO_QUANTILE
        )
        self.merge_shifts = ObservedVariable((num_classes,), "shifts")
        self.merges = MergeMapping(num_classes)
        self._traces = TraceRegistry()
        for variable in self.variables:
            variable.on_assign = self._invalidate_stale_traces
        self.merge_shifts.on_assign = self._update_merges
        # Format 2 applied offsets to predictions but not to scores. See `legacy_state.py`.
        self.serving_offsets: np.ndarray | None = None

    @property
    def variables(self) -> list[ObservedVariable]:
        per_class = [self.log_sizes, self.offsets, self.is_added, self.merge_shifts]
        return [*per_class, self.temperature, self.threshold, self.acceptance_rate, self.quantiles]

    def _update_merges(self, shifts: np.ndarray) -> None:
        self.merges.set(shifts)
        self._invalidate_stale_traces()

    def _invalidate_stale_traces(self, *_: object) -> None:
        self._traces.invalidate_stale(self._get_conditions())

    # Tensor operations. ---------------------------------------------------------------------------

    def record_trace(self, rejects: bool = False) -> None:
        """Record the assumptions of a traced step. It depends on the threshold if `rejects`."""
        self._traces.record(self._get_conditions() - (set() if rejects else {"threshold"}))

    def _get_conditions(self) -> set[str]:
        conditions = {
            "equal sizes": not self.log_sizes.is_set,
            "no offsets": not self.offsets.is_set,
            "no added classes": not self.has_added_classes,
            "threshold": self.threshold.is_set,
            f"merges {hash(self.merges.key)}": True,
        }
        return {condition for condition, holds in conditions.items() if holds}

    @property
    def has_added_classes(self) -> bool:
        return self.offsets.is_set and self.is_added.is_set

    def compute_scores(self, similarities: Tensor) -> Tensor:
        return self.merges.reduce_scores(
            similarities + self.offsets + self._compute_added_offsets(similarities)
        )

    def compute_similarities(self, scores: Tensor) -> Tensor:
        """Invert `scores`. Merged classes remain merged."""
        values = scores - self.offsets
        return values - self._compute_added_offsets(values) if self.has_added_classes else values

    def _compute_added_offsets(self, similarities: Tensor) -> Tensor:
        """Per-sample offset of added classes: the gain in the best other score from `offsets`."""
        if not self.has_added_classes:
            return 0.0
        others = similarities + self.is_added * ABSENT_SCORE
        added_offset = ops.max(others + self.offsets, axis=1) - ops.max(others, axis=1)
        return ops.expand_dims(added_offset, 1) * self.is_added

    def compute_probabilities(self, scores: Tensor) -> Tensor:
        return ops.softmax(scores / self.temperature)

    def is_known(self, in_distribution_scores: Tensor) -> Tensor:
        return in_distribution_scores >= self.threshold

    def compute_confidence(self, scores: Tensor) -> Tensor:
        """The probability of the predicted class."""
        return ops.max(self.compute_probabilities(scores), axis=-1)

    def invalidate(self) -> None:
        """Clear the threshold and quantiles after a weight or centroid change. Traceable."""
        self.threshold.assign(_NO_THRESHOLD)
        self.invalidate_quantiles()

    # Host operations. ----------------------------------------------------------------------------

    @property
    def calibration(self) -> Calibration:
        return self.make_calibration(self.temperature.numpy(), self.threshold.numpy())

    def make_calibration(self, temperature: float, threshold: float) -> Calibration:
        """Build a `Calibration` from variable values, mapping an unset threshold to None."""
        return Calibration(
            float(temperature),
            None if threshold == self.threshold.unset_value else float(threshold),
        )

    def compute_log_sizes(self, sizes: np.ndarray) -> np.ndarray:
        log_sizes = compute_centered_logs(sizes)
        return log_sizes * (
            self.priors != "uniform" and np.ptp(log_sizes) >= np.log(_MIN_IMBALANCE_RATIO)
        )

    def has_priors_for(self, sizes: np.ndarray) -> bool:
        return not isinstance(self.priors, str) or bool(self.compute_log_sizes(sizes).any())

    def set_sizes(self, sizes: np.ndarray, training_samples: ScoredSamples | None = None) -> None:
        """Reset the calibration for classes whose total training weights are `sizes`.

        The scale of the similarities depends on the encoder, so the prior coefficient is fitted on
        `training_samples`. Without them, `DEFAULT_TEMPERATURE` is the scale.
        """
        log_sizes = self.compute_log_sizes(sizes)
        scale = DEFAULT_TEMPERATURE
        prior_coefficient = 0.0
        if training_samples is not None:
            scale, prior_coefficient = fit_temperature(
                training_samples, compute_centered_logs(sizes), log_sizes
            )
        self.log_sizes.assign(log_sizes)
        self.is_added.assign(np.zeros(len(log_sizes)))
        # Training scores are optimistic, so they may only raise the temperature.
        calibration = Calibration(max(scale, DEFAULT_TEMPERATURE), None)
        self.set(calibration, scale * (self._get_log_priors() + prior_coefficient * log_sizes))

    def calibrate(self, held_out: ScoredSamples, threshold: float | None) -> None:
        priors = self._get_log_priors()
        log_sizes = np.array(self.log_sizes.numpy(), "float64")
        # Correct for held-out class frequencies that differ from the priors.
        sizes = np.bincount(held_out.labels, held_out.weights, len(log_sizes))
        log_frequency_ratios = compute_centered_logs(sizes / np.exp(priors))
        temperature, prior_coefficient = fit_temperature(
            held_out, priors + log_frequency_ratios, log_sizes
        )
        self.set(
            Calibration(temperature, threshold),
            temperature * (priors + prior_coefficient * log_sizes),
        )
        self.quantiles.assign(
            conformal.compute_quantiles(
                self._compute_target_log_probabilities(held_out), held_out.weights
            )
        )

    def _compute_target_log_probabilities(self, samples: ScoredSamples) -> np.ndarray:
        """Log probability of each sample's label, matching `scores` and `probabilities`."""
        offsets = self.offsets.numpy()
        is_added = self.is_added.numpy() * self.has_added_classes
        others = samples.top_scores + is_added[samples.classes] * np.float64(ABSENT_SCORE)
        added_offset = (others + offsets[samples.classes]).max(axis=1) - others.max(axis=1)
        scores = (
            samples.top_scores
            + offsets[samples.classes]
            + added_offset[:, None] * is_added[samples.classes]
        )
        target_scores = (
            samples.target_scores
            + offsets[samples.labels]
            + added_offset * is_added[samples.labels]
        )
        return conformal.compute_log_probabilities(
            target_scores[:, None], scores, self.calibration.temperature
        )[:, 0]

    @property
    def calibration_state(self) -> CalibrationState:
        return CalibrationState(
            self.calibration, *(np.array(x.numpy()) for x in (self.offsets, self.quantiles))
        )

    def set(
        self, calibration: Calibration, offsets: np.ndarray, quantiles: np.ndarray | None = None
    ) -> None:
        self.quantiles.assign(conformal.make_empty_quantiles() if quantiles is None else quantiles)
        self.offsets.assign(offsets * (1 - self.is_added.numpy()))
        self.temperature.assign(calibration.temperature)
        missing = calibration.threshold is None
        self.threshold.assign(_NO_THRESHOLD if missing else calibration.threshold)
        self.serving_offsets = None

    def mark_added(self, columns: np.ndarray) -> None:
        """Mark previously empty `columns` as added classes. User-specified priors are kept."""
        if len(columns):  # The quantiles were computed without samples of these classes.
            self.invalidate_quantiles()
        if isinstance(self.priors, str):
            for variable, value in ((self.is_added, 1), (self.log_sizes, 0), (self.offsets, 0)):
                values = np.array(variable.numpy())
                values[columns] = value
                variable.assign(values)

    def invalidate_quantiles(self) -> None:
        """Clear the quantiles but keep the threshold, after classes are added, removed or moved."""
        self.quantiles.assign(conformal.make_empty_quantiles())

    def set_merge_targets(self, columns: np.ndarray, targets: np.ndarray | int) -> None:
        shifts = np.array(self.merge_shifts.numpy())
        shifts[columns] = targets - columns
        self.merge_shifts.assign(shifts)

    def copy_from(self, other: DecisionRule) -> None:
        """Copy the state of `other`, marking classes that it lacks as added."""
        padding = (0, self.offsets.shape[0] - other.offsets.shape[0])
        self.log_sizes.assign(np.pad(other.log_sizes.numpy(), padding))
        self.is_added.assign(np.pad(other.is_added.numpy(), padding, constant_values=1))
        self.merge_shifts.assign(np.pad(other.merge_shifts.numpy(), padding))
        self.acceptance_rate.assign(other.acceptance_rate.numpy())
        calibration, offsets, quantiles = other.calibration_state
        self.set(calibration, np.pad(offsets, padding), quantiles)
        if other.serving_offsets is not None:
            self.serving_offsets = np.pad(other.serving_offsets, padding)

    def get_feasible_acceptance(self, weights: np.ndarray) -> float | None:
        """The acceptance rate, or None if `weights` has too few nonzero samples for it."""
        acceptance_rate = round(float(self.acceptance_rate.numpy()), 6)
        min_count = conformal.get_min_sample_count(1 - acceptance_rate)
        return acceptance_rate if np.count_nonzero(weights) >= min_count else None

    def _get_log_priors(self) -> np.ndarray:
        if isinstance(self.priors, str):
            return np.array(self.log_sizes.numpy(), "float64")
        return compute_centered_logs(np.array(self.priors))

    def save(self, store: VariableStore) -> None:
        for variable in self.variables:
            store[variable.name] = variable
        if self.serving_offsets is not None:
            store["serving_offsets"] = self.serving_offsets

    def load(self, store: VariableStore) -> None:
        """Load from `store`, resetting variables that it lacks, as formats 1 and 2 do."""
        names = set(store.keys())
        for variable in self.variables:
            default = np.full(variable.shape, variable.unset_value)
            variable.assign(np.asarray(store[variable.name]) if variable.name in names else default)
        self.serving_offsets = None
        if "serving_offsets" in names:
            self.serving_offsets = np.asarray(store["serving_offsets"])


def validate_priors(priors: Priors, classes: ClassIndex) -> str | list[float]:
    """Return `"empirical"`, `"uniform"`, or one prior per column."""
    if isinstance(priors, str) and priors in ("empirical", "uniform"):
        return priors
    message = (
        f"`priors` must be 'empirical', 'uniform', or a number above 0 for each of the "
        f"{classes.count} classes, as a list or a dict. Received: priors={priors!r:.200}"
    )
    values: object = priors
    if hasattr(priors, "keys"):  # A dict or a pandas Series, in arbitrary order.
        by_label: dict[Label, float] = dict(priors)  # type: ignore[arg-type]
        ordered = np.zeros(classes.count)
        ordered[classes.encode_labels(np.array(list(by_label)))] = list(by_label.values())
        values = ordered
    frequencies = np.asarray(values)
    if frequencies.dtype.kind not in "iuf" or frequencies.shape != (classes.count,):
        raise ValueError(message)
    if not (np.isfinite(frequencies) & (frequencies > 0)).all():
        raise ValueError(message)
    return frequencies.astype(float).tolist() if np.ptp(frequencies) else "uniform"
