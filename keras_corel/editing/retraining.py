"""Fine-tunes a copy of a model, then re-estimates its centroids and calibration."""

import copy

import keras
import numpy as np

from keras_corel.calibration import held_out
from keras_corel.checks import check_count
from keras_corel.data.augmentation import augment_classes
from keras_corel.data.batches import Batch, factorize_keys, hash_samples, slice_batch
from keras_corel.data.near_duplicates import TABLE_RADIUS, infer_groups
from keras_corel.data.sampling import reweight_to_class_sizes
from keras_corel.data.splitting import make_holdouts
from keras_corel.editing import short_training
from keras_corel.editing.examples import add_samples
from keras_corel.editing.retraining_data import (
    FEW_SHOT_SIZE,
    ClassDistribution,
    ValidationData,
    compute_class_distribution,
    read_training_data,
    read_validation_data,
)
from keras_corel.encoders.dense import WIDE_INPUT_WIDTH
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.introspection import has_categorical_inputs
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import TrainedModel, find_network
from keras_corel.engine.refresh import ClassTotals, fit_sub_centroids, set_centroids
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.type_aliases import ArrayTree, InputData

_MIN_HELD_OUT_COUNT = 10  # With fewer, the training samples give a better temperature.


@with_model_lock
def retrain(
    model: TrainedModel,
    x: InputData,
    y: InputData | None = None,
    *,
    validation_data: ValidationData | None = None,
    steps: int | None = None,
    seed: int = 0,
    layer: str | None = None,
) -> TrainedModel:
    """Fine-tunes a copy of a model on these samples, starting from its current weights.

    Unseen labels become new classes, and existing classes keep their indices. A class's prior
    increases only if it has more samples than ever before, so the old samples can be any subset.

    Args:
        model: A compiled Sequential or Functional model with one output, or a fitted estimator.
        x: The new samples and about 100 old ones per class, as `update_centroids` takes them.
        y: The labels, if `x` is an array. New integer labels continue from the existing ones.
        validation_data: `(x, y)` or a dataset that the model has never trained on, for
            calibration. Without it, a held-out part of `x` updates the temperature and the
            threshold, and `prediction_sets` needs `calibrate` again.
        steps: The number of training batches. By default it increases with the number of new or
            misclassified samples. A frozen or closed-form encoder takes no steps.
        seed: The seed for sampling.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        The new model or estimator. `model` is not modified.

    Examples:
        >>> samples, labels = np.r_[x, -x[y == 0][:5]], [*names[y], *["fox"] * 5]
        >>> model = kc.retrain(model, samples, labels, steps=8)
        >>> kc.answer(model, np.stack([x[1], -x[0]])).label.tolist()
        ['dog', 'fox']
    """
    if not isinstance(model, keras.Model) and hasattr(model, "retrain"):
        return copy.copy(model).retrain(
            x, y, validation_data=validation_data, steps=steps, seed=seed
        )
    return retrain_keras_model(
        model, x, y, validation_data=validation_data, steps=steps, seed=seed, layer=layer
    )


@with_model_lock
def retrain_keras_model(
    model: keras.Model,
    x: InputData,
    y: InputData | None = None,
    *,
    validation_data: ValidationData | None = None,
    steps: int | None = None,
    seed: int = 0,
    layer: str | None = None,
) -> keras.Model:
    """`retrain` for a Keras model."""
    old = find_network(model, layer)
    rng = np.random.default_rng(check_count("seed", seed, 0))
    old.layer.require_centroids()
    steps = None if steps is None else check_count("steps", steps)
    short_training.check_model(model, steps)
    old.get_calibration()  # Invalidates a stale threshold, which must not influence the new one.
    classes, samples = read_training_data(old, x, y)
    samples = slice_batch(samples, samples.weights > 0)
    distribution = compute_class_distribution(old, classes, samples.labels)
    validation = None
    is_held_out = np.zeros(len(samples.labels), bool)
    if validation_data is None:
        for holdout in make_holdouts(samples.labels, _infer_groups(samples), seed)[:1]:
            is_held_out[holdout] = True
        is_held_out &= ~(distribution.is_added & (distribution.counts < FEW_SHOT_SIZE))[
            samples.labels
        ]
        is_held_out &= is_held_out.sum() >= _MIN_HELD_OUT_COUNT
    else:
        validation = read_validation_data(old, classes, validation_data)

    extended = short_training.build_extended_layer(old, classes, samples)
    is_few_shot = distribution.relative_counts < 1
    training = slice_batch(samples, ~is_held_out)
    if is_augmented := is_few_shot.any() and _is_numeric_table(model, samples.x):
        training = augment_classes(training, np.flatnonzero(is_few_shot), rng)
    training = reweight_to_class_sizes(training, distribution.weights)
    steps = steps or short_training.choose_step_count(old, extended, samples, distribution)
    clone = short_training.train_copy(
        old, classes, training, distribution.relative_counts, steps, rng
    )

    new = find_network(clone, layer)
    _set_centroids(DataAdapter(new, *slice_batch(samples, ~is_held_out)), distribution)
    if is_held_out.any():
        held_out.calibrate_retrained(old, new, slice_batch(samples, is_held_out))
    # Few-shot classes take the path of `add_classes`, which sets their logit scales.
    if (is_deferred := is_held_out | is_few_shot[samples.labels]).any():
        deferred = slice_batch(samples, is_deferred)
        add_samples(
            new.layer, DataAdapter(new, *deferred).iterate_encoded(), np.unique(deferred.labels)
        )
    if is_few_shot.any() and not is_augmented:
        _restore_logit_scales(new.layer, extended, is_few_shot)
    if validation is None:
        new.mark_calibrated()
    else:
        accept = new.layer.decision_rule.get_feasible_acceptance(validation.weights)
        held_out.calibrate_held_out(DataAdapter(new, *validation), accept)
    return clone


def _infer_groups(samples: Batch) -> np.ndarray:
    """Near-duplicates in a table of numbers, and equal samples in any other input."""
    x = samples.x
    if isinstance(x, np.ndarray) and x.ndim == 2 and x.dtype.kind == "f":
        return infer_groups(np.nan_to_num(x), samples.labels, TABLE_RADIUS)
    return factorize_keys(hash_samples(x))[1]


def _restore_logit_scales(layer: CentroidLayer, source: CentroidLayer, mask: np.ndarray) -> None:
    """Training overfits few samples, so their variance underestimates the noise in their mean."""
    if "logit_scales" in (state := layer.get_state()):
        state["logit_scales"][mask] = np.maximum(
            state["logit_scales"], source.get_state()["logit_scales"]
        )[mask]
        layer.set_state(state)


def _is_numeric_table(model: keras.Model, x: ArrayTree) -> bool:
    is_table = isinstance(x, np.ndarray) and x.ndim == 2 and x.dtype.kind == "f"
    return is_table and x.shape[1] < WIDE_INPUT_WIDTH and not has_categorical_inputs(model)


def _set_centroids(data: DataAdapter, distribution: ClassDistribution) -> None:
    """Leaves the few-shot classes empty, and excludes the held-out samples from the counts."""
    assert data.arrays is not None
    layer = data.network.layer
    used_counts = np.bincount(data.arrays.labels, minlength=len(distribution.counts))
    counts = distribution.max_counts - distribution.counts + used_counts
    totals = ClassTotals(distribution.weights, counts)
    fit_sub_centroids(layer, set_centroids(data.network, data.iterate_encoded(), totals))
    state = layer.get_state()
    is_few_shot = distribution.relative_counts[layer.decision_rule.merges.targets] < 1
    layer.reset_columns(state, np.flatnonzero(is_few_shot))
    layer.set_state(state)
