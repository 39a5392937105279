"""Compiled functions are invalidated when the model state that they captured changes."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_corel as kc
from tests.helpers import assert_centroids_equal_class_means, compute_outputs, fit_model, make_blobs

X, Y = make_blobs()


def train_normalized_model(x):
    normalization = layers.Normalization()
    normalization.adapt(x)
    model_layers = [
        keras.Input((6,)),
        normalization,
        layers.Dense(64),
        kc.CentroidLayer(3),
        kc.NearestCentroid(),
    ]
    model = keras.Sequential(model_layers)
    model.compile("adam", kc.CorelLoss())
    fit_model(model, x, Y, 1)
    assert (kc.top_k(model, x, 1)[0][:, 0] == Y).mean() > 0.9
    return model


@pytest.mark.parametrize("retrains", [True, False])
def test_centroids_are_exact_after_adapting_normalization_again(retrains):
    model, shifted_x = train_normalized_model(X), X * 9 + 50
    model.layers[0].adapt(shifted_x)
    if retrains:
        model.compile("adam", kc.CorelLoss())
        fit_model(model, shifted_x, Y, 1)
    else:
        kc.update_centroids(model, shifted_x, Y)
    assert_centroids_equal_class_means(model, shifted_x, Y)
    assert (kc.top_k(model, shifted_x, 1)[0][:, 0] == Y).mean() > 0.9


def test_top_k_matches_predict_after_loading_weights(tmp_path):
    model, shifted_x = train_normalized_model(X), X * 9 + 50
    train_normalized_model(shifted_x).save_weights(tmp_path / "m.weights.h5")
    model.load_weights(tmp_path / "m.weights.h5")
    model.compile("adam", kc.CorelLoss())
    labels = model.predict(shifted_x, verbose=0).argmax(1)
    np.testing.assert_array_equal(kc.top_k(model, shifted_x, 1)[0][:, 0], labels)


def test_step_traced_with_balanced_classes_applies_later_priors():
    model, subset_mask = train_normalized_model(X), (Y == 0) | (np.arange(120) < 15)
    model.evaluate(X, Y, verbose=0)
    fit_model(model, X[subset_mask], Y[subset_mask], 1)
    traced_loss = model.evaluate(X, Y, verbose=0)
    assert traced_loss == pytest.approx(float(kc.CorelLoss()(Y, model(X))), abs=1e-5)


@pytest.mark.one_backend
def test_variable_sequence_lengths_share_a_trace():
    traced_shapes = []

    class TraceRecorder(layers.Layer):
        def call(self, x):
            traced_shapes.append(x.shape)
            return x

    model_layers = [keras.Input((None, 2)), TraceRecorder(), layers.LSTM(4), kc.CentroidLayer(2)]
    model = keras.Sequential(model_layers)
    traced_shapes.clear()
    for length in range(1, 20):
        kc.update_centroids(model, np.random.random((4, length, 2)), [0, 1, 0, 1])
    assert len(traced_shapes) == 2


def test_set_weights_updates_every_traced_predict_function():
    subset_mask = (Y == 0) | (np.arange(120) < 15)
    model, source_model = train_normalized_model(X), train_normalized_model(X)
    kc.update_centroids(source_model, X[subset_mask], Y[subset_mask])
    kc.remove_class(source_model, 2)
    kc.add_examples(source_model, X[2:9:3], Y[2:9:3])
    outer_model = keras.Sequential([keras.Input((6,)), model])
    for traced_model in (model, outer_model):
        traced_model.predict(X, verbose=0)
    model.set_weights(source_model.get_weights())
    for traced_model in (model, outer_model):
        np.testing.assert_allclose(
            traced_model.predict(X, verbose=0), compute_outputs(source_model, X), atol=1e-5
        )
