"""A copy of any trainable encoder has the same outputs as the original and shares no weights."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops
from sklearn.base import clone

import keras_corel as kc
from tests.helpers import compute_outputs, fit_model, make_blobs

X, Y = make_blobs(120, 4)
X = X * 30 + 200
IS_BASE_CLASS = Y < 3


def make_normalization():
    normalization = layers.Normalization()
    normalization.adapt(X)
    return normalization


class ConfiglessLayer(layers.Layer):
    """Has a closure over `self`, weights that are not attributes, and no `get_config`."""

    def __init__(self, normalization):
        super().__init__()
        self.sublayers = {
            "normalization": normalization,
            "dense": [layers.Dense(8), layers.Dropout(0.1)],
        }
        self.project = lambda x: self.sublayers["dense"][1](self.sublayers["dense"][0](x))

    def build(self, shape):
        self.sublayers["dense"][0].build(shape)
        self.add_weight((), "ones", regularizer="l2")

    def call(self, x):
        return self.project(self.sublayers["normalization"](x)) * self.trainable_weights[0]


class SubclassedEncoder(keras.Model):
    def __init__(self, normalization):
        super().__init__()
        self.normalization, self.inner = normalization, kc.build_encoder(6, [8], batch_norm=True)

    def call(self, x):
        return self.inner(self.normalization(x))


class FunctionalSubclass(keras.Model):
    def __init__(self, width):
        inputs = keras.Input((6,))
        dense = layers.Dense(width)
        super().__init__(inputs, dense(make_normalization()(inputs)))
        self.dense, self.width = dense, width

    def call(self, x):
        return -super().call(x)


class ClosureLayer(layers.Layer):
    def __init__(self):
        super().__init__()
        self.blocks = blocks = [make_normalization(), layers.Dense(8), layers.Dense(8)]
        self.steps = (
            lambda x: blocks[0](x),
            functools.partial(blocks[1]),
            lambda x, last=blocks[2]: last(x),
        )

    def call(self, x):
        return functools.reduce(lambda x, step: step(x), self.steps, x)


def build_ops_encoder():
    inputs = keras.Input((6,))
    x = make_normalization()(inputs)
    return keras.Model(inputs, ops.tanh(layers.Dense(6)(x) + x)[:, :5] * 2)


def build_lora_encoder():
    inputs, attention = keras.Input((6,)), layers.MultiHeadAttention(2, 4)
    x = layers.Reshape((2, 3))(make_normalization()(inputs))
    model = keras.Model(inputs, layers.Flatten()(attention(x, x) + x))
    attention.query_dense.enable_lora(2)
    attention.value_dense.enable_lora(2)
    return model


ENCODER_FACTORIES = {
    "pipeline": lambda: keras.Sequential(
        [layers.Pipeline([make_normalization()]), layers.Dense(8)]
    ),
    "custom layer": lambda: ConfiglessLayer(make_normalization()),
    "subclassed": lambda: SubclassedEncoder(make_normalization()),
    "functional subclass": lambda: FunctionalSubclass(8),
    "keras ops": build_ops_encoder,
    "lambda": lambda: keras.Sequential(
        [make_normalization(), layers.Dense(8), layers.Lambda(lambda v: keras.ops.normalize(v))]
    ),
    "lora": build_lora_encoder,
    "closures over layers": ClosureLayer,
}


def fit_centroid_model(encoder):
    model = keras.Sequential(
        [keras.Input((6,)), encoder, kc.CentroidLayer(3), kc.NearestCentroid()]
    )
    model.compile(keras.optimizers.Adam(0.01), kc.CorelLoss())
    fit_model(model, X[IS_BASE_CLASS], Y[IS_BASE_CLASS], 1, batch_size=90)
    return model


@pytest.mark.parametrize("encoder_name", ENCODER_FACTORIES)
def test_copies_match_original_and_train_independently(encoder_name):
    model = fit_centroid_model(ENCODER_FACTORIES[encoder_name]())
    expected = compute_outputs(model, X)
    serving_model, extended = (
        kc.serving_model(model, "scores"),
        kc.add_classes(model, X[~IS_BASE_CLASS]),
    )
    assert type(extended.layers[0]) is type(model.layers[0])
    np.testing.assert_allclose(compute_outputs(extended, X)[:, :3], expected, atol=1e-5)
    assert len(extended.losses) == len(model.losses)
    fit_model(extended, X, Y, 1, batch_size=120)
    weight_pairs = zip(extended.trainable_weights, model.trainable_weights, strict=True)
    assert not any(np.array_equal(a.numpy(), b.numpy()) for a, b in weight_pairs if a.ndim != 1)
    np.testing.assert_array_equal(compute_outputs(model, X), expected)
    fit_model(model, X[IS_BASE_CLASS], Y[IS_BASE_CLASS], 1, batch_size=90)
    np.testing.assert_allclose(serving_model.predict(X, verbose=0), expected, atol=1e-5)


@pytest.mark.parametrize("encoder_name", ENCODER_FACTORIES)
def test_from_softmax_and_estimator_accept_any_encoder(encoder_name):
    encoder = ENCODER_FACTORIES[encoder_name]()
    softmax_model = keras.Sequential([keras.Input((6,)), encoder, layers.Dense(4, "softmax")])
    expected = compute_outputs(encoder, X)
    converted = kc.from_softmax(softmax_model, X, Y)
    np.testing.assert_allclose(kc.representations(converted, X), expected, atol=1e-5)
    # The estimator uses the same copy function and is slower, so one backend is sufficient.
    if keras.backend.backend() == "tensorflow":
        assert clone(kc.CorelClassifier(encoder, epochs=1)).fit(X[:12], Y[:12]).score(X, Y) > 0.8
        np.testing.assert_array_equal(compute_outputs(encoder, X), expected)


@pytest.mark.parametrize("encoder_name", ["pipeline", "keras ops"])
def test_copy_round_trips_through_keras_file(encoder_name, tmp_path):
    extended = kc.add_classes(
        fit_centroid_model(ENCODER_FACTORIES[encoder_name]()), X[~IS_BASE_CLASS]
    )
    extended.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(compute_outputs(loaded, X), compute_outputs(extended, X), atol=1e-5)


@pytest.mark.one_backend
def test_copy_of_text_model_exports_independent_weights(tmp_path):
    import tensorflow as tf

    texts = np.array(["red apple", "blue car", "apple pie", "car park"], object)
    vectorizer = layers.TextVectorization(output_mode="tf_idf")
    vectorizer.adapt(texts)
    model_layers = [
        keras.Input((), dtype="string"),
        vectorizer,
        layers.Dense(64),
        kc.CentroidLayer(2),
    ]
    model = keras.Sequential([*model_layers, kc.NearestCentroid()])
    kc.update_centroids(model, texts, [0, 1, 0, 1])
    serving_model = kc.serving_model(model)
    model.layers[1].kernel.assign(model.layers[1].kernel * 0)
    assert serving_model(tf.constant(texts)).numpy().tolist() == [0, 1, 0, 1]
    serving_model.export(tmp_path / "export", verbose=False)
    assert tf.saved_model.load(tmp_path / "export").serve(texts).numpy().tolist() == [0, 1, 0, 1]


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="Requires the torch backend.")
def test_torch_module_buffers_are_copied():
    from torch import nn

    module = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 8))
    model = fit_centroid_model(layers.TorchModuleWrapper(module, output_shape=(None, 8)))
    expected, serving_model = model.predict(X, verbose=0), kc.serving_model(model, "scores")
    fit_model(model, X[IS_BASE_CLASS] * 3, Y[IS_BASE_CLASS])
    np.testing.assert_allclose(serving_model.predict(X, verbose=0), expected, atol=1e-5)


def test_copying_handles_non_serializable_metrics_and_schedules():
    class MeanTopScore(keras.metrics.Mean):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(ops.max(y_pred, axis=1))

    class ConstantSchedule(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01

    model = fit_centroid_model(build_ops_encoder())
    model.compile("adam", kc.CorelLoss(), metrics=[MeanTopScore(name="top_score")])
    assert "top_score" in fit_model(kc.add_classes(model, X[~IS_BASE_CLASS]), X, Y, 1)
    model.compile(
        keras.optimizers.Adam(ConstantSchedule()), kc.CorelLoss(), metrics=[MeanTopScore()]
    )
    fit_model(model, X[IS_BASE_CLASS], Y[IS_BASE_CLASS], 1)
    assert (compute_outputs(kc.serving_model(model), X) == Y)[IS_BASE_CLASS].mean() > 0.9
    with pytest.warns(UserWarning, match="not compiled"):
        assert (
            compute_outputs(kc.add_classes(model, X[~IS_BASE_CLASS]), X).argmax(1) == Y
        ).mean() > 0.9


def test_subclassed_model_predicts_but_cannot_be_served_or_extended():
    class SubclassedModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.normalization, self.centroid_layer, self.head = (
                make_normalization(),
                kc.CentroidLayer(3),
                kc.NearestCentroid(),
            )

        def call(self, x):
            return self.head(self.centroid_layer(self.normalization(x)))

    model = SubclassedModel()
    kc.update_centroids(model, X[IS_BASE_CLASS], Y[IS_BASE_CLASS])
    assert kc.calibrate(model, X[IS_BASE_CLASS], Y[IS_BASE_CLASS]).threshold == model.head.threshold
    assert not kc.answer(model, X[~IS_BASE_CLASS]).known.any()
    for operation in (kc.serving_model, lambda model: kc.add_classes(model, X[~IS_BASE_CLASS])):
        with pytest.raises(ValueError, match="held by the subclassed"):
            operation(model)
