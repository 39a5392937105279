"""Compilation of cloned models, and the default learning rate schedule."""

import warnings

import keras
import numpy as np

from keras_corel.engine.introspection import list_compiled_objects


def make_warmup_cosine_schedule(
    learning_rate: float, step_count: int
) -> keras.optimizers.schedules.LearningRateSchedule:
    """Warm up to `learning_rate` over 10% of `step_count`, then decay to 0."""
    warmup_steps = step_count // 10
    return keras.optimizers.schedules.CosineDecay(
        initial_learning_rate=0.0 if warmup_steps else learning_rate,
        decay_steps=step_count - warmup_steps,
        warmup_target=learning_rate,
        warmup_steps=warmup_steps,
    )


def compile_like(
    clone: keras.Model, source: keras.Model, old_class_count: int, new_class_count: int
) -> None:
    """Compile `clone` from the compile config of `source`, with a new optimizer and metrics."""
    if not source.compiled:
        return
    custom_objects = list_compiled_objects(source)
    try:
        config = source.get_compile_config()
        padded_config = _pad_repulsion_weights(config, old_class_count, new_class_count)
        # The scope lets unregistered custom metrics and losses deserialize.
        with keras.saving.custom_object_scope({item.__name__: item for item in custom_objects}):
            clone.compile_from_config(padded_config)
    except (NotImplementedError, TypeError, ValueError) as error:
        warnings.warn(
            "The new model is not compiled, because Keras could not copy the optimizer, loss or "
            f"metrics. It can predict. Call `compile` before training. Keras error: {error!s:.200}",
            stacklevel=3,
        )


def _pad_repulsion_weights(config: object, old_count: int, new_count: int) -> object:
    """Pad each `repulsion_weights` matrix in `config` to `new_count` classes with weight 1."""
    if isinstance(config, list):
        return [_pad_repulsion_weights(item, old_count, new_count) for item in config]
    if not isinstance(config, dict):
        return config
    matrix = config.get("repulsion_weights")
    if matrix is not None and len(matrix) == old_count:
        matrix = np.pad(matrix, (0, new_count - old_count), constant_values=1)
        return {**config, "repulsion_weights": matrix.tolist()}
    return {key: _pad_repulsion_weights(item, old_count, new_count) for key, item in config.items()}
