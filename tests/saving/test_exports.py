"""Exports of each documented model type run in each target runtime without `keras_corel`."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import keras_corel as kc
from tests.helpers import fit_model, make_blobs, run_python

BACKEND = keras.backend.backend()
FORMATS = {"saved": "tf_saved_model", "tflite": "litert", "onnx": "onnx"}
CLASS_NAMES = ["cat", 'd"og\n', "öwl"]
(X, Y), X_TEST = make_blobs(width=16), make_blobs(96, 8, 16, seed=1)[0]

INFERENCE_SCRIPT = """
import pathlib, sys, numpy as np, onnxruntime, tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
for path in list(pathlib.Path().glob("*/model.*")):
    x = np.load(path.with_name("x.npy"))
    if path.suffix == ".saved":
        saved_model = tf.saved_model.load(path)
        outputs = saved_model.serve(x)
    elif path.suffix == ".tflite":
        runner = Interpreter(str(path)).get_signature_runner()
        outputs = runner(**dict.fromkeys(runner.get_input_details(), x))
    elif path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        values = session.run(None, {session.get_inputs()[0].name: x})
        outputs = {output.name: value for output, value in zip(session.get_outputs(), values)}
    else:
        continue
    np.savez(f"{path}.npz", **outputs)
assert "keras_corel" not in sys.modules
"""


def make_fitted_model(*encoder_layers, shape=(16,), y=Y, **options):
    layer = kc.CentroidLayer(3, class_names=CLASS_NAMES, **options)
    model = keras.Sequential([keras.Input(shape), *encoder_layers, layer, kc.NearestCentroid()])
    kc.update_centroids(model, X.reshape(-1, *shape), y)
    return model


def make_dense_model(**options):
    return make_fitted_model(
        kc.build_encoder(16, [16], batch_norm=True, dropout=0.1, noise=0.1), **options
    )


def make_cnn_model():
    image = keras.Input((4, 4, 1))
    feature_maps = keras.layers.Conv2D(8, 2, activation="relu")(keras.layers.RandomFlip()(image))
    learned_features = keras.layers.Flatten()(keras.layers.MaxPooling2D()(feature_maps))
    features = kc.KeepInput(0.3, radius=1)([learned_features, keras.layers.Flatten()(image)])
    return make_fitted_model(keras.Model(image, features), shape=(4, 4, 1))


def make_edited_model():
    model = kc.add_classes(
        make_dense_model(y=Y * (np.arange(120) < 30)), X_TEST[3::8], class_names=["fox"]
    )
    kc.remove_class(model, "öwl")
    return model


def fit_running_centroid_model():
    model = kc.CorelModel(make_dense_model(), "running")
    model.compile("adam", kc.CorelLoss())
    model.fit(X, Y, verbose=0)
    return model


def convert_softmax_model():
    layers = [keras.Input((16,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(3, "softmax")]
    return kc.from_softmax(keras.Sequential(layers), X, Y, class_names=CLASS_NAMES)


def make_timestamp_table(x):
    """Return a table with a constant column, missing values and timestamps that need float64."""
    table = pd.DataFrame(x[:, :3].astype("float64"), columns=["a", "b", "c"])
    return table.assign(time=1.8e9 + table["a"], a=1.7e12, b=table["b"].where(x[:, 5] < 1))


def fit_timestamp_estimator():
    return kc.CorelClassifier(epochs=2, random_state=0).fit(
        make_timestamp_table(X), np.array(CLASS_NAMES)[Y]
    )


def fit_default_estimator():
    """Fit on labels that are determined by thresholds on one column."""
    model = kc.CorelClassifier(random_state=0)
    model.fit(X, np.array(CLASS_NAMES)[np.argsort(np.argsort(X[:, 9])) // 40])
    return model


MODEL_FACTORIES = {
    "relu": lambda: make_fitted_model(keras.layers.Dense(64, "relu")),
    "euclidean with sub-centroids": lambda: make_dense_model(
        similarity="euclidean", centroids_per_class=2
    ),
    "mahalanobis": lambda: make_dense_model(similarity="mahalanobis"),
    "cnn with augmentation": make_cnn_model,
    "priors with added and removed classes": make_edited_model,
    "running centroids": fit_running_centroid_model,
    "from softmax": convert_softmax_model,
    "estimator": fit_default_estimator,
    "estimator with timestamp": fit_timestamp_estimator,
}
# Keras exports LiteRT only from TensorFlow, and nothing from torch without additional packages.
EXPORT_CASES = {
    "tensorflow": [(model_name, suffix) for model_name in MODEL_FACTORIES for suffix in FORMATS],
    "jax": [
        (model_name, "saved")
        for model_name in ("cnn with augmentation", "estimator with timestamp")
    ],
}.get(BACKEND, [])


def build_export_case(model_name):
    """Return the model, inputs that include non-finite samples, and the expected outputs."""
    model = MODEL_FACTORIES[model_name]()
    if isinstance(model, keras.Model):
        x = X_TEST.reshape(-1, *model.inputs[0].shape[1:]).copy()
        kc.calibrate(model, X.reshape(-1, *x.shape[1:])[Y < 2], Y[Y < 2])
    else:
        x = model.preprocess(
            make_timestamp_table(X_TEST) if "timestamp" in model_name else X_TEST
        ).copy()
    flattened, valid_x = x.reshape(len(x), -1), x.copy()
    flattened[0], flattened[1, 2], flattened[2, 2] = np.nan, np.nan, np.inf
    rejected_count = 3 if isinstance(model, keras.Model) else 0
    label, confidence, known = kc.answer(
        model, np.r_[valid_x[:3] if rejected_count else x[[0, 1, 3]], x[3:]]
    )
    label = kc.class_numbers(model, label)
    for index in {*range(rejected_count), 2}:
        label[index], confidence[index], known[index] = -1, 0, False
    return model, x, {"label": label, "confidence": confidence, "known": known}


@pytest.fixture(scope="module")
def exported_models(tmp_path_factory):
    output_directory, expected = tmp_path_factory.mktemp("exports"), {}
    for model_name, suffix in EXPORT_CASES:
        if model_name not in expected:
            model, x, expected[model_name] = build_export_case(model_name)
            serving_model = kc.serving_model(model, "answer")
            (output_directory / model_name).mkdir()
            np.save(output_directory / model_name / "x.npy", x)
        serving_model.export(
            output_directory / model_name / f"model.{suffix}", FORMATS[suffix], verbose=False
        )
    run_python("-c", INFERENCE_SCRIPT, cwd=output_directory, PYTHONPATH="")
    return output_directory, expected


@pytest.mark.xdist_group("exports")
@pytest.mark.parametrize(("model_name", "suffix"), EXPORT_CASES)
def test_exported_model_matches_original(exported_models, model_name, suffix):
    output_directory, expected_by_model = exported_models
    path = output_directory / model_name / f"model.{suffix}"
    expected = expected_by_model[model_name]
    outputs = np.load(f"{path}.npz")
    np.testing.assert_array_equal(outputs["label"], expected["label"])
    np.testing.assert_array_equal(outputs["known"], expected["known"])
    np.testing.assert_allclose(outputs["confidence"], expected["confidence"], atol=1e-3)
    assert not outputs["known"][0] and 0 < outputs["known"].sum() < 90
    names_path = path / "names.json" if path.is_dir() else path.with_name(f"{path.name}.names.json")
    assert json.loads(names_path.read_text())["class_names"][:3] == CLASS_NAMES


def test_loaded_serving_model_rejects_invalid_samples_and_supports_add_classes(tmp_path):
    model = make_cnn_model()
    model.compile("adam", kc.CorelLoss())
    x = X.reshape(-1, 4, 4, 1).copy()
    fit_model(model, x, Y, 1)
    kc.calibrate(model, x, Y)
    label, _, known = kc.answer(model, x)
    kc.serving_model(model, reject=True).save(tmp_path / "model.keras")
    serving_model = keras.saving.load_model(tmp_path / "model.keras")
    assert serving_model.layers[-2].class_names == CLASS_NAMES
    expected = np.where(known, kc.class_numbers(model, label), -1)
    x[5, 0, 0], expected[5] = np.nan, -1
    np.testing.assert_array_equal(serving_model.predict(x, verbose=0), expected)
    new_class_samples = X_TEST[3::8].reshape(-1, 4, 4, 1)
    assert (
        kc.add_classes(serving_model, new_class_samples).predict(new_class_samples, verbose=0) == 3
    ).mean() > 0.8


@pytest.mark.one_backend
def test_export_includes_additional_outputs(tmp_path):
    inputs = keras.Input((16,))
    scores = kc.NearestCentroid()(kc.CentroidLayer(3)(inputs))
    model = keras.Model(inputs, [keras.layers.Dense(1, name="price")(inputs), scores])
    kc.update_centroids(model, X, Y)
    kc.calibrate(model, X, Y)
    kc.serving_model(model, "answer").export(tmp_path, verbose=False)
    saved_model = tf.saved_model.load(tmp_path)
    outputs = saved_model.serve(X)
    np.testing.assert_array_equal(outputs["label"], Y)
    np.testing.assert_allclose(outputs["price"], model(X)[0], atol=1e-5)
