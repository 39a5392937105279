"""Consistency of the prediction APIs, class priors, and calibration invalidation."""

import os
import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss, precision_score, recall_score

import keras_corel as kc
from tests.helpers import (
    compute_class_means,
    compute_outputs,
    fit_model,
    fit_reference_whitening,
    get_centroids,
    make_blobs,
    make_model,
    to_numpy,
)
from tests.layers.test_centroid_layer import LAYER_OPTIONS


def make_imbalanced_data(sample_count, class_frequencies=(0.96, 0.04), shift=0.6, seed=0):
    """Return 20 Gaussian features. Each class after the first adds `shift` to three of them."""
    rng = np.random.default_rng(seed)
    y = rng.choice(len(class_frequencies), sample_count, p=class_frequencies)
    x = rng.normal(size=(sample_count, 20)) + shift * (np.arange(20) // 3 + 1 == y[:, None])
    return x.astype("float32"), y


def train_model(x, y, class_count=2, epochs=4, fit_options=None, **layer_options):
    model = make_model(class_count, 20, (64, 32), optimizer="adam", **layer_options)
    fit_model(model, x, y, epochs, batch_size=128, **fit_options or {})
    return model


@settings(max_examples=15 if keras.backend.backend() == "tensorflow" else 6)
@given(
    layer_options=st.sampled_from(LAYER_OPTIONS),
    priors=st.sampled_from(["empirical", "uniform", [1, 5, 2]]),
    is_calibrated=st.booleans(),
    adds_class=st.booleans(),
    seed=st.integers(0, 99),
)
def test_all_prediction_apis_return_the_same_class(
    layer_options, priors, is_calibrated, adds_class, seed
):
    keras.utils.set_random_seed(seed)
    x, y = make_imbalanced_data(400, (0.75, 0.17, 0.08), 1.0, seed)
    model = make_model(3, 20, (8,), priors=priors, **layer_options)
    kc.update_centroids(model, x[:200], y[:200])
    if is_calibrated:
        kc.calibrate(model, x[200:], y[200:], accept=0.8)
    if adds_class:
        model = kc.add_classes(model, x[:6] + 1)
    scores = model.predict(x, 400, verbose=0)
    labels, prediction = scores.argmax(1), kc.answer(model, x)
    probabilities = compute_outputs(kc.serving_model(model, "probabilities"), x)
    served_labels = compute_outputs(kc.serving_model(model, reject=is_calibrated), x)
    for other_labels in (prediction.label, kc.top_k(model, x, 2)[0][:, 0], probabilities.argmax(1)):
        np.testing.assert_array_equal(other_labels, labels)
    assert (prediction.known is not None) == is_calibrated
    np.testing.assert_array_equal(
        served_labels, np.where(prediction.known, labels, -1) if is_calibrated else labels
    )
    np.testing.assert_allclose(prediction.confidence, probabilities.max(1), atol=1e-4)
    assert model.evaluate(x, labels, 400, verbose=0)[1] == 1


def test_rare_weakly_separated_class_matches_softmax_accuracy_and_log_loss():
    (x, y), test_data = make_imbalanced_data(6000), make_imbalanced_data(4000, seed=1)
    model = train_model(x, y)
    assert model.evaluate(*test_data, 1024, verbose=0)[1] > 0.95
    kc.calibrate(model, *make_imbalanced_data(2000, seed=2))
    probabilities = compute_outputs(kc.serving_model(model, "probabilities"), test_data[0])
    assert log_loss(test_data[1], probabilities) < 0.165  # A constant prediction scores 0.17.


@pytest.mark.many_traces
def test_class_weight_sample_weight_and_explicit_priors_increase_minority_recall():
    x, y = make_imbalanced_data(3000, (0.9, 0.1), 1.0)
    test_data = make_imbalanced_data(4000, (0.5, 0.5), 1.0, seed=1)
    weights = dict(enumerate(len(y) / 2 / np.bincount(y)))
    models = {
        "unweighted": train_model(x, y),
        "class_weight": train_model(x, y, fit_options={"class_weight": weights}),
        "sample_weight": train_model(
            x, y, fit_options={"sample_weight": np.where(y, weights[1], weights[0])}
        ),
        "explicit_priors": train_model(x, y, priors={"b": 0.51, "a": 0.49}, class_names=["a", "b"]),
    }
    recalls = {
        name: recall_score(test_data[1], compute_outputs(model, test_data[0]).argmax(1))
        for name, model in models.items()
    }
    assert recalls.pop("unweighted") < 0.5
    assert min(recalls.values()) > 0.65
    assert not models["class_weight"].layers[-1].offsets.any()


def test_uniform_priors_give_unadjusted_cosine_scores():
    x, y = make_imbalanced_data(500, (0.8, 0.2))
    model = make_model(2, 20, (), similarity="cosine", priors="uniform")
    kc.update_centroids(model, x, y)
    kc.calibrate(model, x, y)
    np.testing.assert_allclose(
        compute_outputs(model, x), 1 - cdist(x, compute_class_means(x, y), "cosine"), atol=1e-5
    )


def test_priors_do_not_dominate_similarities_with_a_narrow_range():
    images, digits = load_digits(return_X_y=True)
    subset_mask = (digits < 5) | (np.arange(len(digits)) < 150)
    model = make_model(10, 64, ())
    # The offset of 16 makes every cosine similarity exceed 0.95.
    kc.update_centroids(model, images[subset_mask] + 16, digits[subset_mask])
    assert (
        recall_score(digits, compute_outputs(model, images + 16).argmax(1), average="macro") > 0.7
    )


def test_loss_adds_log_priors_to_the_logits():
    x, y = make_imbalanced_data(300, (0.7, 0.2, 0.1))
    model = make_model(3, 20, ())
    kc.update_centroids(model, x, y)
    class_frequencies = np.bincount(y) / 300
    project = fit_reference_whitening(x, y)
    inverse_temperature = 8 + 1.5 * np.log2(1.5)
    cosines = project(x) @ project(compute_class_means(x, y)).T
    logits = inverse_temperature * cosines + np.log(class_frequencies)
    true_class_mask = np.eye(3, dtype=bool)[y]
    cross_entropy = np.log(np.exp(logits).sum(1)) - logits[true_class_mask]
    expected = (cross_entropy - np.log(3)) * 0.75 / inverse_temperature - 0.05 * (
        cosines[true_class_mask] - cosines @ class_frequencies / 2
    )
    for labels in (y, np.eye(3)[y]):
        loss = kc.CorelLoss()(labels, model(x))
        assert float(to_numpy(loss)) == pytest.approx(expected.mean(), abs=1e-5)


@pytest.mark.parametrize(
    "model_options", [{}, {"centroids": "running"}, {"centroids": "stored", "rivals": 1}]
)
def test_every_corel_model_mode_applies_priors(model_options):
    x, y = make_imbalanced_data(3000)
    model = kc.CorelModel(make_model(2, 20), **model_options)
    model.compile("adam", kc.CorelLoss())
    callbacks = [kc.CentroidUpdate()] if "rivals" in model_options else []
    model.fit(x, y, 256, 3, callbacks=callbacks, verbose=0)
    assert (kc.answer(model, x).label == y).mean() > 0.94


@pytest.mark.parametrize("priors", [[1, 2], [1, 0, 1], "flat", {0: 1, 1: 1}, [1, np.nan, 1]])
def test_invalid_priors_raise(priors):
    with pytest.raises(ValueError, match="for each of the 3 classes"):
        kc.CentroidLayer(3, priors=priors)


@pytest.mark.many_traces
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_estimator_mean_probability_matches_the_base_rate(seed):
    x, y = make_imbalanced_data(4000, (0.93, 0.07), 0.3, seed)
    model = kc.CorelClassifier(epochs=8, random_state=seed).fit(x[:1500], y[:1500])
    probabilities = model.predict_proba(x[1500:])
    assert probabilities[:, 1].mean() == pytest.approx(0.07, abs=0.025)
    assert log_loss(y[1500:], probabilities) < 0.28
    np.testing.assert_array_equal(probabilities.argmax(1), model.predict(x[1500:]))


@pytest.mark.parametrize("has_empty_class", [False, True])
def test_added_class_is_predicted_where_its_centroid_is_nearest(has_empty_class):
    class_frequencies = (0.9, 0.07, 0.03)
    model = train_model(*make_imbalanced_data(3000, class_frequencies), 3 + has_empty_class)
    kc.calibrate(model, *make_imbalanced_data(1000, class_frequencies, seed=1))
    x = make_imbalanced_data(400, class_frequencies, seed=2)[0]
    new_class_x = x + 8 * (np.arange(20) >= 15)
    initial_scores = model.predict(x, verbose=0)
    if has_empty_class:
        kc.add_examples(model, new_class_x[:10], [3] * 10)
    else:
        model = kc.add_classes(model, new_class_x[:10])
    combined_x = np.r_[x, new_class_x].astype("float32")
    scores = model.predict(combined_x, verbose=0)
    np.testing.assert_allclose(scores[:400, :3], initial_scores[:, :3], atol=1e-5)
    state, project = model.layers[-2].get_state(), model.layers[-2].project
    logit_scales = state["logit_scales"] * state["searched_scales"]
    cosines = logit_scales * (
        project(kc.representations(model, combined_x)) @ project(get_centroids(model)).T
    )
    np.testing.assert_array_equal(scores.argmax(1) == 3, cosines.argmax(1) == 3)
    assert (compute_outputs(kc.serving_model(model), new_class_x) == 3).mean() > 0.95


def test_rare_class_is_accepted_as_in_distribution():
    x, y = make_blobs(3000, spread=1)
    subset_mask = (y < 2) | (np.arange(3000) < 90)
    model = make_model(hidden=(), similarity="euclidean")
    kc.update_centroids(model, x[subset_mask], y[subset_mask])
    kc.calibrate(model, x[subset_mask], y[subset_mask])
    assert kc.answer(model, x[y == 2]).known.mean() > 0.88


def make_calibrated_model():
    encoder = kc.build_encoder(6, [8, 8], dropout=0.3)
    model = keras.Sequential([encoder, kc.CentroidLayer(3), kc.NearestCentroid()])
    model.compile("adam", kc.CorelLoss())
    fit_model(model, *make_blobs(), 1)
    return model, kc.calibrate(model, *make_blobs(seed=1))


def test_only_a_weight_change_invalidates_the_calibration():
    (model, calibration), (x, y) = make_calibrated_model(), make_blobs()
    model(x, training=True)
    model.evaluate(x, y, verbose=0)
    model.compile("sgd", kc.CorelLoss())
    model.set_weights(model.get_weights())
    assert kc.answer(model, x).known.mean() > 0.8
    assert model.layers[-1].threshold == calibration.threshold
    model.train_on_batch(x, y)
    assert model.layers[-1].threshold is None
    assert kc.answer(model, x).known is None
    kc.calibrate(model, x, y)
    kernel = model.trainable_weights[0]
    kernel.assign(kernel * 1.01)  # Simulate a custom training loop.
    with pytest.warns(UserWarning, match="calibration was cleared"):
        assert kc.answer(model, x).known is None


def test_clone_with_set_weights_rejects_and_trains():
    (model, _), (x, y) = make_calibrated_model(), make_blobs(60, 6)
    serving_model = kc.serving_model(model, reject=True)
    clones = [keras.models.clone_model(source) for source in (serving_model, model)]
    for clone, source in zip(clones, (serving_model, model), strict=True):
        clone.set_weights(source.get_weights())
    np.testing.assert_array_equal(
        clones[0].predict(x, verbose=0), compute_outputs(serving_model, x)
    )
    clones[1].compile("adam", kc.CorelLoss())
    assert np.isfinite(clones[1].train_on_batch(x, y % 3))


def test_model_without_centroids_raises():
    model, (x, y) = make_model(), make_blobs()
    for call in (
        model.predict,
        model.predict_on_batch,
        lambda x: model.evaluate(x, y),
        lambda x: model.fit(x, y),
    ):
        with pytest.raises((ValueError, RuntimeError), match="no centroids"):
            call(x)
    with pytest.raises(ValueError, match="no centroids"):
        kc.answer(model, x)
    kc.update_centroids(model, x, y)
    assert (model.predict(x, verbose=0).argmax(1) == y).mean() > 0.9


def test_assigned_centroids_take_effect_immediately():
    model, (x, y) = make_model(hidden=()), make_blobs()
    layer, means = model.layers[-2], compute_class_means(x, y)
    for order in ([0, 1, 2], [1, 2, 0]):
        layer.centroids.assign(means[order])
        expected = 1 - cdist(x, means[order], "cosine")
        for candidate in (model, pickle.loads(pickle.dumps(model))):
            np.testing.assert_allclose(candidate.predict(x, verbose=0), expected, atol=1e-5)
    np.testing.assert_allclose(to_numpy(keras.ops.sum(layer.centroids * 2)), 2 * means.sum(), 1e-5)


@pytest.mark.parametrize(
    "make_metric",
    [
        lambda: keras.metrics.Precision(class_id=1),
        keras.metrics.Recall,
        keras.metrics.AUC,
        lambda: "auc",
        lambda: type("CustomRecall", (keras.metrics.Recall,), {})(),
    ],
)
def test_metrics_that_need_probabilities_raise(make_metric):
    model, (x, y) = make_model(), make_blobs()
    kc.update_centroids(model, x, y)
    model.compile("adam", kc.CorelLoss(), metrics=["accuracy", make_metric()])
    for call in (lambda *arrays: fit_model(model, *arrays), model.fit, model.evaluate):
        with pytest.raises(ValueError, match=r"Precision\(top_k=1"):
            call(x, np.eye(3)[y])


def test_custom_and_top_k_metrics_are_accepted_and_correct():
    model, (x, y) = make_model(), make_blobs(spread=3)
    metric_classes = keras.metrics.Precision, keras.metrics.Recall

    def precision(y_true, y_pred):  # A custom metric may have the name of a built-in one.
        return keras.ops.max(y_pred, axis=1)

    model.compile("adam", kc.CorelLoss(), metrics=[precision])
    assert "precision" in fit_model(model, x, y, 1)
    model.compile(
        "adam",
        kc.CorelLoss(),
        metrics=[metric_class(top_k=1, class_id=1) for metric_class in metric_classes],
    )
    fit_model(model, x, np.eye(3)[y])
    labels = compute_outputs(model, x).argmax(1)
    expected = [score(y == 1, labels == 1) for score in (precision_score, recall_score)]
    assert model.evaluate(x, np.eye(3)[y], verbose=0)[1:] == pytest.approx(expected)


@pytest.mark.parametrize("running", [False, True])
def test_scores_are_invariant_to_the_scale_of_sample_weight(running):
    x, y = make_blobs(spread=2)
    weights, scores = 1 + np.arange(120) % 7.0, []
    for scale in (1, 1 / weights.sum()):
        keras.utils.set_random_seed(0)
        model = make_model(hidden=(8,))
        if running:
            corel_model = kc.CorelModel(model, "running")
            corel_model.compile(keras.optimizers.SGD(0.0), kc.CorelLoss())
            corel_model.fit(x, y, sample_weight=weights * scale, shuffle=False, verbose=0)
        else:
            kc.update_centroids(model, x, y, weights * scale)
        kc.add_examples(model, x[:10] + 3, y[:10])
        scores.append(compute_outputs(model, x))
    np.testing.assert_allclose(*scores, atol=1e-5)


@pytest.mark.one_backend
def test_estimator_learns_rare_classes_determined_by_a_skewed_column():
    """Synthetic data modelled on the UCI thyroid dataset."""
    rng = np.random.default_rng(0)
    latent_feature, second_feature = rng.normal(size=(2, 5000))
    y = np.where(latent_feature > 1.45, 1 + (second_feature < -0.5), 0)
    x = np.c_[
        np.exp(2 * latent_feature),
        second_feature,
        rng.normal(size=(5000, 4)),
        rng.random((5000, 15)) < 0.05,
    ]
    model = kc.CorelClassifier(random_state=0).fit(x[:3500], y[:3500])
    assert model.score(x[3500:], y[3500:]) > 0.965  # The majority-class baseline is 0.93.


@pytest.mark.one_backend
@pytest.mark.skipif("KERAS_COREL_DATA" not in os.environ, reason="Requires the benchmark datasets.")
def test_estimator_is_accurate_on_the_thyroid_dataset():
    from benchmarks.data import table

    dataset = table("ann_thyroid", 0, Path(os.environ["KERAS_COREL_DATA"]))
    training_data = map(np.concatenate, zip(dataset.train, dataset.val, strict=True))
    assert kc.CorelClassifier(random_state=0).fit(*training_data).score(*dataset.test) >= 0.98
