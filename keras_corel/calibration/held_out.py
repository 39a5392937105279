"""Temperature scaling and rejection-threshold calibration."""

import math

import numpy as np

from keras_corel.checks import check_number
from keras_corel.data.batches import Batch, slice_batch
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import Network, TrainedModel, find_network
from keras_corel.engine.transaction import roll_back_on_error
from keras_corel.inspection.prediction import score_in_distribution
from keras_corel.layers.decision_rule import DEFAULT_ACCEPTANCE_RATE, Calibration
from keras_corel.ops import conformal
from keras_corel.ops.likelihood import MAX_SCORED_CLASSES, ScoredSamples
from keras_corel.type_aliases import InputData


class CalibrationResult(Calibration):
    """A `(temperature, threshold)` tuple with the additional attribute `let_through`."""

    let_through: int | None = None  # False accepts among the `out_of_scope` samples.

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, let_through={self.let_through})"


@with_model_lock
def calibrate(
    model: TrainedModel,
    x: InputData,
    y: InputData | None = None,
    *,
    accept: float | None = DEFAULT_ACCEPTANCE_RATE,
    out_of_scope: InputData | None = None,
    layer: str | None = None,
) -> CalibrationResult:
    """Fits a temperature for probabilities and a threshold for rejection, and stores them.

    Both are shared by all classes, so a class may have few samples or none. The prior coefficient
    is also fitted on `x`. Training clears the calibration.

    Args:
        model: A trained model, or a fitted estimator.
        x: Held-out samples of known classes, in any form that `update_centroids` accepts.
        y: Their labels, for arrays.
        accept: Acceptance rate for in-distribution samples. None fits only the temperature.
        out_of_scope: Out-of-distribution samples to evaluate the threshold on, not to fit it.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        The `temperature` and the `threshold` that it stored, and `let_through`: the number of false
        accepts among the `out_of_scope` samples.

    Examples:
        >>> _ = kc.calibrate(model, x_val, y_val, accept=0.9)
        >>> round(float(kc.answer(model, x_val).known.mean()), 1)
        0.9
        >>> kc.calibrate(model, x_val, y_val, out_of_scope=-x[y == 1]).let_through
        0
    """
    if accept is not None:
        check_number("accept", accept, below=1, allow_zero=False)
    elif out_of_scope is not None:
        raise ValueError(
            "`out_of_scope` samples need a threshold to evaluate. Received: accept=None"
        )
    network = find_network(model, layer)
    # Score these first, so that invalid input leaves the model unchanged.
    out_of_scope_scores = (
        None if out_of_scope is None else score_in_distribution(network, out_of_scope)
    )
    with roll_back_on_error(network):
        result = CalibrationResult(*calibrate_held_out(DataAdapter(network, x, y), accept))
    if out_of_scope_scores is not None:
        result.let_through = int((out_of_scope_scores >= result.threshold).sum())
    return result


def calibrate_held_out(held_out: DataAdapter, accept: float | None) -> Calibration:
    network = held_out.network
    samples = network.score_samples(held_out, MAX_SCORED_CLASSES)
    if not len(samples.target_scores):
        raise ValueError("Expected samples of classes that have centroids. Received none.")
    threshold = None if accept is None else compute_threshold(samples, accept)
    network.layer.decision_rule.calibrate(samples, threshold)
    if accept is not None:
        network.layer.decision_rule.acceptance_rate.assign(accept)
    network.mark_calibrated()
    return network.layer.decision_rule.calibration


def calibrate_retrained(old: Network, new: Network, held_out: Batch) -> None:
    """Calibrate the retrained network `new` on samples that the retraining excluded.

    `old` may have trained on them, which makes their scores optimistic. So the threshold accepts at
    least the fraction that `old` accepts, and the conformal quantiles stay unset.
    """
    rule = new.layer.decision_rule
    previous = old.layer.decision_rule.calibration
    scores = new.score_samples(DataAdapter(new, *held_out), MAX_SCORED_CLASSES)
    accept = rule.get_feasible_acceptance(scores.weights)
    threshold = None
    old_samples = slice_batch(
        held_out, np.isin(held_out.labels, np.flatnonzero(old.layer.has_centroid_mask))
    )
    if accept is not None and previous.threshold is not None and len(old_samples.labels):
        old_model = find_network(old.model, old.layer.name)
        is_known = score_in_distribution(old_model, old_samples.x) >= previous.threshold
        max_accept = 1 - 1 / np.count_nonzero(scores.weights)
        accept = max(accept, min(float(is_known.mean()), max_accept))
    if accept is not None:
        threshold = compute_threshold(scores, accept)
    rule.calibrate(scores, threshold)
    rule.invalidate_quantiles()


def compute_threshold(samples: ScoredSamples, accept: float) -> float:
    """The conformal quantile that an in-distribution sample reaches with probability `accept`."""
    value = float(
        conformal.compute_lower_bounds(
            samples.in_distribution_scores, samples.weights, np.array(1 - accept)
        )
    )
    if math.isnan(value):
        raise ValueError(
            f"`accept={accept:g}` needs at least {conformal.get_min_sample_count(1 - accept)} "
            f"held-out samples. Received {len(samples.target_scores)}. Pass more samples, "
            "a lower `accept`, or `accept=None` to fit only the temperature."
        )
    # Subtract a tolerance, so that the sample at the threshold is accepted despite rounding.
    return value - 1e-5 * max(abs(value), 1)
