"""Saves an estimator as one file, which loads without network access or pickle.

The file is the `.keras` archive of `model_`, with these additional entries under `keras_corel/`:

- `estimator.json` and `arrays.npz`: a `FileState`.
- `encoder.keras`: a table estimator's `encoder` parameter, if that is a Keras model.
- `preprocessor.keras`: a pretrained encoder's KerasHub preprocessor, if it has one.
"""

import json
import os
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from sklearn.base import BaseEstimator

from keras_corel.encoders.pretrained import PretrainedEncoder
from keras_corel.ops.similarity import normalize_numpy
from keras_corel.saving import plain_data, schema
from keras_corel.saving.migrations import estimator_state, legacy_modules
from keras_corel.type_aliases import FilePath

_DIRECTORY_NAME = "keras_corel"
_STATE_FILENAME = "estimator.json"
_ARRAYS_FILENAME = "arrays.npz"
_MAX_COSINE_DISTANCE = 0.01  # Far above the error of half precision or of another runtime.


def save(estimator: BaseEstimator, path: FilePath) -> None:
    """Writes a fitted estimator atomically: a failure leaves an existing file unchanged."""
    path = Path(path)
    if path.suffix != ".keras" or not path.parent.is_dir():
        raise ValueError(
            f"`path` must end in .keras and be in an existing directory. Received: {str(path)!r}"
        )
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as temporary_directory:
        archive_path = Path(temporary_directory, "estimator.keras")
        directory = Path(temporary_directory, _DIRECTORY_NAME)
        directory.mkdir()
        _save_keras_object(estimator.model_, archive_path)
        _write_entries(estimator, directory)
        with zipfile.ZipFile(archive_path, "a") as archive:
            for entry in directory.iterdir():
                archive.write(entry, f"{_DIRECTORY_NAME}/{entry.name}")
        archive_path.replace(path)


def load(path: FilePath, encoder: Callable[..., object] | None = None) -> BaseEstimator:
    """Loads a file that an estimator's `save` wrote, without network access or pickle.

    Args:
        path: The `.keras` file.
        encoder: The function that was the estimator's `encoder`, which a file cannot store. For
            texts and images it is required, and must return the same vectors as before. For a
            table it is needed only to `fit` again.

    Returns:
        The fitted estimator.

    Examples:
        >>> kc.CorelClassifier(random_state=0).fit(x, names[y]).save("pets.keras")
        >>> kc.load("pets.keras").predict(x[:2]).tolist()
        ['cat', 'dog']
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = _extract_entries(path, Path(temporary_directory))
        state = _read_state(directory)
        keras_objects = {x.stem: _load_keras_object(x) for x in directory.glob("*.keras")}
    estimator = schema.create_estimator(state["class_name"])
    parameters = state["parameters"]
    assert state["fitted"] is not None
    encoder_class = schema.PRETRAINED_ENCODERS.get(state["fitted"]["preprocessor_type"])
    if "encoder" in keras_objects:
        parameters["encoder"] = keras_objects["encoder"]
    probe_embeddings = state["probe_embeddings"]
    lacks_builder = encoder_class is None and "encoder" not in parameters
    if encoder is not None:
        if probe_embeddings is None and not lacks_builder:
            raise ValueError("This file already contains its encoder. Leave `encoder` out.")
        parameters["encoder"] = encoder

    layers = _load_keras_object(path).layers
    start = len(layers) - state["classifier_layer_count"]
    classifier = keras.Sequential([keras.Input(state["classifier_input_shape"]), *layers[start:]])
    pretrained_encoder = None
    if encoder_class is not None and probe_embeddings is not None:
        pretrained_encoder = _verify_encoder(encoder_class, encoder, probe_embeddings)
    elif encoder_class is not None:
        pretrained_encoder = encoder_class(layers[start - 1], keras_objects.get("preprocessor"))
        parameters.setdefault("encoder", pretrained_encoder)
    schema.set_state(estimator, state, classifier, pretrained_encoder)
    return estimator


def _write_entries(estimator: BaseEstimator, directory: Path) -> None:
    state = schema.FileState(
        **schema.get_state(estimator),
        classifier_layer_count=len(estimator.classifier_.layers),
        classifier_input_shape=tuple(estimator.classifier_.input_shape[1:]),
        probe_embeddings=None,
    )
    encoder = estimator.encoder
    pretrained = schema.get_pretrained_encoder(estimator)
    if pretrained is None:
        if isinstance(encoder, keras.Layer):
            _save_keras_object(encoder, directory / "encoder.keras")
    elif pretrained.model is None:
        # A new instance has an empty cache, so this calls the function.
        state["probe_embeddings"] = _encode_probes(type(pretrained)(pretrained.function))
    elif pretrained.hub_preprocessor is not None:
        _save_keras_object(pretrained.hub_preprocessor, directory / "preprocessor.keras")
    members = encoder if isinstance(encoder, list | tuple) else [encoder]
    if not all(member is None or isinstance(member, str | os.PathLike) for member in members):
        state["parameters"].pop("encoder", None)
    arrays: dict[str, np.ndarray] = {}
    encoded = plain_data.encode_value(state, arrays)
    (directory / _STATE_FILENAME).write_text(json.dumps(encoded), "utf-8")
    np.savez(directory / _ARRAYS_FILENAME, allow_pickle=False, **arrays)


def _extract_entries(path: FilePath, output_directory: Path) -> Path:
    with open(path, "rb") as file:
        names = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
        if f"{_DIRECTORY_NAME}/{_STATE_FILENAME}" not in names:
            problem = "a plain model: use `keras.saving.load_model`" if names else "damaged"
            raise ValueError(
                f"Expected a file from an estimator's `save`. {file.name!r} is {problem}."
            )
        entries = [name for name in names if name.startswith(f"{_DIRECTORY_NAME}/")]
        zipfile.ZipFile(file).extractall(output_directory, entries)
    return output_directory / _DIRECTORY_NAME


def _read_state(directory: Path) -> schema.FileState:
    encoded = json.loads((directory / _STATE_FILENAME).read_bytes())
    schema.check_format(encoded)
    with np.load(directory / _ARRAYS_FILENAME, allow_pickle=False) as arrays:
        if encoded["format"] >= estimator_state.FIRST_SCHEMA_FORMAT:
            return plain_data.decode_value(encoded, arrays, {})
        legacy_state = plain_data.decode_value(encoded, arrays, legacy_modules.TABLE_CLASSES)
    return estimator_state.migrate_file(legacy_state)


def _save_keras_object(layer: keras.Layer, path: Path) -> None:
    keras.saving.save_model(layer, path)
    with zipfile.ZipFile(path) as archive:
        if b'"class_name": "__lambda__"' in archive.read("config.json"):
            raise ValueError(
                "The encoder contains a Python lambda, which could only be saved as pickled code. "
                "Replace it with `keras.ops` calls or a registered layer."
            )


def _load_keras_object(path: FilePath) -> keras.Layer:
    return keras.saving.load_model(path, compile=False, safe_mode=True)


def _encode_probes(encoder: PretrainedEncoder) -> np.ndarray:
    return np.asarray(encoder.encode(encoder.get_probe_samples()))


def _verify_encoder(
    encoder_class: type[PretrainedEncoder], function: object, expected: np.ndarray
) -> PretrainedEncoder:
    """Wraps `function`, and checks that it reproduces the `expected` probe embeddings."""
    if function is None:
        raise ValueError(
            "This estimator's encoder was a function, which a file cannot store. Pass the same one "
            "again: `load(path, encoder=function)`."
        )
    encoder = encoder_class.from_parameter(function)
    actual = _encode_probes(encoder)
    # Anisotropic encoders differ mainly after centering, so compare that too.
    pairs = [(actual, expected), (actual - actual.mean(axis=0), expected - expected.mean(axis=0))]
    if actual.shape != expected.shape or any(
        _compute_cosine_distance(*pair) > _MAX_COSINE_DISTANCE for pair in pairs
    ):
        raise ValueError(
            "This is not the encoder that the estimator was fitted with: its vectors, of width "
            f"{actual.shape[1]}, differ from the saved ones, of width {expected.shape[1]}. Pass "
            "the same function, with the same weights."
        )
    return encoder


def _compute_cosine_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Flattens both arrays. Returns 0 if both are all zeros."""
    difference = normalize_numpy(first.ravel()) - normalize_numpy(second.ravel())
    return float(np.square(difference).sum() / 2)
