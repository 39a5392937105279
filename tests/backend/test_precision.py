import keras
import numpy as np
import pytest

import keras_corel as kc
from keras_corel.backend.precision import use_full_precision


@pytest.mark.one_backend
def test_tf32_is_disabled_until_the_last_overlapping_context_exits():
    import tensorflow as tf

    is_tf32_enabled = tf.config.experimental.tensor_float_32_execution_enabled
    first_context, second_context = (use_full_precision(keras.Sequential()) for _ in range(2))
    first_context.__enter__()
    second_context.__enter__()
    first_context.__exit__(None, None, None)
    assert not is_tf32_enabled()
    second_context.__exit__(None, None, None)
    assert is_tf32_enabled()


@pytest.fixture
def enable_tf32():
    if keras.backend.backend() != "jax":
        yield
        return
    import jax

    with jax.default_matmul_precision("tensorfloat32"):
        yield


def test_narrow_kernel_predictions_are_accurate_with_tf32_enabled(enable_tf32):
    """On a GPU, this fails if inference uses TF32 matrix multiplication."""
    x = np.random.default_rng(0).random((2400, 1), "float32")
    y = (x[:, 0] * 40).astype(int) % 2
    model = kc.CorelClassifier(random_state=0).fit(x[:2100], y[:2100])
    served_outputs = kc.serving_model(model, "answer").predict(x[2100:], 512, verbose=0)
    assert np.mean(model.model_.predict_on_batch(x[2100:]).argmax(axis=1) == y[2100:]) > 0.9
    for outputs in (model.answer(x[2100:])._asdict(), served_outputs):
        assert np.mean(outputs["label"] == y[2100:]) > 0.9
        assert np.mean(outputs["known"]) > 0.9
