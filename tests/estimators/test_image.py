"""`CorelImageClassifier`, with encoders that need no download. See also test_keras_hub.py."""

import shutil

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import keras_corel as kc
from tests.helpers import compute_outputs

COLORS = {"blue": (30, 30, 200), "green": (30, 200, 30), "red": (200, 30, 30)}


def write_images(output_directory, class_names, count=10, seed=0):
    rng = np.random.default_rng(seed)
    for name in class_names:
        (output_directory / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.normal(COLORS[name], 25, (*rng.integers(8, 40, 2), 3))
            image = Image.fromarray(pixels.clip(0, 255).astype("uint8"))
            image.save(output_directory / name / f"{index}.png")
    return output_directory


def compute_mean_colors(images):
    return [np.mean(image, axis=(0, 1)) for image in images]


def build_small_network(image_size=8):
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(8, 3, activation="tanh")]
    return keras.Sequential([keras.Input((image_size, image_size, 3)), *layers])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    write_images(root / "train", ["blue", "red"], 12)
    write_images(root / "validation", ["blue", "red"], 12, seed=1)
    write_images(root / "new", ["green"], 3)
    write_images(root / "test", COLORS, seed=3)
    return root


@pytest.fixture
def model(root):
    model = kc.CorelImageClassifier(compute_mean_colors)
    return model.fit(root / "train", validation_data=str(root / "validation"))


@pytest.mark.many_traces
class TestDirectories:
    def test_calibrate_counts_false_accepts(self, model, root):
        assert model.calibrate(root / "validation", out_of_scope=root / "new").let_through_ == 0

    def test_subdirectory_names_added_class(self, model, root):
        assert kc.add_classes(model, root / "new").score(root / "test") == 1

    def test_class_names_override_subdirectory_names(self, model, root):
        extended = kc.add_classes(model, root / "new", class_names=["lime"])
        assert extended.predict(root / "new").tolist() == ["lime"] * 3

    def test_input_formats_give_equal_predictions(self, model, root):
        kc.add_examples(model.add_classes(root / "new"), root / "new")
        paths, labels = model.list_folder(root / "test")
        images = [Image.open(path).copy() for path in paths]
        for x in (root / "test", paths, pd.DataFrame({"file": paths}), images):
            assert model.predict(x).tolist() == labels

    def test_truncated_file_is_named_and_fit_changes_nothing(self, model, root, tmp_path):
        directory = shutil.copytree(root / "test", tmp_path / "test")
        paths, _ = model.list_folder(directory)
        paths[3].write_bytes(paths[3].read_bytes()[:60])
        with pytest.raises(ValueError, match=r"blue.3\.png"):
            model.fit(directory)
        assert model.predict(paths[-1]).tolist() == ["red"]

    def test_fit_requires_subdirectories(self, model, root):
        with pytest.raises(ValueError, match="is in none"):
            model.fit(root / "new" / "green")


def test_concatenated_keras_encoders_are_fine_tuned_served_and_saved(tmp_path):
    directory = write_images(tmp_path / "images", COLORS)
    encoders = [build_small_network(), build_small_network(6)]
    model = kc.CorelImageClassifier(encoders, fine_tune=True, epochs=2, random_state=0)
    model.fit(directory)
    frozen = kc.CorelImageClassifier(encoders).encode(directory)
    assert frozen.shape == (30, 16) and np.abs(model.encode(directory) - frozen).max() > 1e-3
    assert model.score(directory) == 1
    served = compute_outputs(kc.serving_model(model, "probabilities"), model.preprocess(directory))
    model.save(tmp_path / "model.keras")
    for actual in (served, kc.load(tmp_path / "model.keras").predict_proba(directory)):
        np.testing.assert_allclose(actual, model.predict_proba(directory), atol=1e-4)
