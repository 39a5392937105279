"""Builds the multilayer perceptron of the COREL-Net report, with a skip connection."""

from collections.abc import Sequence

import keras
from keras import layers

from keras_corel.checks import check_count, check_number
from keras_corel.layers.keep_input import KeepInput

# From this input width on, one wide layer with dropout beats a deep stack, a few epochs suffice,
# and augmentation does not help.
WIDE_INPUT_WIDTH = 128


def build_encoder(
    input_shape: int | Sequence[int],
    widths: Sequence[int] = (512, 256),
    *,
    activation: str = "leaky_relu",
    leak: float = 0.1,
    dropout: float = 0.0,
    input_dropout: float = 0.0,
    noise: float = 0.0,
    batch_norm: bool = False,
    keep_input: float = 0.5,
) -> keras.Model:
    """A stack of dense layers, to go before a `CentroidLayer`.

    Args:
        input_shape: The shape of one sample. Samples with several axes are flattened.
        widths: The size of each layer.
        activation: The name of a Keras activation, applied after every layer.
        leak: The negative slope of `"leaky_relu"`.
        dropout: The dropout rate between layers.
        input_dropout: The dropout rate on the input.
        noise: The standard deviation of noise added to the input in training.
        batch_norm: Whether to normalise each layer's output before its activation.
        keep_input: The weight of a skip connection that concatenates the input to the output.
            Training discards features that the known classes do not need, but rejection and
            classes added later need them. Use 0.7 on embeddings, and 0 to disable it.

    Returns:
        A model from samples to vectors, which `keep_input` makes wider than the last layer.

    Examples:
        >>> kc.build_encoder(64, [128, 32]).output_shape
        (None, 96)
    """
    shape = tuple(input_shape) if isinstance(input_shape, Sequence) else (input_shape,)
    if not isinstance(widths, Sequence) or not widths:
        raise ValueError(f"`widths` must list at least one layer size. Received: {widths=}")
    check_number("leak", leak)
    check_number("dropout", dropout, below=1)
    inputs = keras.Input([check_count("input_shape", size) for size in shape])
    flat_inputs = x = layers.Flatten()(inputs) if len(shape) > 1 else inputs
    if check_number("input_dropout", input_dropout, below=1):
        x = layers.Dropout(input_dropout)(x)
    if check_number("noise", noise, below=1):
        x = layers.GaussianNoise(noise)(x)
    for depth, width in enumerate(widths):
        if depth and dropout:
            x = layers.Dropout(dropout)(x)
        x = layers.Dense(check_count("widths", width))(x)
        if batch_norm:
            x = layers.BatchNormalization(momentum=0.9)(x)  # Keras's 0.99 lags in short fits.
        if activation == "leaky_relu":
            x = layers.LeakyReLU(leak)(x)
        else:
            x = layers.Activation(activation)(x)
    if check_number("keep_input", keep_input, below=1):
        x = KeepInput(keep_input)([x, flat_inputs])
    return keras.Model(inputs, x)
