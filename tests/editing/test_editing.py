import gc
import weakref

import keras
import numpy as np
import pytest
from keras import layers
from sklearn.datasets import load_digits, load_iris

import keras_corel as kc
from tests.helpers import (
    assert_centroids_equal_class_means,
    compute_class_means,
    compute_outputs,
    encode_samples,
    fit_model,
    get_centroids,
    make_blobs,
    make_model,
    to_numpy,
)
from tests.layers.test_centroid_layer import LAYER_OPTIONS

X, Y = make_blobs(200, 5)
IS_OLD = Y < 3


def make_base_model(classes=3, **layer):
    model = make_model(classes, hidden=(32,), **layer)
    kc.update_centroids(model, X[IS_OLD], Y[IS_OLD])
    return model


@pytest.mark.parametrize("shape", LAYER_OPTIONS)
def test_added_classes_are_predicted_and_old_scores_are_unchanged(shape):
    model = make_base_model(**shape)
    before = compute_outputs(model, X)
    extended = kc.add_classes(model, X[~IS_OLD][:10], Y[~IS_OLD][:10])
    np.testing.assert_array_equal(get_centroids(extended)[:3], get_centroids(model))
    np.testing.assert_allclose(compute_outputs(extended, X)[:, :3], before, atol=1e-5)
    assert (compute_outputs(extended, X).argmax(1) == Y).mean() > 0.95
    kc.add_examples(extended, X[~IS_OLD][10:], Y[~IS_OLD][10:])
    np.testing.assert_allclose(compute_outputs(extended, X)[:, :3], before, atol=1e-5)
    assert (compute_outputs(extended, X).argmax(1) == Y).mean() > 0.95


def compute_recalls(model, x, y):
    return np.bincount(y, kc.answer(model, x).label == y) / np.bincount(y)


def reset_searched_scales(model):
    layer = model.layers[-2]
    layer.set_state(layer.get_state() | {"searched_scales": np.ones(layer.num_classes)})


@pytest.fixture(scope="module")
def bimodal():
    """A model without class 4, whose two modes are near classes 0 and 1, and its data."""
    centers = 4 * np.eye(8)[[0, 1, 2, 3, 0, 1]]
    centers[4:, 4] = 2
    modes = np.arange(1800) % 6
    noise = np.random.default_rng(0).normal(scale=0.3, size=(1800, 8))
    x, x_test = np.split((centers[modes] + noise).astype("float32"), 2)
    y, y_test = np.split(modes.clip(max=4), 2)
    model = make_model(4, 8, hidden=())
    kc.update_centroids(model, x[y < 4], y[y < 4])
    return model, x[y == 4], x_test, y_test


@pytest.mark.many_traces
def test_scale_search_raises_the_recall_of_a_bimodal_class(bimodal):
    model, x, x_test, y_test = bimodal
    extended = kc.add_classes(model, x[:30])
    assert compute_recalls(extended, x_test, y_test).min() > 0.9
    reset_searched_scales(extended)
    assert compute_recalls(extended, x_test, y_test)[4] < 0.2


@pytest.mark.many_traces
def test_adding_examples_keeps_the_recall_of_a_bimodal_class(bimodal):
    model, x, x_test, y_test = bimodal
    extended = kc.add_classes(model, x[:30])
    before = compute_recalls(extended, x_test, y_test)[4]
    kc.add_examples(extended, x[30:], [4] * len(x[30:]))
    assert compute_recalls(extended, x_test, y_test)[4] > before - 0.1


@pytest.mark.many_traces
def test_remove_examples_undoes_add_examples_for_a_scaled_class(bimodal):
    model, x, x_test, _ = bimodal
    extended = kc.add_classes(model, x[:30])
    expected = compute_outputs(extended, x_test)
    kc.add_examples(extended, x[30:], [4] * len(x[30:]))
    kc.remove_examples(extended, x[30:], [4] * len(x[30:]))
    np.testing.assert_allclose(compute_outputs(extended, x_test), expected, atol=1e-5)


@pytest.mark.many_traces
def test_the_searched_scale_does_not_affect_in_distribution_scores(bimodal):
    model, x, x_test, _ = bimodal
    extended = kc.add_classes(model, x[:30])
    layer = extended.layers[-2]
    encoded = keras.ops.convert_to_tensor(encode_samples(extended, x_test))
    expected = to_numpy(layer.score_in_distribution(encoded, layer(encoded)))
    reset_searched_scales(extended)
    actual = to_numpy(layer.score_in_distribution(encoded, layer(encoded)))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.fixture
def mislabeled_iris():
    """Class 2 is added with 8 samples of class 1. Without them it is close to class 0."""
    x, y = load_iris(return_X_y=True)
    x = ((x - x.mean(axis=0)) / x.std(axis=0)).astype("float32")
    y = np.array([1, 2, 0])[y]
    mislabeled = x[1:16:2]
    model = make_model(2, 4, hidden=())
    kc.update_centroids(model, x[::2][y[::2] < 2], y[::2][y[::2] < 2])
    model = kc.add_classes(model, np.r_[x[50:100:2], mislabeled])
    assert model.layers[-2].get_state()["searched_scales"][2] > 1.05
    return model, mislabeled, x[1::2], y[1::2]


@pytest.mark.many_traces
def test_the_overlap_penalty_preserves_the_recall_of_a_neighboring_class(mislabeled_iris):
    model, mislabeled, x_test, y_test = mislabeled_iris
    kc.remove_examples(model, mislabeled, [2] * 8)
    assert compute_recalls(model, x_test, y_test).min() > 0.75  # 0.44 without the penalty.


@pytest.mark.many_traces
def test_the_inverse_edit_removes_the_overlap_penalty(mislabeled_iris):
    model, mislabeled, x_test, _ = mislabeled_iris
    expected = compute_outputs(model, x_test)
    kc.remove_examples(model, mislabeled, [2] * 8)
    kc.add_examples(model, mislabeled, [2] * 8)
    np.testing.assert_allclose(compute_outputs(model, x_test), expected, atol=1e-5)


@pytest.mark.many_traces
@pytest.mark.parametrize("seed", range(3))
def test_scale_search_preserves_the_recall_of_classes_added_together(seed):
    x, y = load_digits(return_X_y=True)
    x, x_test = np.split((x / 16).astype("float32"), [330])
    y, y_test = np.split(np.random.default_rng(seed).permutation(10)[y], [330])
    model = make_model(3, 64, hidden=(64, 64))
    fit_model(model, x[y < 3], y[y < 3], epochs=6)
    model = kc.add_classes(model, x[y >= 3], y[y >= 3])
    recalls = compute_recalls(model, x_test, y_test)
    reset_searched_scales(model)
    assert (recalls > compute_recalls(model, x_test, y_test) - 0.1).all()


def test_an_extended_model_trains_and_saves_independently_of_its_source(tmp_path):
    loss = kc.CorelLoss(repulsion_weights=np.full((3, 3), 0.5))
    model = make_model(class_names=["a", "b", "c"], loss=loss)
    fit_model(model, X[IS_OLD], Y[IS_OLD])
    before = compute_outputs(model, X)
    extended = kc.add_classes(model, X[Y == 3], class_names=["d"])
    assert extended.predict(X, verbose=0).shape == (200, 4)
    assert np.isfinite(fit_model(extended, X[Y < 4], Y[Y < 4])["loss"]).all()
    extended.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert loaded.layers[-2].class_names == ["a", "b", "c", "d"]
    assert_centroids_equal_class_means(loaded, X[Y < 4], Y[Y < 4])
    np.testing.assert_array_equal(compute_outputs(model, X), before)


def test_add_classes_preserves_the_outputs_of_a_nested_model():
    scale = layers.Normalization()
    scale.adapt(X * 3 + 1)
    inputs = keras.Input((6,))
    features = kc.build_encoder(6, [8])(layers.Lambda(lambda x: x * 2)(scale(inputs)))
    head = keras.Sequential([kc.CentroidLayer(3), kc.NearestCentroid()])
    model = keras.Model(inputs, [head(features), layers.Dense(1)(features)])
    kc.update_centroids(model, X[IS_OLD], Y[IS_OLD])
    new, old = (
        m.predict(X, verbose=0) for m in (kc.add_classes(model, X[~IS_OLD], Y[~IS_OLD]), model)
    )
    assert new[0].shape == (200, 5)
    np.testing.assert_allclose(new[0][:, :3], old[0], atol=1e-5)
    np.testing.assert_allclose(new[1], old[1], atol=1e-5)


def test_the_logit_scale_corrects_for_noise_in_a_few_shot_centroid():
    x, y = make_blobs(900, 3, width=200, spread=2)
    model = make_model(2, 200, hidden=())
    kc.update_centroids(model, x[y < 2], y[y < 2])
    few, many = (kc.add_classes(model, x[y == 2][:n]) for n in (4, 200))
    mean_scores = [compute_outputs(m, x[y == 2][200:])[:, 2].mean() for m in (few, many)]
    assert mean_scores[0] == pytest.approx(
        mean_scores[1], abs=0.03
    )  # A plain cosine is 0.08 lower.


def test_add_examples_sets_each_centroid_to_the_mean_of_all_its_samples():
    model = make_base_model(5)
    x, labels = make_blobs(20, 4, seed=5)
    kc.add_examples(model, x, labels)
    expected = compute_class_means(
        encode_samples(model, np.r_[X[IS_OLD], x]), np.r_[Y[IS_OLD], labels]
    )
    np.testing.assert_allclose(get_centroids(model)[:4], expected, atol=1e-5)


@pytest.mark.parametrize("shape", LAYER_OPTIONS)
def test_removing_a_class_keeps_the_other_labels(shape):
    model = make_base_model(class_names=["a", "b", "c"], **shape)
    before = model.predict(X, verbose=0)
    kc.remove_class(model, "b")
    after = model.predict(X, verbose=0)
    assert 1 not in after.argmax(1)
    np.testing.assert_array_equal(after[:, [0, 2]], before[:, [0, 2]])


def test_removing_one_of_the_last_two_classes_raises():
    model = make_base_model()
    kc.remove_class(model, 1)
    with pytest.raises(ValueError, match="fewer than the two"):
        kc.remove_class(model, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: kc.add_classes(m, X, Y), "add_examples"),
        (lambda m: kc.add_classes(m, X[:2], [3, 5]), "without a gap"),
        (lambda m: kc.add_classes(m, X[:2], class_names=["d"]), "no names"),
        (lambda m: kc.add_classes(m, X[:2] * np.nan), "NaN"),
        (lambda m: kc.add_classes(m, X[:2, :3]), "shape"),
        (lambda m: kc.add_examples(m, X, Y), "from 0 to 2"),
        (lambda m: kc.remove_class(m, 3), "below 3"),
        (lambda m: kc.remove_class(m, "a"), "No class is named"),
    ],
)
def test_a_failed_call_changes_nothing(call, message):
    model = make_base_model()
    before = compute_outputs(model, X)
    with pytest.raises(ValueError, match=message):
        call(model)
    np.testing.assert_array_equal(compute_outputs(model, X), before)


def test_an_extended_model_holds_no_reference_to_its_source():
    model = make_base_model()
    source = weakref.ref(model.layers[-2])
    model = kc.add_classes(model, X[:3])
    for _ in range(3):
        gc.collect()
    assert source() is None


def test_class_names_are_equivalent_to_integer_labels():
    names = np.array(["c", "a", "b", "z", "y"])
    by_name, by_index = (make_base_model(class_names=names[:3]) for _ in range(2))
    by_index.set_weights(by_name.get_weights())
    by_name = kc.add_classes(by_name, X[~IS_OLD], names[Y[~IS_OLD]].tolist())
    by_index = kc.add_classes(by_index, X[~IS_OLD], 7 - Y[~IS_OLD], class_names=["y", "z"])
    kc.add_examples(by_name, X[:3] + 1, names[:3].astype(object))
    kc.add_examples(by_index, X[:3] + 1, [0, 1, 2])
    assert by_name.layers[-2].class_names == ["c", "a", "b", "y", "z"]
    np.testing.assert_array_equal(get_centroids(by_name), get_centroids(by_index))


def test_add_examples_with_an_unknown_class_name_raises():
    with pytest.raises(ValueError, match="No class is named 'q'"):
        kc.add_examples(make_base_model(class_names=["a", "b", "c"]), X[:1], ["q"])


def test_add_classes_with_an_unbatched_sample_raises():
    with pytest.raises(ValueError, match="has no batch axis"):
        kc.add_classes(make_base_model(class_names=["a", "b", "c"]), X[0], class_names=["q"])
