"""Checks of non-finite values, extreme scales and column names in the inputs of a Keras model."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import sparse

import keras_corel as kc
from tests.helpers import compute_outputs, fit_model, make_blobs

X, Y = make_blobs(spread=0.2)
TABLE = pd.DataFrame(X, columns=list("uvwxyz"))


def make_relu_model(*preprocessing_layers):
    layers = [
        *preprocessing_layers,
        keras.layers.Dense(64, "relu"),
        kc.CentroidLayer(3),
        kc.NearestCentroid(),
    ]
    model = keras.Sequential([keras.Input((6,)), *layers])
    model.compile("adam", kc.CorelLoss())
    return model


def make_corrupted_inputs(value=np.nan, dtype="float32"):
    x = X.astype(dtype)
    x[37, 2] = value
    return x


@pytest.mark.parametrize(
    ("make_data", "message"),
    [
        (lambda: (make_corrupted_inputs(), Y), r"Sample 37 contains nan in the columns \[2\]"),
        (lambda: (make_corrupted_inputs(-np.inf), Y), "Sample 37 contains -inf"),
        (lambda: (make_corrupted_inputs(1e300, "float64"), Y), "Sample 37 contains 1e"),
        (
            lambda: (sparse.csr_array(make_corrupted_inputs()), Y),
            r"Sample 37 contains nan in the columns \[2\]",
        ),
        (
            lambda: (
                tf.data.Dataset.from_tensor_slices((make_corrupted_inputs(), Y)).batch(32),
                None,
            ),
            "5 of batch 1",
        ),
        (lambda: (X * 1e20, Y), "Scale the inputs"),
        (lambda: (X * 1e-7, Y), "Scale the inputs"),
        (lambda: (make_corrupted_inputs(1e20), Y), "in sample 37"),
        (lambda: (np.r_[X[:1], X[1:] * 1e-7], Y), "Scale the inputs"),
        (lambda: (X + np.outer(1.7e9 + 1e5 * np.arange(120), np.eye(6)[0]), Y), "Scale the inputs"),
    ],
)
def test_invalid_values_raise_before_any_weight_update(make_data, message):
    model = make_relu_model()
    initial_weights = model.get_weights()
    with pytest.raises(ValueError, match=message):
        fit_model(model, *make_data())
    np.testing.assert_equal(model.get_weights(), initial_weights)


def test_nan_is_detected_by_every_entry_point():
    model = make_relu_model()
    fit_model(model, X, Y)
    for call in (
        lambda x: kc.add_classes(model, x),
        lambda x: kc.add_examples(model, x, Y),
        lambda x: kc.calibrate(model, x, Y),
        lambda x: kc.answer(model, x),
        lambda x: model.fit(x, Y, verbose=0),
        lambda x: model.fit(x, Y, callbacks=[kc.CentroidUpdate(X, Y)], verbose=0),
        lambda x: fit_model(model, X, Y, validation_data=(x, Y)),
    ):
        with pytest.raises(ValueError, match="Sample 37"):
            call(make_corrupted_inputs())
    kc.calibrate(model, X, Y)
    assert compute_outputs(kc.serving_model(model), make_corrupted_inputs()).tolist() == [
        *Y[:37],
        -1,
        *Y[38:],
    ]
    assert np.isnan(
        compute_outputs(kc.serving_model(model, "probabilities"), make_corrupted_inputs())[37]
    ).all()


def test_encoder_that_imputes_or_rescales_passes_the_checks():
    model = make_relu_model(keras.layers.Lambda(keras.ops.nan_to_num))
    fit_model(model, make_corrupted_inputs(), Y)
    np.testing.assert_array_equal(kc.answer(model, make_corrupted_inputs()).label, Y)
    clone = make_relu_model(keras.layers.Lambda(keras.ops.nan_to_num))
    clone.set_weights(model.get_weights())
    np.testing.assert_array_equal(
        compute_outputs(kc.serving_model(clone), make_corrupted_inputs()), Y
    )
    for scale in (1e20, 1e-7):
        model = make_relu_model(keras.layers.Rescaling(1 / scale))
        fit_model(model, X * scale, Y)
        np.testing.assert_array_equal(kc.answer(model, X * scale).label, Y)


@pytest.mark.parametrize("validation_split", [0, 0.2])
def test_columns_are_matched_by_name_after_training_on_a_table(validation_split, tmp_path):
    model, reordered_table = make_relu_model(), TABLE[list("zyxwvu")]
    fit_model(model, TABLE, Y, validation_split=validation_split)
    model.save(tmp_path / "model.keras")
    model = kc.add_classes(
        keras.saving.load_model(tmp_path / "model.keras"), -reordered_table[Y == 0]
    )
    expected = kc.answer(model, X).label
    assert (expected == Y).mean() > 0.95
    np.testing.assert_array_equal(kc.answer(model, reordered_table).label, expected)
    assert (kc.answer(model, -X[Y == 0]).label == 3).all()
    np.testing.assert_array_equal(
        kc.serving_model(model).predict(reordered_table, verbose=0), expected
    )
    with pytest.raises(ValueError, match=r"lacks \['u'\], and has \['t'\]"):
        kc.answer(model, TABLE.rename(columns={"u": "t"}))
    for call in (model.fit, model.evaluate):
        with pytest.raises(ValueError, match="matches by position"):
            call(reordered_table, Y, verbose=0)


def test_nan_from_a_generator_is_detected_after_the_epoch():
    batches = ((make_corrupted_inputs(), Y) for _ in range(4))
    with pytest.raises(ValueError, match="NaN"):
        make_relu_model().fit(
            batches, callbacks=[kc.CentroidUpdate(X, Y)], shuffle=False, verbose=0
        )


def test_nan_is_accepted_only_in_imputed_columns():
    ops = keras.ops
    imputer = keras.layers.Lambda(
        lambda x: ops.concatenate([x[:, :2], ops.nan_to_num(x[:, 2:])], 1)
    )
    model, x = make_relu_model(imputer), make_corrupted_inputs()
    fit_model(model, x, Y)
    x[50, 1] = np.nan
    with pytest.raises(ValueError, match="Sample 50"):
        kc.answer(model, x)
    assert compute_outputs(kc.serving_model(model), x).tolist() == [*Y[:50], -1, *Y[51:]]
