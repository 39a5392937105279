"""Data and model factories shared by the inspection tests."""

import numpy as np
import tensorflow as tf

import keras_corel as kc
from tests.helpers import make_blobs, make_model

X, Y = make_blobs(300)
CLASS_NAMES = np.array(["a", "b", "c"])


def make_fitted_model(x=X, y=Y, class_count=3, **layer_options):
    model = make_model(class_count, x.shape[1], hidden=(), **layer_options)
    kc.update_centroids(model, x, y)
    return model


def make_dataset(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays if len(arrays) > 1 else arrays[0]).batch(7)
