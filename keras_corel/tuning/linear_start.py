"""PCA initialization of a linear encoder."""

import keras
from sklearn.utils.extmath import randomized_svd

from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.introspection import iterate_layers
from keras_corel.engine.network import find_network
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.type_aliases import InputData


def initialize_from_pca(encoder: keras.Model, x: InputData, steps: int | None) -> None:
    """Set the Dense kernel to the principal axes of `x`. Random weights converge slowly."""
    placeholder_model = keras.Sequential([keras.layers.Flatten(), CentroidLayer(2)])
    adapter = DataAdapter(find_network(placeholder_model), x, steps=steps, labelled=False)
    samples = adapter.draw_subsample(4096).get_samples().x
    samples = samples.reshape(len(samples), -1).astype("float32")
    dense = next(
        layer for layer in iterate_layers(encoder) if isinstance(layer, keras.layers.Dense)
    )
    kernel = dense.get_weights()[0]
    mean = samples.mean(axis=0)
    axes = randomized_svd(samples - mean, min(dense.units, *samples.shape), random_state=0)[2]
    kernel[:, : len(axes)] = axes.T
    dense.set_weights([kernel, -mean @ kernel])
