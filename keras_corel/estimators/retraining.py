"""The steps of an estimator's `retrain` that differ from those of `fit`."""

import keras
import numpy as np

from keras_corel.checks import check_count
from keras_corel.data.batches import Batch, slice_batch
from keras_corel.data.classes import ClassIndex
from keras_corel.editing.retraining_data import compute_class_distribution
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.introspection import iterate_layers
from keras_corel.engine.network import Network, find_network
from keras_corel.estimators.fitting import TrainingSet
from keras_corel.inspection.prediction import score_in_distribution
from keras_corel.layers.decision_rule import Calibration
from keras_corel.layers.random_fourier_features import RandomFourierFeatures
from keras_corel.models.copying import copy_model
from keras_corel.ops.likelihood import ScoredSamples

# Samples that number at least this fraction of the model's total weight replace its data. That
# weight includes those of corrections, so it can be well above the sample count.
_MIN_COMPLETE_FRACTION = 0.5
_MAX_COMPARED_SAMPLES = 2000


def has_network(classifier: keras.Model) -> bool:
    """Whether gradient descent trained the encoder. Older formats also stored solved weights."""
    layers = iterate_layers(classifier)
    is_closed_form = any(getattr(layer, "is_closed_form", False) for layer in layers)
    return bool(classifier.trainable_weights) and not is_closed_form


def check_steps(classifier: keras.Model, steps: int | None) -> None:
    if steps is None:
        return
    check_count("steps", steps)
    if not has_network(classifier):
        raise ValueError(
            f"This estimator has no network, so it takes no steps. Received: {steps=}. Omit it."
        )


def copy_network_layers(classifier: keras.Model) -> list[keras.Layer]:
    """Copies of the layers before the feature map."""
    layers = classifier.layers[:-2]
    if isinstance(layers[-1], RandomFourierFeatures):
        layers = layers[:-1]
    return [copy_model(layer) for layer in layers]


def apply_current_priors(network: Network, classes: ClassIndex, data: TrainingSet) -> TrainingSet:
    """Keeps the priors, since `data` may be a subsample. Few-shot classes are added, not scored."""
    distribution = compute_class_distribution(network, classes, data.samples.labels)
    is_few_shot = distribution.relative_counts < 1
    is_auxiliary = is_few_shot[data.samples.labels]
    return TrainingSet(
        slice_batch(data.samples, np.argsort(is_auxiliary, kind="stable")),
        data.groups[~is_auxiliary],
        class_sizes=distribution.weights * ~is_few_shot,
        is_added=is_few_shot,
    )


def is_current_model_better(
    classifier: keras.Model, samples: Batch, refit_scores: ScoredSamples | None
) -> bool:
    """Whether a fit on `samples` alone, with these out-of-fold scores, would lose accuracy."""
    network = find_network(classifier)
    layer = network.layer
    is_known = np.isin(samples.labels, np.flatnonzero(layer.has_centroid_mask)) & (
        samples.weights > 0
    )
    is_complete = is_known.sum() >= _MIN_COMPLETE_FRACTION * layer.read_variable("counts").sum()
    if is_complete or not layer.similarity_function.is_solved:
        return False
    if refit_scores is None:
        return True
    known = slice_batch(samples, is_known)
    predicted = network.compute_top_k(DataAdapter(network, *known), 1)[1][:, 0]
    refit_accuracy = np.mean(refit_scores.target_scores >= refit_scores.top_scores.max(axis=1))
    return bool(np.mean(predicted == known.labels) >= refit_accuracy)


def relax_calibration(old_classifier: keras.Model, classifier: keras.Model, samples: Batch) -> None:
    """Corrects a calibration on `samples` that the encoder may already have trained on.

    Their scores are optimistic. So the temperature may only rise, the threshold may only fall
    relative to the typical score, and the conformal quantiles are cleared.
    """
    old, new = find_network(old_classifier), find_network(classifier)
    previous = old.get_calibration()
    rule = new.layer.decision_rule
    (temperature, threshold), offsets, _ = rule.calibration_state
    indices = np.flatnonzero(np.isin(samples.labels, np.flatnonzero(old.layer.has_centroid_mask)))
    if previous.threshold is not None and len(indices):
        x = samples.x[indices[:: len(indices) // _MAX_COMPARED_SAMPLES + 1]]
        old_median, median = (float(np.median(score_in_distribution(n, x))) for n in (old, new))
        if old_median * median > 0:
            scaled = previous.threshold * median / old_median
            threshold = scaled if threshold is None else min(threshold, scaled)
    factor = max(previous.temperature / temperature, 1)
    rule.set(Calibration(factor * temperature, threshold), factor * offsets)
