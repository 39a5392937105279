import keras
import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity

import keras_corel as kc
from tests.helpers import compute_outputs, make_blobs


def test_encoder_without_keep_input_matches_report_architecture():
    encoder = kc.build_encoder((5, 2), (8, 3, 16), keep_input=0)
    layer_types = [type(layer).__name__ for layer in encoder.layers[1:]]
    assert layer_types == ["Flatten", *["Dense", "LeakyReLU"] * 3]
    assert encoder.output_shape == (None, 16)


def test_keep_input_weights_input_cosine_similarity():
    x = make_blobs(10)[0]
    encoder = kc.build_encoder(6, [4], keep_input=0.7, noise=0.1, dropout=0.5, batch_norm=True)
    features = compute_outputs(encoder, x)
    expected = 0.3 * cosine_similarity(features[:, :4]) + 0.7 * cosine_similarity(x)
    np.testing.assert_allclose(cosine_similarity(features), expected, atol=1e-5)
    assert keras.models.clone_model(encoder).layers[-1].share == 0.7


@pytest.mark.parametrize("arguments", [{"widths": []}, {"keep_input": 1}, {"dropout": -1}])
def test_invalid_arguments_raise(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        kc.build_encoder(4, **arguments)
