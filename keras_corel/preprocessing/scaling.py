"""Builds the first layer of a table classifier, which scales columns and imputes missing values."""

import math

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

from keras_corel.data.batches import to_dense_array
from keras_corel.layers.table_columns import TableColumns
from keras_corel.preprocessing.base import Matrix

PROBE_SIZE = 2000
_NO_LIMIT = 1e38


def build_imputation_layer(x: Matrix) -> TableColumns:
    """Mean imputation without scaling, for a user's encoder."""
    mean, _, _ = _compute_column_statistics(x)
    return TableColumns(range(len(mean)), np.zeros(len(mean)), np.ones(len(mean)), mean, [])


def build_scaling_layer(
    x: Matrix, y: np.ndarray, prescaled_mask: np.ndarray | None
) -> TableColumns:
    """Standardizes each column, unless a shared scale clearly improves k-NN accuracy.

    `x` may continue past `len(y)` with unlabelled samples.
    """
    mean, std, present_fraction = _compute_column_statistics(x)
    limits = _exclude_outliers(x, mean, std)
    varies = std > 1e-7 * np.abs(mean)
    has_missing = present_fraction < 1
    is_constant = ~varies & (mean != 0)
    if is_constant.any():  # Any larger change means no more than that the value is new.
        limits = limits if len(limits) else _make_open_limits(len(mean))
        limits[:, is_constant] = (mean + np.outer([-1, 1], np.abs(mean)))[:, is_constant]
    kept = np.flatnonzero(present_fraction > 0)
    if not len(kept):
        kept = np.zeros(1, int)
    mean, std, varies = (values[kept] for values in (mean, std, varies))

    def build_layer(center: np.ndarray, divisor: ArrayLike) -> TableColumns:
        # A constant column measures relative change, which can mark an unknown or added class.
        center = np.where(varies, center, mean)
        scale = 1 / np.where(varies | (mean == 0), divisor, np.abs(mean))
        bounds: ArrayLike = ()
        if len(limits):
            bounds = ((limits[:, kept] - center) * scale).clip(-_NO_LIMIT, _NO_LIMIT)
        flagged = np.flatnonzero(has_missing[kept])
        return TableColumns(kept, center, scale, (mean - center) * scale, flagged, bounds)

    divisors = np.where(varies, std, 1)
    if prescaled_mask is not None and prescaled_mask.any():
        return build_layer(mean, np.where(prescaled_mask[kept], 1, divisors))
    indices = np.random.default_rng(0).permutation(len(y))[:PROBE_SIZE]
    probe = to_dense_array(x[indices])
    if has_unit_norm(probe):
        return build_layer(0 * mean, 1)  # Embeddings and TF-IDF already suit cosine similarity.
    per_column = build_layer(mean, divisors)
    shared = build_layer(mean, math.sqrt(np.square(std).mean()) or 1.0)
    shared_purity, per_column_purity = (
        _compute_neighbor_purity(layer.transform_numpy(probe), y[indices])
        for layer in (shared, per_column)
    )
    improvement = shared_purity - per_column_purity
    standard_error = improvement.std() / math.sqrt(len(indices))
    return shared if improvement.mean() > 0.01 + 3 * standard_error else per_column


def has_unit_norm(x: np.ndarray) -> bool:
    """Whether the samples that are not zero have length 1, as embeddings and TF-IDF vectors do."""
    norms = np.linalg.norm(np.nan_to_num(x).astype("float64"), axis=1)
    return bool(x.shape[1] > 1 and norms.any() and np.allclose(norms[norms != 0], 1, atol=0.02))


def _compute_column_statistics(x: Matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each column's mean, standard deviation and fraction of non-missing values."""
    with np.errstate(invalid="ignore"):  # A column may be all NaN.
        scaler = StandardScaler(with_mean=False).fit(x.astype(float) if sparse.issparse(x) else x)
    present_fraction = np.broadcast_to(scaler.n_samples_seen_ / x.shape[0], x.shape[1])
    return np.nan_to_num(scaler.mean_), np.sqrt(np.nan_to_num(scaler.var_)), present_fraction


def _make_open_limits(column_count: int) -> np.ndarray:
    return np.array([[-_NO_LIMIT], [_NO_LIMIT]]).repeat(column_count, axis=1)


def _exclude_outliers(x: Matrix, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Recomputes `mean` and `std` in place without typos and sentinel values such as 99999.

    Returns clipping limits of shape (2, column_count), or an empty array if none are needed.
    """
    if sparse.issparse(x):
        return np.empty(0)
    limits = _make_open_limits(len(mean))
    probe = pd.DataFrame(x[:: len(x) // PROBE_SIZE + 1])
    lower_quartile, median, upper_quartile = probe.quantile([0.25, 0.5, 0.75]).to_numpy()
    iqr = upper_quartile - lower_quartile
    for index in np.flatnonzero((iqr > 0) & (std > 3 * iqr)):
        values = x[~np.isnan(x[:, index]), index].astype("float64")
        is_outlier = np.abs(values - median[index]) > 30 * iqr[index]
        inliers = values[~is_outlier]
        is_heavy_tailed = len(np.unique(values[is_outlier])) > max(5, len(values) // 500)
        if not is_heavy_tailed and 10 * inliers.std() < std[index]:
            mean[index] = inliers.mean()
            std[index] = inliers.std()
            limits[:, index] = inliers.min() - 3 * std[index], inliers.max() + 3 * std[index]
    return limits if (limits[1] < _NO_LIMIT).any() else np.empty(0)


def _compute_neighbor_purity(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns, for each sample, the fraction of its nearest neighbors that share its label."""
    search = NearestNeighbors(n_neighbors=min(5, len(x) - 1), algorithm="brute").fit(x)
    return (y[search.kneighbors(return_distance=False)] == y[:, None]).mean(axis=1)
