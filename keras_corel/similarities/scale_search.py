"""A grid search for the logit scale of an added class that maximizes the sum of recalls.

The encoder was not trained to cluster the class. If its samples lie in two existing classes, its
centroid is close to neither group, and its recall at scale 1 is near 0.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

from keras_corel.ops.grouping import group_indices
from keras_corel.ops.similarity import normalize_numpy
from keras_corel.similarities.few_shot import compute_leave_one_out_cosines, compute_max_cosines

_SCALES = np.geomspace(1, 1.6, 48)[:, None]
# Errors are a sigmoid of `margin / bandwidth`, because the points are only a sample.
_BANDWIDTH = 0.03
_SINGLE_PROXY_BANDWIDTH = 0.08
_REGULARIZATION = 1.5  # The coefficient of `log(scale) / sqrt(sample_count)`.
# Limits per call, because every sample is scored against every added class.
_MAX_CLASS_COUNT = 128
_MAX_SAMPLE_COUNT = 2**12


class ClassProxies(NamedTuple):
    """Unit vectors that represent the samples of some classes."""

    points: np.ndarray
    labels: np.ndarray
    scores: np.ndarray  # The score of each point for its own class.

    def compute_recall_loss(self, competing_scores: np.ndarray) -> np.ndarray:
        """The total recall lost to a class with `competing_scores`, at each of `_SCALES`."""
        counts = np.bincount(self.labels)[self.labels]
        bandwidths = np.where(counts > 1, _BANDWIDTH, _SINGLE_PROXY_BANDWIDTH)
        is_near = _SCALES[-1] * competing_scores > self.scores - 8 * bandwidths
        margins = _SCALES * competing_scores[is_near] - self.scores[is_near]
        return expit(margins / bandwidths[is_near]) @ (1 / counts[is_near])

    def compute_overlap(self, label: int, centroid: np.ndarray) -> float:
        """A smooth maximum of the margin of `centroid` on the points of classes but `label`."""
        is_other = self.labels != label
        if not is_other.any():
            return 0.0
        margins = (self.points @ centroid - self.scores)[is_other]
        weights = 1 / np.bincount(self.labels)[self.labels[is_other]]
        return float(_BANDWIDTH * logsumexp(margins / _BANDWIDTH, b=weights))


def search_scales(
    x: np.ndarray,
    labels: np.ndarray,
    new_centroids: np.ndarray,
    old_centroids: np.ndarray,
    old_proxies: ClassProxies,
) -> np.ndarray:
    """A scale for each of `new_centroids`. Centroids are unit vectors times their logit scales."""
    scales = np.ones(len(new_centroids))
    groups = group_indices(labels)
    if len(groups) > _MAX_CLASS_COUNT:
        return scales
    max_count = _MAX_SAMPLE_COUNT // len(groups)
    samples = {label: x[indices[:max_count]] for label, indices in groups.items()}
    points = normalize_numpy(np.vstack([*samples.values()]))
    labels = np.repeat([*samples], [*map(len, samples.values())])
    scores = points @ new_centroids.T
    max_old_scores = compute_max_cosines(points, old_centroids)
    searched = [label for label, indices in groups.items() if len(indices) > 1]
    for label in searched:
        # Average the optimistic in-sample score and the pessimistic leave-one-out score.
        cosines = compute_leave_one_out_cosines(samples[label])
        scores[labels == label, label] += np.linalg.norm(new_centroids[label]) * cosines
        scores[labels == label, label] /= 2
    target_scores = scores[np.arange(len(labels)), labels]
    for label in 2 * searched:  # Two passes of coordinate descent.
        is_member = labels == label
        new_scores = np.delete(scores[is_member] * scales, label, axis=1)
        negatives = np.c_[new_scores, max_old_scores[is_member]].max(axis=1)
        loss = expit((negatives - _SCALES * target_scores[is_member]) / _BANDWIDTH).mean(axis=1)
        loss += old_proxies.compute_recall_loss(old_proxies.points @ new_centroids[label])
        other_scores = np.where(is_member, np.inf, target_scores * scales[labels])
        loss += ClassProxies(points, labels, other_scores).compute_recall_loss(scores[:, label])
        loss += _REGULARIZATION * np.log(_SCALES[:, 0]) / is_member.sum() ** 0.5
        scales[label] = _SCALES[loss.argmin(), 0]
    return scales
