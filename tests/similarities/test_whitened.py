"""The default similarity, and its in-distribution score."""

import gc
import weakref

import keras
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

import keras_corel as kc
from keras_corel.similarities import sub_centroids
from keras_corel.similarities.whitened import Whitened
from tests.helpers import (
    compute_class_means,
    compute_outputs,
    fit_model,
    fit_reference_whitening,
    make_blobs,
    make_model,
    to_numpy,
)

many_traces = pytest.mark.many_traces


def make_head(x, y, **layer):
    model = make_model(y.max() + 1, x.shape[1], hidden=(), **layer)
    kc.update_centroids(model, x, y)
    return model


def make_rings(n, seed):
    """Two ring-shaped classes, whose centroids lie outside their support."""
    rng = np.random.default_rng(seed)
    y = np.arange(n) % 2
    angle = rng.uniform(0, 2 * np.pi, n)
    x = np.c_[np.cos(angle), np.sin(angle), 3 * y] + rng.normal(size=(n, 3)) * 0.03
    return x.astype("float32"), y


RING_CENTERS = np.array([[0, 0, 0], [0, 0, 3]], "float32")


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-3, 0), (100, 1e4)])
def test_scores_match_numpy_at_any_scale_and_offset(scale, offset):
    x, y = make_blobs()
    x *= np.arange(1, 7, dtype="float32")
    project = fit_reference_whitening(x, y)
    expected = project(x) @ project(compute_class_means(x, y)).T
    model = make_head(x * scale + offset, y)
    np.testing.assert_allclose(compute_outputs(model, x * scale + offset), expected, atol=1e-4)


def test_an_outlier_does_not_determine_the_scale():
    x, y = make_blobs(1500)
    expected = make_head(x, y).layers[-2].get_state()["scale"]
    x[0, 0] = 1000
    assert make_head(x, y).layers[-2].get_state()["scale"] == pytest.approx(expected, rel=0.3)


@pytest.fixture(scope="module")
def dropout_masks():
    similarity = Whitened(3, 1, "class")
    state = {"counts": keras.ops.full((3,), 10.0)}
    ones = keras.ops.ones((8, 9))
    return np.stack([to_numpy(similarity._apply_dropout(state, ones)) for _ in range(400)])


def test_dropout_skips_the_bias_coordinate(dropout_masks):
    assert (dropout_masks[..., -1] == 1).all()


def test_dropout_preserves_the_mean_at_its_maximum_rate(dropout_masks):
    assert np.mean(dropout_masks[..., :-1] == 0) == pytest.approx(0.3, abs=0.02)
    assert dropout_masks[..., :-1].mean() == pytest.approx(1, abs=0.03)


def test_dropout_masks_are_uncorrelated(dropout_masks):
    correlations = np.corrcoef(dropout_masks[..., :-1].reshape(400, -1).T)
    assert np.abs(correlations - np.eye(64)).max() < 0.25


def compute_shifted_training_accuracy(model, x, y):
    return np.mean(to_numpy(model(x[:600] * 3 + 20, training=True)).argmax(1) == y[:600])


def test_training_whitens_by_batch_statistics():
    x, y = make_blobs(6000)  # The dropout rate is low at this class size.
    assert compute_shifted_training_accuracy(make_head(x, y), x, y) > 0.97


def test_fit_without_centroid_updates_whitens_by_stored_statistics():
    x, y = make_blobs(6000)
    model = make_head(x, y)
    model.fit(x[:3], y[:3], verbose=0)
    assert compute_shifted_training_accuracy(model, x, y) < 0.7


@many_traces
@pytest.mark.parametrize("kind", ["arrays", "dataset", "running"])
@pytest.mark.parametrize("shuffled", [True, False])
def test_batches_of_one_class_are_not_centered(kind, shuffled):
    x, y = make_blobs(192)
    order = np.arange(192) if shuffled else np.argsort(y)
    model = make_model()
    history = []
    batch_weight = model.layers[-2].state["batch_weight"]
    recorder = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: history.append(float(batch_weight))
    )
    if kind == "running":
        model = kc.CorelModel(model, "running")
        model.compile("adam", kc.CorelLoss())
        model.fit(x[order], y[order], epochs=2, shuffle=False, callbacks=[recorder], verbose=0)
    elif kind == "arrays":
        fit_model(model, x[order], y[order], 2, [recorder], shuffle=False)
    else:
        from torch.utils.data import DataLoader

        loader = DataLoader(list(zip(x[order], y[order], strict=True)), 32)
        fit_model(model, loader, None, 2, [recorder], shuffle=False)
    assert history[6:] == [shuffled] * 6


@many_traces
def test_a_cnn_with_relu_outputs_converges_faster_than_with_cosine():
    x, y = load_digits(return_X_y=True)
    x = (x / 16).reshape(-1, 8, 8, 1).astype("float32")
    errors = {}
    for similarity in ("whitened", "cosine"):
        keras.utils.set_random_seed(0)
        stack = [keras.layers.Conv2D(32, 3, activation="relu") for _ in range(2)]
        stack += [keras.layers.GlobalAveragePooling2D(), kc.CentroidLayer(10, similarity)]
        model = keras.Sequential([keras.Input((8, 8, 1)), *stack])
        model.compile("adam", kc.CorelLoss())
        fit_model(model, x[:600], y[:600], 4)
        errors[similarity] = np.mean(kc.answer(model, x[600:]).label != y[600:])
    assert errors["whitened"] < 0.7 * errors["cosine"]


def calibrate_on_rings(model):
    return kc.calibrate(model, *make_rings(400, 1), out_of_scope=RING_CENTERS)


def test_sub_centroids_reject_the_center_of_a_ring():
    model = make_head(*make_rings(1000, 0))
    assert calibrate_on_rings(model).let_through == 0
    assert not kc.answer(model, RING_CENTERS).known.any()
    assert kc.answer(model, make_rings(400, 2)[0]).known.mean() == pytest.approx(0.95, abs=0.04)


def test_a_saved_serving_model_rejects_the_same_samples(tmp_path):
    model = make_head(*make_rings(1000, 0))
    calibrate_on_rings(model)
    kc.serving_model(model, reject=True).save(tmp_path / "m.keras")
    served = keras.saving.load_model(tmp_path / "m.keras")
    x = np.r_[RING_CENTERS, make_rings(400, 2)[0]]
    np.testing.assert_array_equal(compute_outputs(served, x) >= 0, kc.answer(model, x).known)


def test_calibrate_reports_the_false_accepts_of_a_similarity_without_sub_centroids():
    model = make_head(*make_rings(1000, 0), similarity="euclidean")
    result = calibrate_on_rings(model)
    assert result.let_through == 2
    assert tuple(result) == model.layers[-2].decision_rule.calibration


def test_a_traced_model_is_garbage_collected():
    model = make_head(*make_rings(100, 0))
    model.predict(RING_CENTERS, verbose=0)
    layer = weakref.ref(model.layers[-2])
    del model
    keras.backend.clear_session()
    gc.collect()
    assert layer() is None


def test_invalid_out_of_scope_arguments_leave_the_threshold_unset():
    model = make_head(*make_rings(100, 0))
    with pytest.raises(ValueError, match="NaN"):
        kc.calibrate(model, *make_rings(100, 1), out_of_scope=RING_CENTERS * np.nan)
    with pytest.raises(ValueError, match="accept=None"):
        kc.calibrate(model, *make_rings(100, 1), accept=None, out_of_scope=RING_CENTERS)
    assert model.layers[-1].threshold is None


@many_traces
def test_fit_and_its_checkpoints_end_with_sub_centroids(tmp_path):
    model = make_model(2, 3)
    fit_model(
        model, *make_rings(300, 0), 1, [keras.callbacks.ModelCheckpoint(tmp_path / "m.keras")]
    )
    for result in (model, keras.saving.load_model(tmp_path / "m.keras")):
        assert (result.layers[-2].get_state()["sub_labels"] >= 0).sum() > 30


@pytest.fixture
def imbalanced():
    """A calibrated model of two common classes and a rare one, and test samples by class."""
    x, y = make_blobs(4000, 4, 20, spread=1)
    x[y == 3] += np.random.default_rng(5).normal(size=(1000, 20))  # A higher variance.
    is_used = (y < 2) | ((y == 2) & (np.arange(4000) < 32))
    model = make_head(x[is_used], y[is_used])
    x_test, y_test = make_blobs(2000, 4, 20, seed=1, spread=1)
    kc.calibrate(model, x_test[y_test < 2], y_test[y_test < 2])
    return model, {0: x_test[y_test == 0], 2: x_test[y_test == 2], 3: x[y == 3]}


@many_traces
def test_a_rare_class_is_accepted(imbalanced):
    model, samples = imbalanced
    assert kc.answer(model, samples[2]).known.mean() > 0.8


@many_traces
def test_a_class_is_accepted_only_after_it_is_added(imbalanced):
    model, samples = imbalanced
    assert kc.answer(model, samples[3]).known.mean() < 0.01
    model = kc.add_classes(model, samples[3][:50])
    assert kc.answer(model, samples[3][50:]).known.mean() > 0.8


@many_traces
def test_a_removed_class_is_rejected(imbalanced):
    model, samples = imbalanced
    kc.remove_class(model, 0)
    assert kc.answer(model, samples[0]).known.mean() < 0.05


def test_no_sub_centroid_equals_a_training_sample():
    # Heavy tails give outliers, which k-means would put in clusters of one.
    points = np.random.default_rng(0).standard_cauchy((300, 8))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    centroids, labels = sub_centroids.compute_sub_centroids(
        np.tile(points, (4, 1)), np.arange(1200) % 2, np.ones(1200)
    )
    assert 30 < len(labels) <= 60
    assert cdist(centroids, points).min() > 1e-3


def test_sub_centroid_memory_is_bounded():
    assert sub_centroids.get_capacity(100_000, 2048) * 2048 <= 2**21
    assert sub_centroids.get_samples_per_class(100_000, 128) == 0


def test_cosine_weights_give_the_same_scores_in_a_whitened_layer(tmp_path):
    x, y = make_blobs()
    old = make_model(similarity="cosine")
    new = make_model()
    kc.update_centroids(old, x, y)
    kc.calibrate(old, x, y)
    old.save_weights(tmp_path / "m.weights.h5")
    new.load_weights(tmp_path / "m.weights.h5")
    np.testing.assert_allclose(compute_outputs(new, x), compute_outputs(old, x), atol=1e-6)
    np.testing.assert_array_equal(kc.answer(new, x).known, kc.answer(old, x).known)
