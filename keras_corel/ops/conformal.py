"""Split conformal prediction: quantiles with a guaranteed marginal coverage."""

import numpy as np

# The supported probabilities that a prediction set excludes the true class.
MISCOVERAGE_RATES = np.arange(1, 501) / 1000
NO_QUANTILE = 1.0  # Sentinel: a log probability is at most 0.


def get_min_sample_count(miscoverage_rate: float) -> int:
    return int(np.ceil((1 - miscoverage_rate) / miscoverage_rate - 1e-9))


def compute_lower_bounds(
    values: np.ndarray, weights: np.ndarray, miscoverage_rates: np.ndarray
) -> np.ndarray:
    """The conformal lower bound of `values` at each rate, or NaN if there are too few values."""
    ranks = np.floor((len(values) + 1) * miscoverage_rates + 1e-9)
    levels = ((ranks - 0.5) / len(values)).clip(0, 1)
    bounds = np.quantile(values, levels, weights=weights, method="inverted_cdf")
    return np.where(ranks < 1, np.nan, bounds)


def compute_quantiles(target_log_probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A quantile per `MISCOVERAGE_RATES` entry, from held-out true-class log probabilities."""
    # Subtract a margin, so that rounding cannot exclude a sample that equals the quantile.
    bounds = (
        compute_lower_bounds(target_log_probabilities, weights, MISCOVERAGE_RATES) * (1 + 1e-4)
        - 1e-12
    )
    return np.nan_to_num(bounds, nan=NO_QUANTILE).astype("float32")


def make_empty_quantiles() -> np.ndarray:
    return np.full(MISCOVERAGE_RATES.shape, NO_QUANTILE, "float32")


def compute_log_probabilities(
    selected_scores: np.ndarray, scores: np.ndarray, temperature: float
) -> np.ndarray:
    """The log softmax of `selected_scores`, in float64: float32 would round many values to 0."""
    from scipy.special import logsumexp

    max_scores = scores.max(axis=1, keepdims=True).astype("float64")
    log_normalizer = logsumexp((scores - max_scores) / temperature, axis=1, keepdims=True)
    return (selected_scores - max_scores) / temperature - log_normalizer
