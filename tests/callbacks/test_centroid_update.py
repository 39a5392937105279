import copy

import keras
import numpy as np
import pytest
from keras import callbacks, layers
from scipy.spatial.distance import pdist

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


@pytest.mark.parametrize("mode", ["graph", "eager", "xla"])
def test_fit_converges_and_sets_exact_class_means(mode):
    if mode == "xla" and keras.backend.backend() == "torch":
        pytest.skip("XLA is for TensorFlow and JAX.")
    x, y = make_blobs(spread=1)
    model = make_model()
    model.compile(
        keras.optimizers.Adam(0.01),
        kc.CorelLoss(),
        metrics=["accuracy"],
        run_eagerly=mode == "eager",
        jit_compile=mode == "xla",
        steps_per_execution=3,
    )
    history = fit_model(model, x, y, 4, validation_data=(x, y))
    assert history["val_accuracy"][-1] > 0.9
    assert history["loss"][-1] < history["loss"][0]
    mean_distance = pdist(compute_class_means(encode_samples(model, x), y), "cosine").mean() / 2
    assert history["centroid_distance"][-1] == pytest.approx(mean_distance, abs=1e-4)
    assert_centroids_equal_class_means(model, x, y)


@pytest.mark.parametrize("use_dicts", [False, True])
def test_functional_model_gets_exact_class_means(use_dicts):
    """The model has a nested convolutional encoder, two inputs and a second output."""
    x, y = make_blobs(width=18)
    image, extra = keras.Input((4, 4, 1), name="image"), keras.Input((2,), name="extra")
    encoder = keras.Sequential([layers.Conv2D(4, 2), layers.Dropout(0.2), layers.Flatten()])
    features = layers.Concatenate()([encoder(image), extra])
    head = keras.Sequential([kc.CentroidLayer(3), kc.NearestCentroid()], name="label")

    def pack_structure(*values, keys):
        return dict(zip(keys, values, strict=True)) if use_dicts else list(values)

    input_names, output_names = ("image", "extra"), ("size", "label")
    model = keras.Model(
        pack_structure(image, extra, keys=input_names),
        pack_structure(layers.Dense(1, name="size")(features), head(features), keys=output_names),
    )
    model.compile("adam", pack_structure("mse", kc.CorelLoss(), keys=output_names))
    inputs = pack_structure(x[:, :16].reshape(-1, 4, 4, 1), x[:, 16:], keys=input_names)
    fit_model(model, inputs, pack_structure(x[:, :1], y, keys=output_names))
    representations = keras.Model(model.input, features).predict(inputs, verbose=0)
    np.testing.assert_allclose(
        to_numpy(head.layers[0].centroids), compute_class_means(representations, y), atol=1e-5
    )


def test_unbuilt_and_subclassed_models_get_exact_class_means():
    class SubclassedModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.centroid_layer = layers.Dense(5), kc.CentroidLayer(3)

        def call(self, x):
            return self.centroid_layer(self.dense(x))

    x, y = make_blobs()
    for model in (SubclassedModel(), keras.Sequential([layers.Dense(5), kc.CentroidLayer(3)])):
        model.compile("adam", kc.CorelLoss())
        fit_model(model, x, y)
        expected = compute_class_means(to_numpy(model.layers[0](x)), y)
        np.testing.assert_allclose(to_numpy(model.layers[1].centroids), expected, atol=1e-5)


@pytest.mark.parametrize("use_validation_split", [False, True])
def test_validation_accuracy_on_random_labels_is_at_chance_level(use_validation_split):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(400, 500)).astype("float32"), rng.integers(0, 4, 400)
    model = make_model(4, 500, hidden=(256,), optimizer=keras.optimizers.SGD(1e-3))
    if use_validation_split:
        # The callback also receives the validation samples and must exclude them.
        centroid_update = kc.CentroidUpdate(x, y)
        history = model.fit(
            x, y, validation_split=0.5, callbacks=[centroid_update], verbose=0
        ).history
    else:
        history = fit_model(model, x[:200], y[:200], validation_data=(x[200:], y[200:]))
    assert max(history["val_accuracy"]) < 0.36
    assert_centroids_equal_class_means(model, x[:200], y[:200])


def test_evaluate_and_predict_agree_and_do_not_modify_centroids():
    x, y = make_blobs(spread=3)
    model, centroid_update = make_model(), kc.CentroidUpdate(x[:60], y[:60])
    fit_model(model, x, y)
    initial_centroids = get_centroids(model)
    accuracy = model.evaluate(x, y, callbacks=[centroid_update], verbose=0)[1]
    assert accuracy == pytest.approx((model.predict(x, verbose=0).argmax(1) == y).mean())
    np.testing.assert_array_equal(get_centroids(model), initial_centroids)


@pytest.mark.parametrize("update_first", [False, True])
def test_checkpoint_centroids_match_weights_in_either_callback_order(tmp_path, update_first):
    tf = pytest.importorskip("tensorflow")
    x, y = make_blobs()
    unknown_length_dataset = (
        tf.data.Dataset.from_tensor_slices((x, y)).batch(32).filter(lambda *_: True)
    )
    callback_pair = [
        kc.CentroidUpdate(unknown_length_dataset),
        callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
    ]
    make_model().fit(
        unknown_length_dataset,
        epochs=2,
        shuffle=False,
        callbacks=callback_pair if update_first else callback_pair[::-1],
        verbose=0,
    )
    assert_centroids_equal_class_means(keras.saving.load_model(tmp_path / "1.keras"), x, y)


@pytest.mark.parametrize("update_first", [False, True])
@pytest.mark.parametrize("sample_count", [120, 900])
def test_early_stopping_restores_exact_centroids(update_first, sample_count):
    x, y = make_blobs(sample_count)
    model, kernels = make_model(), []
    callback_pair = [
        kc.CentroidUpdate(x, y, sample_size=100),
        callbacks.EarlyStopping("loss", min_delta=9, patience=2, restore_best_weights=True),
    ]
    recorder = callbacks.LambdaCallback(
        on_epoch_end=lambda *_: kernels.append(model.get_weights()[0])
    )
    model.fit(
        x,
        y,
        epochs=4,
        callbacks=[*(callback_pair if update_first else callback_pair[::-1]), recorder],
        verbose=0,
    )
    np.testing.assert_array_equal(model.get_weights()[0], kernels[0])
    assert_centroids_equal_class_means(model, x, y)


@pytest.mark.parametrize("swap_weights", [False, True])
def test_centroids_match_exponential_moving_average_weights(swap_weights):
    x, y = make_blobs()
    model = make_model(optimizer=keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.8))
    centroid_check = callbacks.LambdaCallback(
        on_test_end=lambda *_: assert_centroids_equal_class_means(model, x, y)
    )
    extra_callbacks = [callbacks.SwapEMAWeights()] if swap_weights else [centroid_check]
    history = fit_model(model, x, y, 3, extra_callbacks, validation_data=(x, y))
    assert_centroids_equal_class_means(model, x, y)
    if swap_weights:
        assert history["val_loss"][-1] == pytest.approx(
            model.evaluate(x, y, verbose=0)[0], abs=1e-5
        )


def test_resumed_fit_matches_uninterrupted_fit(tmp_path):
    x, y = make_blobs()

    def interrupt_fit(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    def fit_centroids(model, *extra_callbacks):
        model.fit(
            x,
            y,
            epochs=4,
            shuffle=False,
            callbacks=[kc.CentroidUpdate(x, y), *extra_callbacks],
            verbose=0,
        )
        return get_centroids(model)

    keras.utils.set_random_seed(0)
    expected = fit_centroids(make_model())
    keras.utils.set_random_seed(0)
    with pytest.raises(KeyboardInterrupt):
        fit_centroids(
            make_model(),
            callbacks.BackupAndRestore(tmp_path / "backup"),
            callbacks.LambdaCallback(on_epoch_begin=interrupt_fit),
        )
    resumed = fit_centroids(make_model(), callbacks.BackupAndRestore(tmp_path / "backup"))
    np.testing.assert_allclose(resumed, expected, atol=1e-5)


def test_subsample_approximates_means_and_preserves_rare_classes_and_counts():
    x, y = make_blobs(3000)
    mask = (y != 2) | (np.arange(3000) < 9)
    x, y = x[mask], y[mask]
    model, errors = make_model(), []

    def record_error(*_):
        errors.append(
            np.abs(get_centroids(model) - compute_class_means(encode_samples(model, x), y)).max(
                axis=1
            )
        )
        np.testing.assert_allclose(to_numpy(model.layers[-2].counts), np.bincount(y), rtol=1e-5)

    centroid_update = kc.CentroidUpdate(x, y, sample_size=300)
    model.fit(
        x,
        y,
        256,
        callbacks=[callbacks.LambdaCallback(on_epoch_end=record_error), centroid_update],
        verbose=0,
    )
    assert 0 < errors[0][0] < 0.2
    assert errors[0][2] < 1e-5
    assert_centroids_equal_class_means(model, x, y)


def test_fit_without_centroid_update_or_corel_loss_raises():
    x, y = make_blobs()
    with pytest.raises(ValueError, match="CentroidUpdate"):
        make_model().fit(x, y, verbose=0)
    with pytest.raises(ValueError, match="CorelLoss"):
        fit_model(make_model(loss="sparse_categorical_crossentropy"), x, y)


def test_string_labels_require_class_names():
    x, y = make_blobs()
    with pytest.raises(ValueError, match="class_names.*CorelClassifier"):
        make_model().fit(x, y, callbacks=[kc.CentroidUpdate(x, y.astype(str))])


def test_validation_samples_in_callback_data_raise():
    x, y = make_blobs()
    model, validation_data = make_model(), (x[90:].astype("float64"), y[90:])
    with pytest.raises(ValueError, match="would leak"):
        model.fit(
            x[:90], y[:90], validation_data=validation_data, callbacks=[kc.CentroidUpdate(x, y)]
        )
    assert not model.layers[-2].has_centroids
    # A superset of the training samples is allowed if it excludes `validation_data`.
    superset_update = kc.CentroidUpdate(x[:90], y[:90])
    model.fit(
        x[:30], y[:30], validation_data=validation_data, callbacks=[superset_update], verbose=0
    )
    assert_centroids_equal_class_means(model, x[:90], y[:90])


def test_validation_split_of_class_sorted_samples_raises():
    x, y = make_blobs()
    with pytest.raises(ValueError, match=r"classes \[2\].*shuffle"):
        fit_model(make_model(), x[np.argsort(y)], np.sort(y), validation_split=0.4)


def test_deep_copy_of_callback_shares_data():
    x, y = make_blobs()
    cloned_update, model = copy.deepcopy(kc.CentroidUpdate(x, y)), make_model()
    x *= 2
    model.fit(x, y, callbacks=[cloned_update], verbose=0)
    assert_centroids_equal_class_means(model, x, y)
    assert compute_outputs(model, x).shape == (120, 3)


@pytest.mark.parametrize("pass_dataset", [False, True])
def test_large_dataset_is_subsampled_per_epoch_and_fully_read_at_train_end(pass_dataset):
    (x, y), model, read_indices, errors = make_blobs(3000), make_model(), [], []
    weights = 1 + np.arange(3000) % 2.0

    class RecordingDataset(keras.utils.PyDataset):
        def __len__(self):
            return 30

        def __getitem__(self, index):
            read_indices.append(index)
            return tuple(array[index::30].copy() for array in (x[order], y[order], weights[order]))

    def record_error(*_):
        expected = compute_class_means(encode_samples(model, x), y, weights)
        errors.append(np.abs(get_centroids(model) - expected).max())
        np.testing.assert_allclose(to_numpy(model.layers[-2].counts), 900, rtol=1e-5)
        cumulative_read_counts.append(len(read_indices))

    order, cumulative_read_counts = np.random.default_rng(0).permutation(3000), []
    centroid_update = kc.CentroidUpdate(
        RecordingDataset() if pass_dataset else None, sample_size=300
    )
    recorder = callbacks.LambdaCallback(on_epoch_end=record_error)
    model.fit(RecordingDataset(), epochs=3, callbacks=[recorder, centroid_update], verbose=0)
    assert 0 < min(errors) <= max(errors) < 0.3
    assert np.diff(cumulative_read_counts).max() < 45  # Training alone reads 30 batches per epoch.
    expected = compute_class_means(encode_samples(model, x), y, weights)
    np.testing.assert_allclose(get_centroids(model), expected, atol=1e-4)
