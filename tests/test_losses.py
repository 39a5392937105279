import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from keras_corel import CentroidLayer, CentroidUpdate, CorelLoss, NearestCentroid, update_centroids
from keras_corel.backend import execution
from keras_corel.ops import loss_terms
from tests.helpers import (
    compute_outputs,
    encode_samples,
    fit_model,
    make_blobs,
    make_model,
    to_numpy,
)


def make_labels_and_cosines(seed=0, sample_count=7, class_count=4):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, class_count, sample_count)
    return labels, rng.uniform(-1, 1, (sample_count, class_count)).astype("float32")


def compute_reference_loss(labels, cosines, attraction=1.0, repulsion=1.0):
    """Compute equations 3 and 4 of the COREL report with explicit loops."""
    sample_count, class_count = cosines.shape
    total = 0.0
    for i in range(sample_count):
        for j in range(class_count):
            weight = (
                attraction / sample_count
                if j == labels[i]
                else -repulsion / (sample_count * (class_count - 1))
            )
            total += weight * (1 - cosines[i, j]) / 2
    return total


@given(st.integers(0, 999), st.floats(0, 3), st.floats(0, 3))
def test_zero_hardness_matches_equations_3_and_4(seed, attraction, repulsion):
    labels, cosines = make_labels_and_cosines(seed)
    loss = CorelLoss(attraction, repulsion, hardness=0)(labels, cosines)
    expected = compute_reference_loss(labels, cosines, attraction, repulsion)
    assert float(loss) == pytest.approx(expected, abs=1e-5)


def test_hardness_interpolates_between_the_linear_loss_and_cross_entropy():
    labels, cosines = make_labels_and_cosines()
    near_linear_loss = CorelLoss(hardness=0.01)(labels, cosines)
    reference_loss = compute_reference_loss(labels, cosines)
    assert float(near_linear_loss) == pytest.approx(reference_loss, abs=2e-3)
    cross_entropy = np.log(np.exp(7 * cosines).sum(1)) - 7 * cosines[np.arange(7), labels]
    expected = (cross_entropy.mean() - np.log(4)) / 7 * 4 / 3 / 2
    assert float(CorelLoss(hardness=7)(labels, cosines)) == pytest.approx(expected, abs=1e-5)


@given(st.integers(0, 999), st.floats(0.5, 30))
def test_gradient_matches_the_analytic_gradient(seed, inverse_temperature):
    labels, cosines = make_labels_and_cosines(seed, class_count=5)
    cosines[:, 4] = -1e9
    weights, scores = np.arange(7.0), keras.Variable(cosines)

    def compute_loss(y):
        return CorelLoss(2, 2, hardness=inverse_temperature)(y, scores * 1, weights)

    exponentials = np.exp(inverse_temperature * cosines[:, :4].astype("float64"))
    logit_gradients = (
        np.c_[exponentials / exponentials.sum(1, keepdims=True), np.zeros(7)] - np.eye(5)[labels]
    )
    expected = logit_gradients * (weights * (labels < 4))[:, None] * 4 / 3 / 7
    model = keras.Sequential()
    model.compile(run_eagerly=True)
    np.testing.assert_allclose(
        execution.make_gradient_function(compute_loss, model, [scores])(labels)[0],
        expected,
        atol=1e-5,
    )


@given(st.integers(0, 999), st.floats(0.5, 30), st.floats(0.01, 0.9))
def test_doubt_mixes_the_label_probability_with_a_uniform_distribution(
    seed, inverse_temperature, label_noise_rate
):
    labels, cosines = make_labels_and_cosines(seed)
    probabilities = softmax(inverse_temperature * cosines.astype("float64"), axis=1)
    likelihoods = (1 - label_noise_rate) * probabilities[
        np.arange(7), labels
    ] + label_noise_rate / 4
    expected = -np.log(4 * likelihoods) * 4 / 3 / inverse_temperature / 2
    loss = CorelLoss(hardness=inverse_temperature, doubt=label_noise_rate, reduction=None)
    loss = CorelLoss.from_config(loss.get_config())
    padded_cosines = np.c_[cosines, np.full(7, -1e9, "float32")]  # A class with no centroid.
    np.testing.assert_allclose(to_numpy(loss(labels, padded_cosines)), expected, atol=1e-4)
    np.testing.assert_allclose(to_numpy(loss(np.eye(4)[labels], cosines)), expected, atol=1e-4)
    assert not to_numpy(loss(np.full(7, 4), padded_cosines)).any()


def test_label_noise_distribution_follows_the_class_priors():
    x, y = make_blobs()
    y, model = np.minimum(y, 1), make_model(2, loss=CorelLoss(hardness=5, doubt=0.5))
    update_centroids(model, x, y)
    layer, priors = model.layers[-2], np.array([1, 2]) / 3
    cosines = to_numpy(
        layer.compute_similarities(keras.ops.convert_to_tensor(encode_samples(model, x)))
    )
    probabilities = softmax(5 * cosines + np.log(priors), axis=1)[np.arange(120), y]
    expected = np.mean(np.log(probabilities) - np.log((probabilities + priors[y]) / 2)) / 5
    scores = model(x)
    loss_difference = float(model.loss(y, scores)) - float(CorelLoss(hardness=5)(y, scores))
    assert loss_difference == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ValueError, match="doubt.*hardness=0"):
        CorelLoss(hardness=0, doubt=0.5)


def test_label_formats_give_the_same_weighted_loss():
    labels, cosines = make_labels_and_cosines()
    sample_losses = to_numpy(CorelLoss(reduction=None)(labels, cosines))
    weights = np.arange(7.0)
    for label_input in (labels, labels[:, None], np.eye(4)[labels], labels.astype("float64")):
        assert float(CorelLoss()(label_input, cosines, weights)) == pytest.approx(
            (sample_losses * weights).mean()
        )


def test_class_weight_is_equivalent_to_sample_weight():
    x, y = make_blobs()
    losses = []
    for weights in (
        {"class_weight": {0: 5, 1: 1, 2: 1}},
        {"sample_weight": 1 + 4.0 * (y == 0)},
        {},
    ):
        keras.utils.set_random_seed(0)
        losses.append(fit_model(make_model(), x, y, 1, shuffle=False, **weights)["loss"][0])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert abs(losses[0] - losses[2]) > 0.05


@pytest.mark.parametrize("inverse_temperature", [0, 7])
def test_classes_without_centroids_are_excluded(inverse_temperature):
    labels, cosines = make_labels_and_cosines()
    padded_cosines = np.c_[cosines, np.full(7, -1e9, "float32")]
    loss = CorelLoss(hardness=inverse_temperature)
    assert float(loss(labels, padded_cosines)) == pytest.approx(
        float(loss(labels, cosines)), abs=1e-6
    )
    assert float(loss(np.full(7, 4), padded_cosines)) == 0


@pytest.mark.parametrize("label", [-1, 4, 1.5, np.nan])
def test_invalid_label_gives_nan(label):
    _, cosines = make_labels_and_cosines(sample_count=1)
    assert np.isnan(float(CorelLoss()(np.array([label]), cosines)))


def test_mixed_bfloat16_does_not_round_label_257():
    keras.config.set_dtype_policy("mixed_bfloat16")
    scores = np.eye(300, dtype="float32")[[257]]
    assert float(CorelLoss(repulsion=0)(np.array([257]), scores)) == 0


@pytest.mark.parametrize("inverse_temperature", [0, 7])
def test_zero_repulsion_weight_excludes_a_negative_class(inverse_temperature):
    weights = np.ones((4, 4))
    weights[0, 3] = 0
    labels, cosines = np.zeros(7), make_labels_and_cosines()[1]
    loss = CorelLoss.from_config(
        CorelLoss(hardness=inverse_temperature, repulsion_weights=weights).get_config()
    )
    expected = CorelLoss(hardness=inverse_temperature)(labels, cosines[:, :3])
    assert float(loss(labels, cosines)) == pytest.approx(float(expected), abs=1e-6)


def test_zero_repulsion_weight_leaves_two_classes_more_similar():
    x, y = make_blobs()
    cosines = []
    for weights in (None, [[1, 0, 1], [0, 1, 1], [1, 1, 1]]):
        keras.utils.set_random_seed(0)
        model = make_model(loss=CorelLoss(repulsion_weights=weights), similarity="cosine")
        fit_model(model, x, y, 10)
        cosines.append(compute_outputs(model, x)[y == 0, 1].mean())
    assert cosines[1] > cosines[0] + 0.3


def test_centroid_distance_matches_equation_5():
    points = np.random.default_rng(0).normal(size=(5, 3)).astype("float32")
    unit_vectors = points / np.linalg.norm(points, axis=1, keepdims=True)
    expected = np.mean(
        [(1 - unit_vectors[i] @ unit_vectors[j]) / 2 for i in range(4) for j in range(4) if i != j]
    )
    for weights in (None, np.ones((5, 5), "float32")):
        value = loss_terms.compute_centroid_distance(
            keras.ops.array(points), np.arange(5) < 4, weights
        )
        assert float(value) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("output", ["labels", "probabilities"])
def test_training_on_labels_or_probabilities_raises(output):
    model = keras.Sequential(
        [keras.Input((6,)), keras.layers.Dense(4), CentroidLayer(3), NearestCentroid(output)]
    )
    model.compile("adam", CorelLoss())
    x, y = make_blobs()
    with pytest.raises((ValueError, RuntimeError), match="CorelLoss needs scores"):
        model.fit(x, y, callbacks=[CentroidUpdate(x, y)], verbose=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hardness": -1}, "hardness=-1"),
        ({"attraction": np.nan}, "attraction=nan"),
        ({"centroid_repulsion": 1}, "no gradient"),
        ({"repulsion_weights": np.ones((3, 3))}, r"shape \(4, 4\)"),
        ({"repulsion_weights": np.ones((4, 3))}, "square"),
        ({"repulsion_weights": -np.ones((4, 4))}, "at least 0"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        CorelLoss(**arguments)(*make_labels_and_cosines())


@pytest.mark.parametrize("class_count", [5, 3000])
def test_loss_and_gradient_match_scaled_cross_entropy_for_any_class_count(class_count):
    labels, cosines = make_labels_and_cosines(class_count=class_count)
    empty_classes = [(labels[0] + 1) % class_count, labels[1]]
    cosines[:, empty_classes] = -1e9  # The score of a class with no centroid.
    scores, weights = keras.Variable(cosines), np.arange(1, 8, dtype="float32")
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])

    def compute_loss(batch):
        return CorelLoss(hardness=9)(batch[0], scores * 1, batch[1])

    exponentials, one_hot = np.exp(9.0 * cosines.astype(float)), np.eye(class_count)[labels]
    probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
    has_centroid = cosines[0] > -2
    active_count = has_centroid.sum()
    sample_scales = has_centroid[labels] * weights / 7 * active_count / (active_count - 1) / 18
    cross_entropy = -np.log((probabilities * one_hot).sum(axis=1) + 1e-300) - np.log(active_count)
    assert float(to_numpy(compute_loss((labels, weights)))) == pytest.approx(
        sample_scales @ cross_entropy, abs=1e-5
    )
    gradient = execution.make_gradient_function(compute_loss, model, [scores])((labels, weights))[0]
    np.testing.assert_allclose(
        gradient, 9 * sample_scales[:, None] * (probabilities - one_hot), atol=1e-6
    )
