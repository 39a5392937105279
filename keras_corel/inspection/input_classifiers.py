"""Leave-one-out nearest-mean and k-nearest-neighbor classifiers on the raw inputs.

An encoder can memorize a wrong label. These cannot, because they exclude the sample being scored.
"""

import numpy as np
from sklearn.utils.extmath import randomized_svd

from keras_corel.class_statistics import ClassStatistics
from keras_corel.ops.neighbors import find_nearest
from keras_corel.ops.similarity import ABSENT_SCORE
from keras_corel.similarities import covariance_estimation

MIN_CLASS_SIZE = 3  # Smaller classes give no usable leave-one-out score.
_MAX_DIMENSIONS = 64
_NEIGHBOR_COUNT = 32
_SUBSAMPLE_SIZE = 4096
_VOTE_SMOOTHING = 0.01  # Additive smoothing, so that no class has probability 0.
_MAX_Z_SCORE = 6  # In standard deviations.


class InputClassifiers:
    """Fits on a subsample: its features `x`, its `labels` and its dataset `indices`."""

    def __init__(
        self, x: np.ndarray, labels: np.ndarray, indices: np.ndarray, num_classes: int
    ) -> None:
        self.labels = labels
        self.indices = indices
        self.counts = np.bincount(labels, minlength=num_classes)
        self._mean = x.mean(axis=0)
        scale = x.std(axis=0)
        self._inverse_scale = 1 / np.where(scale > 0, scale, np.inf)
        x = self._standardize(x)
        statistics = ClassStatistics(num_classes, x.shape[1])
        statistics.add(x, labels, np.ones(len(x)))
        means = statistics.compute_class_means().astype("float32")
        residuals = (x - means[labels])[:: len(x) // _SUBSAMPLE_SIZE or 1]
        covariance = (residuals.T @ residuals).astype("float64") / len(residuals)
        # Shrink the covariance: with few samples per feature, each would reduce its own distance.
        shrinkage = max(10 * len(covariance) / len(residuals), 1)
        covariance += (
            shrinkage * (np.trace(covariance) / len(covariance) or 1.0) * np.eye(len(covariance))
        )
        whitening = covariance_estimation.compute_whitening(covariance / (1 + shrinkage))[0]
        self._whitening = whitening.astype("float32")
        self._class_means = means @ self._whitening
        self._projection = None
        # Reduce the dimensions to speed up neighbor search.
        if x.shape[1] > _MAX_DIMENSIONS and len(x) > _SUBSAMPLE_SIZE:
            directions = np.r_[
                self._class_means, 0.1 * residuals[:: len(residuals) // 256 + 1] @ self._whitening
            ]
            self._projection = randomized_svd(
                directions, _MAX_DIMENSIONS, n_iter=2, random_state=0
            )[2].T
        self._points = self._project(x @ self._whitening)

    def compute_scores(
        self, x: np.ndarray, labels: np.ndarray, indices: np.ndarray
    ) -> list[np.ndarray]:
        """The nearest-mean scores and the k-nearest-neighbor scores, each `(n, num_classes)`."""
        points = self._standardize(x) @ self._whitening
        return [
            self._score_by_means(points, labels, indices),
            self._score_by_neighbors(points, indices),
        ]

    def _score_by_means(
        self, points: np.ndarray, labels: np.ndarray, indices: np.ndarray
    ) -> np.ndarray:
        squared_distances = (
            np.square(self._class_means).sum(axis=1) - 2 * points @ self._class_means.T
        )
        squared_distances += np.square(points).sum(axis=1, keepdims=True)
        # Excluding a sample from its class mean scales its distance by a known factor.
        counts = np.tile(self.counts.astype("float32"), (len(labels), 1))
        fitted_indices = np.flatnonzero(np.isin(indices, self.indices) & (self.counts[labels] > 1))
        targets = fitted_indices, labels[fitted_indices]
        counts[targets] -= 1
        squared_distances[targets] *= np.square(1 + 1 / counts[targets])
        # Correct for the variance of the mean, which inflates distances to small classes.
        squared_distances /= 1 + 1 / counts.clip(1)
        return np.where(self.counts > 0, -squared_distances / 2, ABSENT_SCORE)

    def _score_by_neighbors(self, points: np.ndarray, indices: np.ndarray) -> np.ndarray:
        squared_distances, neighbors = find_nearest(
            self._project(points), self._points, _NEIGHBOR_COUNT + 1
        )
        votes = np.exp(
            -4 * squared_distances / (squared_distances.max(axis=1, keepdims=True) + 1e-12)
        )
        votes *= self.indices[neighbors] != indices[:, None]
        probabilities = np.full((len(neighbors), len(self.counts)), _VOTE_SMOOTHING, "float32")
        row_indices = np.arange(len(neighbors))[:, None]
        np.add.at(
            probabilities,
            (row_indices, self.labels[neighbors]),
            votes / votes.sum(axis=1, keepdims=True),
        )
        return np.log(probabilities)

    def _standardize(self, x: np.ndarray) -> np.ndarray:
        return ((x - self._mean) * self._inverse_scale).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)

    def _project(self, points: np.ndarray) -> np.ndarray:
        return points if self._projection is None else points @ self._projection
