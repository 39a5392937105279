"""Conversion of a trained softmax classifier to a centroid model."""

from typing import Any

import keras
import numpy as np

from keras_corel.backend import execution
from keras_corel.editing.centroids import update_centroids
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.network import find_network
from keras_corel.losses import CorelLoss
from keras_corel.models.copying import copy_model
from keras_corel.models.softmax import replace_softmax_head
from keras_corel.models.tcp_model import TcpModel
from keras_corel.type_aliases import Config, InputData

_MAX_SHARED_COVARIANCE_WIDTH = 4096  # A wider covariance takes too long to invert.
_SUBSAMPLE_SIZE = 4096
_MAX_ACCURACY_DROP = 0.01


def from_softmax(
    model: keras.Model, x: InputData, y: InputData | None = None, **layer_options: Any
) -> keras.Model:
    """Converts a trained softmax classifier or a `TcpModel` to a centroid model, without training.

    The result is a compiled copy whose last Dense layer is replaced by the class means of `x` and
    `y`, so it supports calibration, rejection and `add_classes`.

    The default similarity is the whitened cosine, which is best for rejection and for adding
    classes. If that costs over 0.01 of accuracy on a subsample, a Mahalanobis distance with a
    shared covariance is used, whose decision boundaries are linear like those of softmax.

    Args:
        model: A Sequential or Functional model that ends in a Dense layer, optionally with a
            softmax.
        x: Its training samples, in a format that `update_centroids` accepts.
        y: The labels, if `x` is not a dataset.
        **layer_options: Arguments of `CentroidLayer`, such as `class_names`.

    Returns:
        The new model. `model` itself does not change.

    Examples:
        >>> dense = [keras.layers.Dense(16, "relu"), keras.layers.Dense(3, "softmax")]
        >>> softmax = keras.Sequential([keras.Input((6,)), *dense])
        >>> converted = kc.from_softmax(softmax, x, y, class_names=names)
        >>> kc.answer(converted, x[:2]).label.tolist()
        ['cat', 'dog']
    """
    if "similarity" in layer_options or isinstance(model, TcpModel):
        return _convert_model(model, x, y, layer_options)
    linear_options = {"similarity": "mahalanobis", "covariance": "shared", **layer_options}
    if "covariance" in layer_options:
        return _convert_model(model, x, y, linear_options)
    default_model = _convert_model(model, x, y, layer_options)
    accuracy = _compute_accuracy(default_model, x, y)
    if (
        accuracy >= 1 - _MAX_ACCURACY_DROP
        or find_network(default_model).layer.width > _MAX_SHARED_COVARIANCE_WIDTH
    ):
        return default_model
    linear_model = _convert_model(model, x, y, linear_options)
    return (
        linear_model
        if _compute_accuracy(linear_model, x, y) > accuracy + _MAX_ACCURACY_DROP
        else default_model
    )


def _convert_model(
    model: keras.Model, x: InputData, y: InputData | None, layer_options: Config
) -> keras.Model:
    clone = copy_model(replace_softmax_head(model, **layer_options))
    update_centroids(clone, x, y)
    clone.compile("adam", loss=CorelLoss(), metrics=["accuracy"])
    return clone


def _compute_accuracy(model: keras.Model, x: InputData, y: InputData | None) -> float:
    """Aggregates over all processes, so that they select the same similarity."""
    adapter = DataAdapter(find_network(model), x, y)
    subsample = adapter.draw_subsample(_SUBSAMPLE_SIZE).get_samples()
    correct = (
        adapter.network.compute_top_k(adapter.with_batch(subsample), 1)[1][:, 0] == subsample.labels
    )
    correct_weight, total_weight = execution.sum_over_processes(
        np.array([correct @ subsample.weights, subsample.weights.sum()])
    )
    return float(correct_weight / total_weight)
