import keras
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

import keras_corel as kc
from keras_corel.backend import execution
from tests.helpers import (
    compute_class_means,
    compute_outputs,
    encode_samples,
    fit_model,
    get_centroids,
    make_blobs,
    make_model,
    run_python,
    to_numpy,
)

LAYER_OPTIONS = [
    {},
    {"similarity": "euclidean", "centroids_per_class": 2},
    {"similarity": "mahalanobis", "weighting": "density", "centroids_per_class": 2},
    {"similarity": "mahalanobis", "covariance": "shared"},
]


def fit_centroid_model(x, y, class_count=3, **layer_options):
    model = make_model(class_count, x.shape[1], hidden=(), **layer_options)
    kc.update_centroids(model, x, y)
    return model


def test_cosine_scores_match_scipy():
    x, y = make_blobs()
    expected = 1 - cdist(x, compute_class_means(x, y), "cosine")
    np.testing.assert_allclose(
        compute_outputs(fit_centroid_model(x, y, similarity="cosine"), x), expected, atol=1e-5
    )


@pytest.mark.parametrize("offset", [0, 1000])
def test_euclidean_scores_match_scipy(offset):
    x, y = make_blobs()
    expected = -cdist(x, compute_class_means(x, y), "sqeuclidean") / (2 * x.var(axis=0).sum())
    scores = compute_outputs(fit_centroid_model(x + offset, y, similarity="euclidean"), x + offset)
    np.testing.assert_allclose(scores, expected, atol=1e-3)


def test_mahalanobis_agrees_with_quadratic_discriminant_analysis():
    rng = np.random.default_rng(0)
    y = np.arange(3000) % 3
    x = np.einsum(
        "ni,nij->nj", rng.normal(size=(3000, 4)), rng.normal(size=(3, 4, 4))[y] + np.eye(4)
    )
    x = x.astype("float32")
    predicted = compute_outputs(fit_centroid_model(x, y, similarity="mahalanobis"), x).argmax(1)
    assert (predicted == QuadraticDiscriminantAnalysis().fit(x, y).predict(x)).mean() > 0.95


@pytest.mark.parametrize("layer_options", LAYER_OPTIONS)
@pytest.mark.parametrize("sample_count", [3, 15])
def test_scores_are_finite_with_few_samples_and_constant_features(layer_options, sample_count):
    x, y = make_blobs(315, width=20)
    x[:, :5] = 2
    scores = compute_outputs(
        fit_centroid_model(x[:sample_count], y[:sample_count], **layer_options), x[15:]
    )
    assert np.isfinite(scores).all()
    assert (scores.argmax(1) == y[15:]).mean() > 0.98


def test_sub_centroids_solve_xor_and_a_small_class_gets_fewer():
    corners = np.array([[1, 1], [-1, -1], [1, -1], [-1, 1]], "float32")
    x = np.r_[np.repeat(corners, 20, 0), np.full((3, 2), 5)] + make_blobs(83, 1, 2, spread=0.1)[0]
    x, y = x.astype("float32"), np.repeat([0, 1, 2], [40, 40, 3])
    model = fit_centroid_model(x, y, similarity="euclidean", centroids_per_class=2)
    np.testing.assert_array_equal(compute_outputs(model, x).argmax(1), y)
    centroid_layer = model.layers[-2]
    np.testing.assert_allclose(
        np.sort(to_numpy(centroid_layer.mode_counts)), [[20, 20], [20, 20], [0, 3]]
    )
    centroid_layer.modes.assign(to_numpy(centroid_layer.modes)[:, ::-1].copy())
    initial_sub_centroids = np.array(to_numpy(centroid_layer.modes))
    kc.update_centroids(model, x, y)  # A warm start preserves the reversed order.
    np.testing.assert_allclose(
        to_numpy(centroid_layer.modes)[:2], initial_sub_centroids[:2], atol=1e-5
    )


def test_density_weighting_is_robust_to_label_noise():
    x, y = make_blobs(600)
    rng = np.random.default_rng(0)
    noisy_labels = np.where(rng.random(600) < 0.3, (y + rng.integers(1, 3, 600)) % 3, y)
    errors = [
        np.abs(
            get_centroids(fit_centroid_model(x, noisy_labels, weighting=weighting))
            - compute_class_means(x, y)
        ).mean()
        for weighting in ("uniform", "density")
    ]
    assert errors[1] < errors[0] / 3


@pytest.mark.parametrize("layer_options", LAYER_OPTIONS)
def test_every_configuration_trains_and_never_predicts_an_empty_class(layer_options):
    x, y = make_blobs(spread=1)
    model = make_model(4, **layer_options)
    initial_magnitude = np.abs(encode_samples(model, x)).mean()
    history = fit_model(model, x, y, 15)
    assert history["loss"][-1] < history["loss"][0]
    assert (compute_outputs(model, x).argmax(1) == y).mean() > 0.9
    assert np.abs(encode_samples(model, x)).mean() < 6 * initial_magnitude
    assert (compute_outputs(model, make_blobs(300, 100)[0] * 50).argmax(1) != 3).all()


@pytest.mark.parametrize("layer_options", LAYER_OPTIONS)
def test_mixed_float16_loss_and_gradient_are_finite_on_extreme_inputs(layer_options):
    keras.config.set_dtype_policy("mixed_float16")
    x, y = make_blobs()
    model = make_model(hidden=(), **layer_options)
    kc.update_centroids(model, x, y)
    inputs = keras.Variable(
        np.stack([np.zeros(6), np.full(6, 300), get_centroids(model)[2]]), dtype="float32"
    )

    def compute_loss(labels):
        return kc.CorelLoss()(labels, model(keras.ops.cast(inputs, "float16"), training=True))

    assert np.isfinite(to_numpy(compute_loss(np.arange(3))))
    compute_gradients = execution.make_gradient_function(compute_loss, model, [inputs])
    assert np.isfinite(compute_gradients(np.arange(3))[0]).all()
    model = make_model(**layer_options)
    assert np.isfinite(fit_model(model, x, y)["loss"]).all()
    assert model.layers[-2].centroids.dtype == "float32"


def test_saved_models_load_and_resume_training_in_a_new_process(tmp_path):
    x, y = make_blobs()
    class_names = ["a\tb", "<b>", "é"]
    for index, layer_options in enumerate(LAYER_OPTIONS):
        model = make_model(class_names=class_names, **layer_options)
        loss = kc.CorelLoss(2, 0.5, hardness=3, repulsion_weights=np.full((3, 3), 0.5))
        model.compile("adam", loss, metrics=[kc.MacroF1(), kc.OwnDistance(), kc.RivalDistance()])
        fit_model(model, x, y, 1)
        model.save(tmp_path / f"{index}.keras")
        np.save(tmp_path / f"{index}.npy", compute_outputs(model, x))
    program = f"""
import keras, numpy as np
from tests.helpers import *
x, y = make_blobs()
for index in range({len(LAYER_OPTIONS)}):
    model = keras.saving.load_model(f"{{index}}.keras")
    np.testing.assert_allclose(compute_outputs(model, x), np.load(f"{{index}}.npy"), atol=1e-6)
    assert model.layers[-2].class_names == {class_names!r} and model.loss.hardness == 3
assert np.isfinite(fit_model(model, x, y, 1)["macro_f1"]).all()
assert int(model.optimizer.iterations) == 8
"""
    run_python("-c", program, cwd=tmp_path)


@pytest.mark.parametrize("covariance", ["class", "shared"])
def test_mahalanobis_scores_are_accurate_with_sub_centroids_far_from_the_origin(covariance):
    x, y = make_blobs(300)
    x = x * np.geomspace(0.1, 10, 6, dtype="float32") + 500
    model = fit_centroid_model(
        x, y, similarity="mahalanobis", covariance=covariance, centroids_per_class=2
    )
    state = model.layers[-2].get_state()
    expected = np.empty((300, 3))
    for class_index, whitening_matrix in enumerate(
        np.broadcast_to(state["whitening"], (3, 6, 6)).astype("float64")
    ):
        squared_distances = cdist(
            x @ whitening_matrix, state["modes"][class_index] @ whitening_matrix, "sqeuclidean"
        ).min(axis=1)
        expected[:, class_index] = (
            squared_distances + state.get("log_dets", np.zeros(3))[class_index]
        )
    np.testing.assert_allclose(
        compute_outputs(model, x), -expected / 2 / state["variance"], atol=1e-3
    )


def test_class_covariances_are_accurate_for_widely_separated_classes():
    x, y = make_blobs(400, 4)
    x[y >= 2, 0] += 3e4
    model = fit_centroid_model(x, y, 4, similarity="mahalanobis")
    state = model.layers[-2].get_state()
    offsets = (x[:, None].astype("float64") - state["centroids"])[:, :, None]
    squared_distances = np.square(offsets @ state["whitening"]).sum(axis=(2, 3)) + state["log_dets"]
    assert (compute_outputs(model, x).argmax(1) == squared_distances.argmin(1)).mean() > 0.99


def test_weights_file_loads_only_into_a_matching_layer(tmp_path):
    x, y = make_blobs()
    model, clone, path = fit_centroid_model(x, y), make_model(hidden=()), tmp_path / "m.weights.h5"
    model.save_weights(path)
    clone.load_weights(path)
    np.testing.assert_array_equal(compute_outputs(clone, x), compute_outputs(model, x))
    with pytest.raises(ValueError, match="Build the model as it was"):
        make_model(4, hidden=()).load_weights(path)


def test_clone_with_the_same_weights_gives_the_same_scores():
    x, y = make_blobs()
    model = make_model(similarity="euclidean")
    kc.update_centroids(model, x, y)
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    np.testing.assert_array_equal(compute_outputs(clone, x), compute_outputs(model, x))


@pytest.mark.parametrize(
    ("arguments", "input_shape", "message"),
    [
        ({"num_classes": 1}, (4,), "at least 2"),
        ({"num_classes": 10**10}, (4,), "at most 16,777,216"),
        ({"num_classes": 2.5}, (4,), "integer"),
        ({"dtype": "float64"}, (4,), "float32 only"),
        ({"similarity": "dot"}, (4,), "one of"),
        ({"covariance": "shared"}, (4,), "needs similarity"),
        ({"class_names": ["a", "a", "b"]}, (4,), "distinct"),
        ({}, (4, 4), "Flatten"),
        ({"num_classes": 10**5, "similarity": "mahalanobis"}, (512,), "covariance='shared'"),
    ],
)
def test_invalid_arguments_raise(arguments, input_shape, message):
    with pytest.raises(ValueError, match=message):
        kc.CentroidLayer(**{"num_classes": 3, **arguments})(keras.Input(input_shape))


def test_newer_format_version_raises():
    with pytest.raises(ValueError, match="Upgrade"):
        kc.CentroidLayer.from_config({"num_classes": 3, "format_version": 99})
