"""Small discriminant models, and their scores computed from the definition in float64."""

import keras
import numpy as np
from hypothesis import strategies as st

import keras_corel as kc
from keras_corel.ops import discriminant
from keras_corel.ops.similarity import ABSENT_SCORE
from tests.helpers import to_numpy

FEATURE_COUNT = 64
REGULARIZATION = 0.2
SCORE_TOLERANCE = 1e-4
SEEDS = st.integers(0, 9999)


def normalize_samples(x):
    x = np.asarray(x, "float64")
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def make_features(seed, sample_count=40, width=24, class_count=4):
    """Unit-length float32 features, labels that include every class, and unequal weights."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=sample_count)
    labels[:class_count] = np.arange(class_count)
    x = rng.normal(size=(class_count, width))[labels] + rng.normal(size=(sample_count, width))
    return normalize_samples(x).astype("float32"), labels, rng.uniform(0.5, 2, sample_count)


class ReferenceDiscriminant:
    """The formula in the docstring of `ops/discriminant.py`, with one dense matrix inverse."""

    def __init__(self, features, labels, weights=None, regularization=REGULARIZATION):
        features = np.asarray(features, "float64")
        weights = np.ones(len(labels)) if weights is None else weights
        self.classes = np.unique(labels)
        self.regularization = regularization
        self.matrix = regularization * np.eye(features.shape[1])
        means = []
        sizes = []
        for label in self.classes:
            members = features[labels == label]
            member_weights = weights[labels == label]
            size = member_weights.sum()
            mean = member_weights @ members / size
            share = max(
                discriminant._MAX_BETWEEN_CLASS_SHARE
                * size
                / (size + discriminant._HALF_SHARE_WEIGHT),
                discriminant._MIN_BETWEEN_CLASS_SHARE,
            )
            self.matrix += (members - mean).T * member_weights @ (members - mean)
            self.matrix += share * size * np.outer(mean, mean)
            means.append(mean)
            sizes.append(size)
        self.means = np.array(means)
        self.sizes = np.array(sizes)

    def compute_similarities(self, features, class_count=None):
        directions = np.linalg.solve(self.matrix, self.means.T)
        peaks = np.sqrt(np.diag(self.means @ directions))
        similarities = np.full((len(features), class_count or self.classes[-1] + 1), ABSENT_SCORE)
        scale = np.sqrt(self.sizes.sum() / (self.sizes / peaks**2).sum())
        similarities[:, self.classes] = features @ directions / peaks / scale
        return similarities

    def compute_squared_residuals(self, features):
        residuals = self.regularization * np.linalg.solve(self.matrix, features.T)
        return np.square(residuals).sum(axis=0)


def build_discriminant_model(class_count=3, units=FEATURE_COUNT, **layer_options):
    """An unfitted model for `blobs`, with uniform priors, so that scores equal similarities."""
    options = {"priors": "uniform", "regularization": REGULARIZATION} | layer_options
    return keras.Sequential(
        [
            keras.Input((6,)),
            kc.RandomFourierFeatures(units, gamma=2.0),
            kc.CentroidLayer(class_count, "discriminant", **options),
        ]
    )


def fit_discriminant_model(x, y, class_count=3, **options):
    model = build_discriminant_model(class_count, **options)
    kc.update_centroids(model, x, y)
    return model


def compute_features(model, x):
    for layer in model.layers[:-1]:
        x = layer(x)
    return to_numpy(x)


def assert_scores_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=SCORE_TOLERANCE)


def assert_matches_reference(model, x, y, weights=None):
    """Asserts that `model` scores as a fit on `x` and `y` does, near those samples and far off."""
    probes = np.r_[x[:20], np.random.default_rng(0).normal(size=(20, x.shape[1]))].astype("float32")
    layer = model.layers[-1]
    reference = ReferenceDiscriminant(compute_features(model, x), y, weights, layer.regularization)
    expected = reference.compute_similarities(compute_features(model, probes), layer.num_classes)
    assert_scores_close(to_numpy(model(probes)), expected)


def copy_weights(model):
    return [np.array(weight) for weight in model.get_weights()]


def assert_weights_equal(model, expected_weights):
    for actual, expected in zip(model.get_weights(), expected_weights, strict=True):
        np.testing.assert_array_equal(actual, expected)
