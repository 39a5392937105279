"""Temperature scaling of similarities, by maximum likelihood."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

# More distant classes have negligible probability, and dropping them bounds memory.
MAX_SCORED_CLASSES = 256
_LOG_TEMPERATURE_BOUNDS = (-12, 3)
_COEFFICIENT_PENALTY = 2.0  # A Gaussian prior with a standard deviation of a half.


class ScoredSamples(NamedTuple):
    """Labelled samples, each with its top similarities and their class indices."""

    top_scores: np.ndarray
    classes: np.ndarray
    target_scores: np.ndarray  # The similarity to the target class.
    in_distribution_scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


def concatenate_scores(parts: Iterable[ScoredSamples]) -> ScoredSamples:
    return ScoredSamples(*map(np.concatenate, zip(*parts, strict=True)))


def compute_log_loss(samples: ScoredSamples, log_sizes: np.ndarray) -> float:
    """The mean negative log-likelihood, at the best temperature and prior coefficient."""
    from scipy.special import logsumexp

    temperature, coefficient = fit_temperature(samples, log_sizes, log_sizes)
    offsets = (1 + coefficient) * log_sizes
    logits = samples.top_scores.astype("float64") / temperature + offsets[samples.classes]
    target_logits = samples.target_scores.astype("float64") / temperature + offsets[samples.labels]
    return float(np.average(logsumexp(logits, axis=1) - target_logits, weights=samples.weights))


def compute_centered_logs(sizes: np.ndarray) -> np.ndarray:
    """Log `sizes`, centered to mean 0. An empty class gets 0, like a class of average size."""
    present = sizes > 0
    log_sizes = np.zeros(len(sizes))
    log_sizes[present] = np.log(sizes[present])
    log_sizes[present] -= log_sizes[present].mean()
    return log_sizes


def fit_temperature(
    samples: ScoredSamples, log_priors: np.ndarray, log_sizes: np.ndarray
) -> tuple[float, float]:
    """Fits `temperature` and `coefficient` by maximum likelihood.

    The logits are `similarity / temperature + log_priors + coefficient * log_sizes`. The
    coefficient corrects a bias of the centroids for or against large classes, and is regularized
    towards 0.
    """
    from scipy.optimize import minimize, minimize_scalar

    max_scores = samples.top_scores.max(axis=1)
    shifted_scores = (samples.top_scores - max_scores[:, None]).astype("float64")
    # Smooth the targets as in Platt scaling. Otherwise perfect accuracy would drive the
    # temperature to 0.
    runner_up = np.partition(shifted_scores, -2, axis=1)[:, -2]
    smoothing = 1 / (len(max_scores) + 2)
    weights = samples.weights / samples.weights.sum()
    target_score = weights @ (
        (1 - smoothing) * (samples.target_scores - max_scores) + smoothing * runner_up
    )
    priors = log_priors[samples.classes]
    class_log_sizes = log_sizes[samples.classes]
    target_log_size = weights @ log_sizes[samples.labels]
    penalty = _COEFFICIENT_PENALTY / len(max_scores)

    def compute_temperature_loss(log_temperature: float) -> float:
        scale = math.exp(-log_temperature)
        totals = np.exp(shifted_scores * scale + priors).sum(axis=1)
        return weights @ np.log(totals) - target_score * scale

    def compute_joint_loss(parameters: np.ndarray) -> tuple[float, list[float]]:
        scale = math.exp(-parameters[0])
        coefficient = parameters[1]
        exponentials = np.exp(shifted_scores * scale + priors + coefficient * class_log_sizes)
        totals = exponentials.sum(axis=1)
        expected_score, expected_log_size = (
            weights @ (np.einsum("nk,nk->n", exponentials, x) / totals)
            for x in (shifted_scores, class_log_sizes)
        )
        loss = (
            weights @ np.log(totals)
            - target_score * scale
            - coefficient * target_log_size
            + penalty * coefficient**2
        )
        return loss, [
            scale * (target_score - expected_score),
            expected_log_size - target_log_size + 2 * penalty * coefficient,
        ]

    result = minimize_scalar(
        compute_temperature_loss, bounds=_LOG_TEMPERATURE_BOUNDS, options={"xatol": 1e-3}
    )
    parameters = [result.x, 0.0]
    if log_sizes.any():
        # The default method starts BLAS threads, which busy-wait and slow down training steps.
        bounds = [_LOG_TEMPERATURE_BOUNDS, (-1, 1)]
        parameters = minimize(
            compute_joint_loss, parameters, method="TNC", jac=True, bounds=bounds, tol=1e-5
        ).x
    return math.exp(parameters[0]), float(parameters[1])
