"""Cosine similarity after centering and whitening by the within-class covariance."""

import math
from types import ModuleType

import keras
import numpy as np
from keras import ops

from keras_corel.class_statistics import ClassStatistics
from keras_corel.ops.grouping import group_indices
from keras_corel.ops.similarity import (
    ABSENT_SCORE,
    compute_dot_products,
    compute_squared_norm,
    normalize,
    normalize_numpy,
)
from keras_corel.similarities import covariance_estimation, few_shot, scale_search, sub_centroids
from keras_corel.similarities.base import State, Variables, VariableSpec, WeightedSamples
from keras_corel.similarities.cosine import Cosine
from keras_corel.type_aliases import Tensor

_MAX_RANK = 32  # A few axes hold most within-class variance, and each costs as much as two classes.
# A constant extra coordinate, relative to the RMS norm. Without it, two classes would have opposite
# centroids, and the centroid of a dominant class would be near zero.
_BIAS_COORDINATE = 0.85
_PRIOR_SAMPLE_COUNT = 4  # The weight of the stored mean when it is combined with a batch's mean.
_OUTLIER_FACTOR = 5  # Relative to the 90th percentile of the distance from the median.
_OVERLAP_PENALTY = 1.5  # The decrease in the searched scale per unit of added overlap.
_MAX_DROPOUT_RATE = 0.3
_DROPOUT_CLASS_SIZE = 15  # Above this mean class size, the rate decays as `size ** -0.5`.


class Whitened(Cosine):
    """The in-distribution score uses the nearest sub-centroid. The initial state is `Cosine`."""

    name = "whitened"
    has_whitening = True

    def __init__(self, num_classes: int, centroids_per_class: int, covariance: str) -> None:
        super().__init__(num_classes, centroids_per_class, covariance)
        self.seeds = keras.random.SeedGenerator(0)

    @property
    def inverse_temperature(self) -> float:
        """Inverse temperature: 8 for 2 classes, up to 16 for 80, whose centroids are closer."""
        return min(8 + 1.5 * math.log2(self.num_classes / 2), 16.0)

    def get_variable_specs(self, width: int) -> dict[str, VariableSpec]:
        capacity = sub_centroids.get_capacity(self.num_classes, width)
        return super().get_variable_specs(width) | {
            "mean": VariableSpec((width,), False),  # The mean of all samples.
            "axes": VariableSpec((width, min(_MAX_RANK, width)), False),
            "scale": VariableSpec((), False),  # The RMS norm of the whitened samples.
            "batch_weight": VariableSpec((), False),  # The weight of batch statistics in training.
            "sub_centroids": VariableSpec((capacity, width + 1), False),
            "sub_labels": VariableSpec((capacity,), False, -1.0),  # Their labels, or -1 if unused.
            # Offsets of the in-distribution score, per sub-centroid and per centroid.
            "sub_score_offsets": VariableSpec((capacity,), False, ABSENT_SCORE),
            "score_offsets": VariableSpec((self.num_classes,), True),
            # The result of `search_scales`, and the change in `compute_overlap` since the search.
            "searched_scales": VariableSpec((self.num_classes,), True, 1.0),
            "overlaps": VariableSpec((self.num_classes,), True),
        }

    def get_kernel_width(self, width: int) -> int:
        return width + 1

    def get_samples_per_class(self, width: int) -> int:
        return sub_centroids.get_samples_per_class(self.num_classes, width)

    # Backend tensors.

    def compute_kernel(self, state: Variables, points: Tensor) -> tuple[Tensor, Tensor]:
        return ops.transpose(_compute_directions(state, points)), 0.0

    def compute_stored_kernel(self, state: Variables, points: Tensor) -> tuple[Tensor, Tensor]:
        kernel, bias = super().compute_stored_kernel(state, points)
        return kernel * ops.repeat(_get_searched_scales(state, ops), self.centroids_per_class), bias

    def compare(self, state: Variables, x: Tensor, kernel: Tensor, training: bool) -> Tensor:
        if not training:
            return ops.matmul(_compute_directions(state, x), kernel)
        x, _, scale = _whiten_batch(state, x)
        return ops.matmul(self._apply_dropout(state, _normalize_with_bias(x, scale)), kernel)

    def compute_batch_kernel(
        self, state: Variables, points: Tensor, samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        _, shift, scale = _whiten_batch(state, samples)
        points = _apply_whitening(state, points - state["mean"]) - shift
        return ops.transpose(_normalize_with_bias(points, scale)), 0.0

    def score_in_distribution(self, state: Variables, x: Tensor, similarities: Tensor) -> Tensor:
        cosines = compute_dot_products(_compute_directions(state, x), state["sub_centroids"])
        centroid_scores = similarities / _get_searched_scales(state, ops) + state["score_offsets"]
        scores = ops.maximum(
            ops.max(cosines + state["sub_score_offsets"], axis=1), ops.max(centroid_scores, axis=1)
        )
        # Centering gives an all-zero representation a direction, but it carries no information.
        return scores * ops.cast(ops.max(ops.abs(x), axis=1) > 0, "float32")

    def compute_squared_norms(self, state: Variables, x: Tensor) -> Tensor:
        return compute_squared_norm(_apply_whitening(state, x))

    def update_from_running_averages(
        self, state: Variables, sums: Tensor, counts: Tensor, squares: Tensor
    ) -> None:
        super().update_from_running_averages(state, sums, counts, squares)
        state["searched_scales"].assign(ops.where(counts > 0, 1.0, state["searched_scales"].value))
        total = ops.maximum(ops.sum(counts), 1e-30)
        mean = ops.sum(sums, axis=0) / total
        variance = squares / total - self.compute_squared_norms(state, mean[None])[0]
        state["mean"].assign(mean)
        state["scale"].assign(ops.sqrt(ops.maximum(variance, 0.0)))
        for name in (
            "sub_labels",
            "sub_score_offsets",
            "score_offsets",
        ):  # The sub-centroids are stale.
            spec = self.get_variable_specs(sums.shape[1])[name]
            state[name].assign(ops.full(spec.shape, spec.initial_value, "float32"))

    def _apply_dropout(self, state: Variables, x: Tensor) -> Tensor:
        """Dropout on every coordinate except the bias coordinate."""
        mean_count = ops.sum(state["counts"]) / ops.maximum(ops.sum(ops.sign(state["counts"])), 1.0)
        rate = _MAX_DROPOUT_RATE * ops.rsqrt(ops.maximum(mean_count / _DROPOUT_CLASS_SIZE, 1.0))
        rate = rate * ops.cast(ops.arange(x.shape[1]) < x.shape[1] - 1, "float32")
        # One random number per element would take half of the step time. The fractional part of
        # a per-row plus a per-column number is also uniform, and independent within each row.
        row_noise = keras.random.uniform((ops.shape(x)[0], 1), dtype="float32", seed=self.seeds)
        column_noise = keras.random.uniform((1, x.shape[1]), dtype="float32", seed=self.seeds)
        noise = ops.add(row_noise, column_noise)
        return x * ops.where(noise - ops.floor(noise) >= rate, 1 / (1 - rate), 0.0)

    # NumPy arrays.

    def whiten(self, state: State, points: np.ndarray) -> np.ndarray:
        points = points - state["mean"]
        points = points - points @ state["axes"] @ state["axes"].T
        return np.pad(points, [(0, 0), (0, 1)], constant_values=_BIAS_COORDINATE * state["scale"])

    def estimate_whitening(self, state: State, sample: WeightedSamples) -> None:
        x, labels, weights = sample
        mean = state["counts"] / state["counts"].sum() @ state["centroids"]
        # Exclude outliers, because a single one can dominate the mean and the variance.
        distances = np.linalg.norm(x - np.median(x[:: len(x) // 64 + 1], axis=0), axis=1)
        is_inlier = distances <= _OUTLIER_FACTOR * (np.quantile(distances, 0.9) or np.inf)
        if not is_inlier.all():
            mean += np.average(x[is_inlier], 0, weights[is_inlier]) - np.average(x, 0, weights)
            x, labels, weights = (array[is_inlier] for array in sample)
        residuals = x - state["centroids"][labels]
        axes = covariance_estimation.compute_whitening_axes(residuals, weights, _MAX_RANK)
        state |= {"mean": mean, "axes": axes, "scale": np.zeros(())}
        variance = np.average(np.square(self.whiten(state, x)).sum(axis=1), weights=weights)
        state |= {"scale": np.sqrt(variance), "batch_weight": np.ones(())}
        self.clear_sub_centroids(state, np.arange(self.num_classes))

    def estimate_classes(
        self, state: State, statistics: ClassStatistics, classes: np.ndarray
    ) -> None:
        super().estimate_classes(state, statistics, classes)
        state["searched_scales"][classes] = 1

    def rescale_new_classes(
        self, new: State, old: State, x: np.ndarray, labels: np.ndarray
    ) -> None:
        super().rescale_new_classes(new, old, x, labels)
        # The search needs sub-centroids to estimate the recall of the existing classes. With
        # several centroids per class, a multimodal class needs no scale.
        if (old["sub_labels"] >= 0).any() and self.centroids_per_class == 1:
            old_centroids = self._scale_centroids(old) * _get_searched_scales(old, np)[:, None]
            new["searched_scales"][:] = scale_search.search_scales(
                self.whiten(old, x),
                labels,
                self._scale_centroids(new),
                old_centroids[old["counts"] > 0],
                _build_proxies(old, old_centroids),
            )

    def adjust_moved_classes(self, state: State, before: State, moved: np.ndarray) -> None:
        """Accumulates the change in overlap, so that the inverse edit restores the scale."""
        super().adjust_moved_classes(state, before, moved)
        moved = moved[state["searched_scales"][moved] > 1]
        if not len(moved):
            return
        for sign, snapshot in ((1, state), (-1, before)):
            centroids = self._scale_centroids(snapshot)
            proxies = _build_proxies(snapshot, centroids)
            for label in moved.tolist():
                state["overlaps"][label] += sign * proxies.compute_overlap(label, centroids[label])

    def _scale_centroids(self, state: State) -> np.ndarray:
        return (
            normalize_numpy(self.whiten(state, state["centroids"])) * state["logit_scales"][:, None]
        )

    def fit_sub_centroids(self, state: State, sample: WeightedSamples) -> None:
        x, labels, weights = sample
        x = normalize_numpy(self.whiten(state, x))
        points, labels = sub_centroids.compute_sub_centroids(x, labels, weights)
        state["sub_centroids"][:] = 0
        state["sub_centroids"][: len(labels)] = points
        state["sub_labels"][:] = -1
        state["sub_labels"][: len(labels)] = labels
        self._set_score_offsets(state, np.arange(self.num_classes))

    def clear_sub_centroids(self, state: State, classes: np.ndarray) -> None:
        is_cleared = np.isin(state["sub_labels"], classes)
        state["sub_centroids"][is_cleared] = 0
        state["sub_labels"][is_cleared] = -1
        self._set_score_offsets(state, classes)

    def fit_added_offsets(
        self, state: State, sample: WeightedSamples, threshold: float | None
    ) -> None:
        """Added classes are less compact, so offset each until 90% of it passes `threshold`."""
        x, labels, _ = sample
        self._set_score_offsets(state, np.unique(labels))
        if threshold is None or not state["scale"]:
            return
        # Bound the offset, or a class of unrelated samples would accept every input.
        unrelated_cosine = _BIAS_COORDINATE**2 / (1 + _BIAS_COORDINATE**2)
        min_cosine = unrelated_cosine + (threshold - unrelated_cosine) / 4
        for label, indices in group_indices(labels).items():
            if len(indices) > 1:
                cosine = few_shot.estimate_low_cosine(self.whiten(state, x[indices]))
                offset = threshold - max(cosine, min_cosine)
                state["score_offsets"][label] = max(offset, state["score_offsets"][label])

    def _set_score_offsets(self, state: State, classes: np.ndarray) -> None:
        is_used = state["sub_labels"] >= 0
        labels = state["sub_labels"][is_used].astype(int)
        centroids = normalize_numpy(self.whiten(state, state["centroids"][labels]))
        distances = 1 - np.einsum("ij,ij->i", state["sub_centroids"][is_used], centroids)
        offsets = sub_centroids.compute_score_offsets(distances, labels, self.num_classes)
        # A centroid can lie outside its class's support, so mask it if there are sub-centroids.
        is_masked = np.isin(classes, labels)
        state["score_offsets"][classes] = np.where(is_masked, ABSENT_SCORE, offsets[classes])
        is_updated = np.isin(state["sub_labels"], classes)
        state["sub_score_offsets"][~is_used] = ABSENT_SCORE
        state["sub_score_offsets"][is_updated] = offsets[
            state["sub_labels"][is_updated].astype(int)
        ]


def _build_proxies(state: State, centroids: np.ndarray) -> scale_search.ClassProxies:
    """The sub-centroids, and the centroid of each class that has none."""
    is_used = state["sub_labels"] >= 0
    uncovered = np.setdiff1d(np.flatnonzero(state["counts"] > 0), state["sub_labels"])
    points = np.r_[state["sub_centroids"][is_used], normalize_numpy(centroids[uncovered])]
    labels = np.r_[state["sub_labels"][is_used].astype(int), uncovered]
    scores = np.einsum("ij,ij->i", points, centroids[labels])
    return scale_search.ClassProxies(points, labels, scores)


def _get_searched_scales(state: Variables, namespace: ModuleType) -> Tensor:
    """The scales after the overlap penalty. `namespace` is `numpy` or `keras.ops`."""
    penalties = _OVERLAP_PENALTY * namespace.maximum(state["overlaps"], 0.0)
    return namespace.maximum(state["searched_scales"] - penalties, 1.0)


def _whiten_batch(state: Variables, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the whitened batch, the shift that was subtracted from it, and its RMS norm.

    The stored statistics go stale between refreshes, so the batch's own are used. Without the
    gradient through them, the encoder would learn to translate all samples together.
    """
    count = ops.cast(ops.shape(x)[0], "float32")
    x = _apply_whitening(state, x - state["mean"])
    weight = state["batch_weight"] * (count - 1) / (count - 1 + _PRIOR_SAMPLE_COUNT)
    shift = weight * ops.mean(x, axis=0)
    variance = ops.mean(compute_squared_norm(x - shift))
    scale = ops.sqrt(weight * variance + (1 - weight) * state["scale"] ** 2 + 1e-30)
    return x - shift, shift, scale


def _compute_directions(state: Variables, x: Tensor) -> Tensor:
    return _normalize_with_bias(_apply_whitening(state, x - state["mean"]), state["scale"])


def _apply_whitening(state: Variables, x: Tensor) -> Tensor:
    return x - compute_dot_products(ops.matmul(x, state["axes"]), state["axes"])


def _normalize_with_bias(x: Tensor, scale: Tensor) -> Tensor:
    bias = ops.ones_like(x[:, :1]) * (_BIAS_COORDINATE * scale)
    return normalize(ops.concatenate([x, bias], axis=1))
