"""Sample selection for the centroids and the threshold, and checks against forgetting classes."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import keras_corel as kc
from tests.helpers import (
    assert_centroids_equal_class_means,
    compute_class_means,
    encode_samples,
    fit_model,
    get_centroids,
    make_blobs,
    make_model,
)

X, Y = make_blobs(200, 4)


def make_dataset(*arrays, batch_size=20):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(batch_size)


class StridedDataset(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[index::4], Y[index::4]


INPUT_FACTORIES = {
    "arrays": lambda: {"x": X, "y": Y},
    "pandas": lambda: {"x": pd.DataFrame(X), "y": pd.Series(Y)},
    "one-hot": lambda: {"x": X.astype("float64"), "y": np.eye(4)[Y]},
    "tf.data": lambda: {"x": make_dataset(X, Y)},
    "infinite": lambda: {"x": make_dataset(X, Y).repeat(), "steps_per_epoch": 10},
    "PyDataset": lambda: {"x": StridedDataset()},
}


@pytest.mark.parametrize("input_format", INPUT_FACTORIES)
def test_callback_without_arguments_uses_the_data_of_fit(input_format):
    model = make_model(4)
    model.fit(
        **INPUT_FACTORIES[input_format](), shuffle=False, callbacks=[kc.CentroidUpdate()], verbose=0
    )
    assert_centroids_equal_class_means(model, X, Y)


def test_callback_uses_sample_weight_and_validation_split_of_fit():
    model, weights = make_model(4), np.arange(200) % 3.0
    fit_model(model, X, Y, 1, sample_weight=weights, validation_split=0.25)
    expected = compute_class_means(encode_samples(model, X[:150]), Y[:150], weights[:150])
    np.testing.assert_allclose(get_centroids(model), expected, atol=1e-5)


def test_callback_requires_explicit_data_if_it_cannot_read_that_of_fit():
    model, make_generator = make_model(4), lambda: (batch for batch in [(X, Y)] * 9)
    with pytest.raises(TypeError, match=r"CentroidUpdate\(x, y\)"):
        model.fit(make_generator(), shuffle=False, callbacks=[kc.CentroidUpdate()])
    with pytest.raises(ValueError, match="none is running"):
        keras.callbacks.CallbackList([kc.CentroidUpdate()], model=model).on_train_begin()
    model.fit(make_generator(), shuffle=False, callbacks=[kc.CentroidUpdate(X, Y)], verbose=0)
    assert_centroids_equal_class_means(model, X, Y)
    with pytest.raises(ValueError, match="cannot be detected"):
        model.fit(make_generator(), shuffle=False)


@pytest.mark.parametrize(
    "make_input", [lambda *arrays: arrays, make_dataset], ids=["arrays", "datasets"]
)
def test_validation_fold_passed_to_the_callback_raises(make_input):
    model, samples = make_model(4), make_input(X[100:], Y[100:])
    callback = (
        kc.CentroidUpdate(*samples) if isinstance(samples, tuple) else kc.CentroidUpdate(samples)
    )
    with pytest.raises(ValueError, match="would leak"):
        model.fit(
            X[:100],
            Y[:100],
            validation_data=make_input(X[100:160], Y[100:160]),
            callbacks=[callback],
        )


@pytest.mark.parametrize("input_format", ["arrays", "dataset"])
def test_held_out_samples_are_excluded_in_any_order(input_format):
    model, permutation = make_model(4), np.random.default_rng(0).permutation(200)
    callback = (
        kc.CentroidUpdate(X, Y)
        if input_format == "arrays"
        else kc.CentroidUpdate(make_dataset(X, Y))
    )
    model.fit(X[permutation], Y[permutation], validation_split=0.3, callbacks=[callback], verbose=0)
    assert_centroids_equal_class_means(model, X[permutation[:140]], Y[permutation[:140]])


def test_unaugmented_samples_must_have_the_order_of_fit():
    model, permutation = make_model(4), np.random.default_rng(0).permutation(200)
    model.fit(X + 0.1, Y, validation_split=0.3, callbacks=[kc.CentroidUpdate(X, Y)], verbose=0)
    assert_centroids_equal_class_means(model, X[:140], Y[:140])
    with pytest.raises(ValueError, match="cannot tell"):
        model.fit(
            X[permutation] + 0.1,
            Y[permutation],
            validation_split=0.3,
            callbacks=[kc.CentroidUpdate(X, Y)],
        )


def test_small_validation_overlap_is_excluded():
    model, callback = make_model(4), kc.CentroidUpdate(X[:104], Y[:104])
    model.fit(X[:100], Y[:100], validation_data=(X[100:], Y[100:]), callbacks=[callback], verbose=0)
    assert_centroids_equal_class_means(model, X[:100], Y[:100])


@pytest.mark.one_backend
def test_duplicates_stay_on_one_side_of_the_estimator_split():
    x, y = make_blobs(2500, 10, 30, spread=4)
    duplicated_data = np.repeat(x[:480], 3, axis=0), np.repeat(y[:480], 3)
    model = kc.CorelClassifier(random_state=0).fit(*duplicated_data)
    assert model.is_known(x[500:]).mean() == pytest.approx(0.95, abs=0.045)


NEW_CLASS_DATA = X[Y == 3], Y[Y == 3]
FORGETTING_CALLS = {
    "arrays": lambda model: fit_model(model, *NEW_CLASS_DATA),
    "no callback": lambda model: model.fit(*NEW_CLASS_DATA),
    "dataset": lambda model: model.fit(
        make_dataset(*NEW_CLASS_DATA), shuffle=False, callbacks=[kc.CentroidUpdate()]
    ),
    "dataset, no callback": lambda model: model.fit(make_dataset(*NEW_CLASS_DATA), shuffle=False),
    "infinite": lambda model: model.fit(
        make_dataset(*NEW_CLASS_DATA).repeat(), steps_per_epoch=2, shuffle=False
    ),
    "other samples": lambda model: model.fit(*NEW_CLASS_DATA, callbacks=[kc.CentroidUpdate(X, Y)]),
    "too few steps": lambda model: model.fit(
        make_dataset(X[np.argsort(Y)], np.sort(Y)), steps_per_epoch=3, shuffle=False
    ),
    "zero class weight": lambda model: fit_model(
        model, X, Y, class_weight={0: 0, 1: 1, 2: 1, 3: 1}
    ),
    "self-training": lambda model: kc.self_train(model, *NEW_CLASS_DATA, X),
}


@pytest.mark.many_traces
def test_training_that_would_forget_a_class_raises_before_any_weight_update():
    model = make_model()
    fit_model(model, X[Y < 3], Y[Y < 3], 1)
    model = kc.add_classes(model, NEW_CLASS_DATA[0])
    for _ in range(2):  # In the second iteration, the training step is already compiled.
        kc.calibrate(model, X, Y)
        initial_weights = model.get_weights()
        for name, train in FORGETTING_CALLS.items():
            with pytest.raises(ValueError, match="forget.*remove_class.*add_examples"):
                train(model)
            np.testing.assert_equal(model.get_weights(), initial_weights, name)
        fit_model(model, X, Y, 1)
    kc.remove_class(model, 0)
    fit_model(model, X[Y > 0], Y[Y > 0], 1)
    np.testing.assert_array_equal(model.layers[-2].counts.numpy(), [0, 50, 50, 50])


def test_running_mean_training_that_would_forget_a_class_raises():
    model = kc.CorelModel(make_model(4), "running")
    model.compile("adam", kc.CorelLoss())
    model.fit(X, Y, verbose=0)
    with pytest.raises(ValueError, match="would forget 3"):
        model.fit(*NEW_CLASS_DATA)
    initial_weights = [np.array(weight) for weight in model.get_weights()]
    with pytest.raises(ValueError, match="would forget 3"):
        model.fit((NEW_CLASS_DATA for _ in range(9)), shuffle=False, verbose=0)
    np.testing.assert_equal(model.get_weights(), initial_weights)


def test_training_with_another_loss_that_would_forget_a_class_raises():
    class CustomLossModel(keras.Model):
        def __init__(self, inner_model):
            super().__init__()
            self.inner, self.last = inner_model, keras.layers.Identity()

        def call(self, x):
            return self.last(self.inner(x))

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return kc.CorelLoss()(y, y_pred)

    model = make_model(4)
    kc.update_centroids(model, X, Y)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    custom_model = CustomLossModel(model)
    custom_model.compile("adam")
    for candidate in (model, custom_model):
        with pytest.raises(ValueError, match="would forget 3"):
            candidate.fit(*NEW_CLASS_DATA)


def test_frozen_nested_model_keeps_its_calibration():
    inner_model = make_model(4)
    kc.update_centroids(inner_model, X, Y)
    threshold, inner_model.trainable = kc.calibrate(inner_model, X, Y).threshold, False
    head_layers = [keras.layers.Dense(8), kc.CentroidLayer(2, name="top")]
    model = keras.Sequential([keras.Input((6,)), inner_model, *head_layers])
    model.compile("adam", kc.CorelLoss())
    model.fit(X, Y % 2, callbacks=[kc.CentroidUpdate(layer="top")], verbose=0)
    assert inner_model.layers[-1].threshold == threshold
    assert kc.answer(inner_model, X).known.mean() > 0.9


def test_single_pass_dataset_raises():
    iterator = iter([(X, Y)])
    signature = tf.TensorSpec((None, 6)), tf.TensorSpec((None,), "int64")
    dataset = tf.data.Dataset.from_generator(lambda: iterator, output_signature=signature)
    with pytest.raises(ValueError, match="only once"):
        make_model(4).fit(dataset, shuffle=False, callbacks=[kc.CentroidUpdate(X, Y)])


@pytest.mark.parametrize("passes_dataset", [False, True])
def test_every_class_of_an_infinite_sorted_dataset_gets_a_centroid(passes_dataset):
    model, permutation = make_model(5), np.argsort(Y)  # Class 4 has no samples.
    dataset = make_dataset(X[permutation], Y[permutation]).repeat()
    callback = kc.CentroidUpdate(dataset if passes_dataset else None, steps=3)
    model.fit(dataset, steps_per_epoch=4, epochs=3, shuffle=False, callbacks=[callback], verbose=0)
    assert model.layers[-2].has_centroid_mask.tolist() == [True] * 4 + [False]
    assert (kc.answer(model, X).label == Y).mean() > 0.85


@pytest.mark.parametrize(
    ("sample_count", "steps", "expected_count"),
    [(200, 10, 200), (200, 1, 200), (1000, 50, 1000), (4000, 1, 400)],
    ids=["small, full epoch", "small, partial epoch", "large, full epoch", "large, partial epoch"],
)
def test_infinite_dataset_is_read_for_enough_samples_without_repeats(
    sample_count, steps, expected_count
):
    x, y = make_blobs(sample_count, 4)
    model, dataset, callback = make_model(4), make_dataset(x, y).repeat(), kc.CentroidUpdate()
    model.fit(
        dataset, steps_per_epoch=steps, epochs=30, shuffle=False, callbacks=[callback], verbose=0
    )
    assert model.layers[-2].counts.numpy().tolist() == np.bincount(y[:expected_count]).tolist()
    assert_centroids_equal_class_means(model, x[:expected_count], y[:expected_count])


@pytest.mark.parametrize("steps", [7, 60])
def test_prefix_of_a_sorted_infinite_dataset_does_not_determine_the_priors(steps):
    x, y = make_blobs(2000, 2)
    samples = tf.data.Dataset.from_tensor_slices((x[np.argsort(y)], np.sort(y)))
    model, dataset = make_model(2), samples.shuffle(300, seed=0).repeat().batch(20)
    fit_options = {"steps_per_epoch": steps, "epochs": 200 // steps, "shuffle": False, "verbose": 0}
    model.fit(dataset, callbacks=[kc.CentroidUpdate()], **fit_options)
    assert model.layers[-2].counts.numpy().tolist() == [1000, 1000]
    assert not model.layers[-2].decision_rule.offsets.numpy().any()


def test_callback_data_must_contain_every_training_class():
    with pytest.raises(ValueError, match=r"classes \[3\].*never be predicted"):
        make_model(4).fit(X, Y, callbacks=[kc.CentroidUpdate(X[Y < 3], Y[Y < 3])])


def test_sample_indices_require_a_deterministic_dataset_order():
    model, samples = make_model(4), tf.data.Dataset.from_tensor_slices((X, Y))
    kc.update_centroids(model, X, Y)
    np.testing.assert_array_equal(
        kc.suspect_rows(model, samples.batch(64)), kc.suspect_rows(model, X, Y)
    )
    for call in (kc.suspect_rows, lambda model, dataset: kc.typical_rows(model, dataset, None, 1)):
        with pytest.raises(ValueError, match="shuffle=False"):
            call(model, samples.shuffle(8).batch(64))
