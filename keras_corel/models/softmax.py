"""Splits a softmax classifier into its encoder and its output layer."""

from typing import Any

import keras

from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.layers.nearest_centroid import NearestCentroid
from keras_corel.models.tcp_model import TcpModel


def replace_softmax_head(model: keras.Model, **layer_options: Any) -> keras.Model:
    """Return a centroid model that shares the encoder of `model`."""
    encoder, dense = split_softmax_model(model)
    layer = CentroidLayer(max(dense.units, 2), **layer_options)  # One sigmoid unit is two classes.
    inputs = encoder.inputs[0] if len(encoder.inputs) == 1 else encoder.input
    return keras.Model(inputs, NearestCentroid()(layer(encoder.outputs[0])))


def split_softmax_model(model: keras.Model) -> tuple[keras.Model, keras.layers.Dense]:
    """Return `(encoder, output_layer)`."""
    if isinstance(model, TcpModel):
        return model.encoder, model.anchors
    layers = list(model.layers) if len(getattr(model, "outputs", None) or []) == 1 else []
    while layers and isinstance(layers[-1], keras.layers.Softmax | keras.layers.Activation):
        layers.pop()
    if not layers or not isinstance(layers[-1], keras.layers.Dense):
        raise ValueError(
            "Expected a built Sequential or Functional model with one output, from a Dense layer "
            f"and an optional softmax. Received the last layers {model.layers[-2:]}."
        )
    if isinstance(model, keras.Sequential):
        inputs = keras.Input(batch_shape=model.inputs[0].shape, dtype=model.inputs[0].dtype)
        features = inputs
        for layer in layers[:-1]:
            features = layer(features)
        return keras.Model(inputs, features), layers[-1]
    return keras.Model(model.input, layers[-1].input), layers[-1]
