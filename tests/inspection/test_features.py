import numpy as np

import keras_corel as kc
from tests.helpers import compute_outputs, encode_samples, make_blobs, make_model


def test_representations_match_encoder_output():
    model, (x, y) = make_model(4), make_blobs(700)
    kc.update_centroids(model, x, y)
    np.testing.assert_allclose(kc.representations(model, x), encode_samples(model, x), atol=1e-5)


def test_typical_rows_returns_highest_scoring_samples_of_class():
    model, (x, y) = make_model(hidden=(), class_names=["a", "b", "c"]), make_blobs(spread=0.2)
    y[[5, 17]] = 0
    kc.update_centroids(model, x, y)
    expected = np.argsort(-np.where(y == 1, compute_outputs(model, x)[:, 1], -2))[:3]
    np.testing.assert_array_equal(kc.typical_rows(model, x, y, "b", k=3), expected)
