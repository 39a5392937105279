"""Models that released versions saved must load, unchanged, in every later version.

`python -m tests.saving.test_saved_models` writes the fixtures of a new format. Never rewrite one.
"""

import gzip
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import keras_corel as kc
from keras_corel.layers.legacy_state import FORMAT_VERSION
from tests.helpers import (
    ROOT,
    compute_outputs,
    count_words,
    fit_model,
    make_blobs,
    make_model,
    run_python,
)
from tests.saved_models.cases import compute_mean_colours, make_edited_cases

FIXTURE_DIRECTORY = ROOT / "tests" / "saved_models"
EDITED_DIRECTORY = FIXTURE_DIRECTORY / "format_3" / "edited"
X, Y = make_blobs()


@pytest.mark.parametrize(
    "path",
    sorted(FIXTURE_DIRECTORY.glob("format_?/*.keras")),
    ids=lambda x: f"{x.parent.name}-{x.stem}",
)
def test_saved_model_reproduces_outputs_and_resumes_training(path):
    model = keras.saving.load_model(path)
    saved = np.load(path.with_suffix(".npz"))
    np.testing.assert_allclose(compute_outputs(model, saved["x"]), saved["answers"], atol=1e-4)
    if path.stem in ("router", "probabilities"):
        added = ["new"] if path.stem == "router" else []
        assert model.layers[-2].class_names == ["a", "b\tc", "é", *added]
        return
    step_count = int(model.optimizer.iterations)
    update = [] if path.stem == "tcp" else [kc.CentroidUpdate(X, Y)]
    assert np.isfinite(model.fit(X, Y, callbacks=update, verbose=0).history["loss"]).all()
    assert (step_count, int(model.optimizer.iterations)) == (4, 8)


def test_format_2_offsets_apply_to_serving_until_recalibration(tmp_path):
    saved = np.load(FIXTURE_DIRECTORY / "format_2" / "probabilities.npz")
    keras.saving.load_model(FIXTURE_DIRECTORY / "format_2" / "cosine.keras").save(
        tmp_path / "resaved.keras"
    )
    model = keras.saving.load_model(tmp_path / "resaved.keras")
    served = kc.serving_model(model, "probabilities")
    np.testing.assert_allclose(compute_outputs(served, saved["x"]), saved["answers"], atol=1e-4)
    prediction = kc.answer(model, saved["x"])
    np.testing.assert_allclose(prediction.confidence, saved["answers"].max(1), atol=1e-4)
    assert prediction.known is not None
    kc.calibrate(model, X, Y)
    assert not model.layers[-1].offsets.any()


@pytest.mark.parametrize("path", sorted(FIXTURE_DIRECTORY.glob("*/*.pickle")), ids=lambda x: x.stem)
def test_format_2_pickle_reproduces_outputs(path, tmp_path):
    saved = np.load(path.with_suffix(".npz"))
    loaded = pickle.loads(path.read_bytes())
    loaded.save(tmp_path / "resaved.keras")
    for model in (loaded, pickle.loads(pickle.dumps(loaded)), kc.load(tmp_path / "resaved.keras")):
        x = saved["x"]
        np.testing.assert_array_equal(model.predict(x), saved["labels"])
        np.testing.assert_allclose(model.predict_proba(x), saved["probabilities"], atol=1e-4)
        np.testing.assert_allclose(model.decision_function(x), saved["scores"], atol=1e-4)
        np.testing.assert_allclose(model.score_samples(x), saved["familiarity"], atol=1e-4)
        np.testing.assert_allclose(model.centroids_, saved["centroids"], atol=1e-6)
        np.testing.assert_array_equal(model.answer(x).known, saved.get("known"))
    assert clone(loaded).priors == "empirical"


def test_current_format_preserves_decision_rule(tmp_path):
    model = make_model(priors=[1, 2, 5])
    mask = (Y == 0) | (np.arange(120) < 30)
    fit_model(model, X[mask], Y[mask], 1)
    kc.calibrate(model, X, Y)
    model = kc.add_classes(model, -X[:9:3])
    x = make_blobs(80, 8)[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    np.testing.assert_equal(kc.answer(loaded, x), kc.answer(model, x))
    assert loaded.layers[-2].get_config() == model.layers[-2].get_config()


def make_estimator_cases():
    """Each estimator, with inputs that do not depend on a random generator."""
    indices = np.arange(90)
    y = np.array(["a", "b\tc", "é"])[indices % 3]
    table = pd.DataFrame(
        {
            "size": np.where(indices % 7, indices % 3 + np.sin(indices) / 3, np.nan),
            "kind": pd.Categorical(np.array([*"xyz"])[(indices + (indices % 5 == 0)) % 3]),
            "when": pd.date_range("2026-01-01", periods=90),
        }
    )
    texts = [f"{['card', 'parcel', 'bill'][i % 3]} w{i % 7} v{i % 11}" for i in indices]
    colors = 150 * np.eye(3)[indices % 3] + 100 * np.sin(np.outer(indices, [1, 2, 3])) ** 2
    images = np.tile(colors[:, None, None], (1, 4, 4, 1)).astype("uint8")
    thresholded = np.c_[indices % 3 + indices / 90, np.sin(np.outer(indices**2, [2, 3, 5]))]
    partial_labels = [label if i < 60 else -1 for i, label in enumerate(y)]
    return {
        "table": (kc.CorelClassifier(), table, y),
        "forest": (kc.CorelClassifier(), thresholded, y),
        "network": (kc.CorelClassifier(kc.build_encoder(3, [4]), epochs=2), colors / 255, y),
        "unlabelled": (kc.SemiSupervisedCorelClassifier(), colors, partial_labels),
        "text": (kc.CorelTextClassifier(count_words), texts, y),
        "pictures": (kc.CorelImageClassifier(compute_mean_colours), images, y),
    }


def compute_estimator_outputs(model, x):
    outputs = {"probabilities": model.predict_proba(x), "familiarity": model.score_samples(x)}
    return outputs | {"threshold": np.array(model.threshold_ or np.nan)}


@pytest.mark.many_traces
@pytest.mark.parametrize(
    "path", sorted(FIXTURE_DIRECTORY.glob("*/estimators/*.keras")), ids=lambda x: x.stem
)
def test_saved_estimator_reproduces_outputs_and_retrains(path):
    unfitted, x, y = make_estimator_cases()[path.stem]
    model = kc.load(path, unfitted.encoder if path.stem in ("text", "pictures") else None)
    saved = np.load(path.with_suffix(".npz"))
    assert type(model) is type(unfitted) and model.classes_.tolist() == ["ab", "é"]
    for name, values in compute_estimator_outputs(model, x).items():
        np.testing.assert_allclose(values, saved[name], atol=1e-3)
    assert model.retrain(x, y).score(x, y) > 0.9


def load_edited_fixture(name, suffix, encoder):
    path = EDITED_DIRECTORY / f"{name}.{suffix}"
    if suffix == "keras":
        return kc.load(path, encoder)
    return pickle.loads(gzip.decompress(path.read_bytes()))


@pytest.mark.many_traces
@pytest.mark.parametrize("suffix", ["keras", "pickle.gz"])
@pytest.mark.parametrize("name", [path.stem for path in sorted(EDITED_DIRECTORY.glob("*.keras"))])
def test_edited_format_3_estimator_reproduces_outputs_and_stays_editable(name, suffix, tmp_path):
    unfitted, x, y = make_edited_cases()[name]
    encoder = unfitted.encoder if name in ("notes", "text", "images") else None
    expected = np.load(EDITED_DIRECTORY / f"{name}.npz")
    loaded = load_edited_fixture(name, suffix, encoder)
    loaded.save(tmp_path / "resaved.keras")
    resaved = kc.load(tmp_path / "resaved.keras", encoder)
    for model in (loaded, resaved, pickle.loads(pickle.dumps(loaded))):
        assert type(model) is type(unfitted)
        assert model.classes_.tolist() == ["ab", "new", "renamed"]
        np.testing.assert_array_equal(model.answer(x).label, expected["labels"])
        np.testing.assert_allclose(model.predict_proba(x), expected["probabilities"], atol=1e-3)
        np.testing.assert_allclose(model.decision_function(x), expected["scores"], 1e-3, 1e-3)
        np.testing.assert_allclose(model.score_samples(x), expected["in_distribution"], 1e-3, 1e-3)
        np.testing.assert_allclose(model.threshold_ or np.nan, expected["threshold"])
        # The labels from before the edits still resolve.
        model.add_examples(x[:3], y[:3]).remove_examples(x[:3], y[:3])
        model.add_classes(x[y == "gone"], np.full(20, "added"))
        model.rename_class("new", "newer").merge_classes(["ab", "renamed"], into="merged")
        assert model.classes_.tolist() == ["added", "merged", "newer"]
        assert "added" in model.predict(x[y == "gone"])
        assert "newer" not in model.remove_class("newer").predict(x)


@pytest.mark.many_traces
@pytest.mark.parametrize("suffix", ["keras", "pickle.gz"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("forest", None),
        ("keras_images", None),
        ("network", "whitened"),
        ("float64", "euclidean"),
    ],
)
def test_migration_replaces_only_default_similarity(name, expected, suffix):
    assert load_edited_fixture(name, suffix, None).similarity == expected


@pytest.mark.many_traces
@pytest.mark.parametrize("name", ["forest", "text"])
def test_edited_format_3_estimator_supports_partial_fit(name):
    unfitted, x, y = make_edited_cases()[name]
    model = load_edited_fixture(name, "keras", unfitted.encoder)
    x, y = x[y != "gone"], y[y != "gone"]
    assert model.partial_fit(x, y).classes_.tolist() == ["ab", "new", "renamed"]
    assert model.score(x, y) > 0.9


@pytest.mark.many_traces
def test_format_3_pickle_loads_without_prior_import():
    code = "import gzip, pickle, sys; print(*pickle.load(gzip.open(sys.argv[1])).classes_)"
    assert run_python("-c", code, EDITED_DIRECTORY / "table.pickle.gz").strip() == "ab new renamed"


def write_estimators(output_directory):
    output_directory.mkdir()
    for name, (model, x, y) in make_estimator_cases().items():
        model.set_params(random_state=0).fit(x, y).merge_classes(["a", "b\tc"], into="ab")
        model.save(output_directory / f"{name}.keras")
        np.savez(output_directory / f"{name}.npz", **compute_estimator_outputs(model, x))


def write_fixtures():
    keras.utils.set_random_seed(0)
    encoder = keras.Sequential([keras.Input((6,)), kc.build_encoder(6, [4])])
    layer = kc.CentroidLayer(3, class_names=["a", "b\tc", "é"])
    models = {
        "whitened": keras.Sequential([encoder, layer, kc.NearestCentroid()]),
        "cosine": make_model(hidden=[4], similarity="cosine"),
        "modes": make_model(hidden=[4], similarity="euclidean", centroids_per_class=2),
        "mahalanobis": make_model(hidden=[4], similarity="mahalanobis", weighting="density"),
        "shared": make_model(hidden=[4], similarity="mahalanobis", covariance="shared"),
        "running": kc.CorelModel(make_model(hidden=[4]), "running", rivals=2),
    }
    for model in models.values():
        loss = kc.CorelLoss(hardness=3, repulsion_weights=np.full((3, 3), 0.5))
        model.compile("adam", loss, metrics=[kc.MacroF1(), kc.OwnDistance(), kc.RivalDistance()])
        fit_model(model, X, Y, 1)
    models["tcp"] = kc.TcpModel(kc.build_encoder(6, [4]), 3)
    models["tcp"].compile("adam", metrics=["accuracy"])
    models["tcp"].fit(X, Y, verbose=0)
    kc.update_centroids(models["whitened"], X, Y, np.where(Y, 1, 9))
    kc.calibrate(models["whitened"], X, Y)
    assert models["whitened"].layers[-1].offsets.any()
    models["probabilities"] = kc.serving_model(models["whitened"], "probabilities")
    x = make_blobs(24, 8)[0]
    extended = kc.add_classes(models["whitened"], x[3::8], class_names=["new"])
    models["router"] = kc.serving_model(extended, reject=True)
    output_directory = FIXTURE_DIRECTORY / f"format_{FORMAT_VERSION}"
    output_directory.mkdir(parents=True)
    for name, model in models.items():
        model.save(output_directory / f"{name}.keras")
        np.savez(output_directory / f"{name}.npz", x=x, answers=compute_outputs(model, x))
    write_estimators(output_directory / "estimators")


if __name__ == "__main__":
    write_fixtures()
