import numpy as np
import pytest

import keras_corel as kc
from tests.helpers import compute_outputs, make_blobs, make_model


def test_top_k_sorts_by_score_masks_empty_classes_and_validates_k():
    model, (x, y) = make_model(4), make_blobs(700)
    kc.update_centroids(model, x, y)
    labels, scores = kc.top_k(model, x, 4)
    np.testing.assert_array_equal(labels[:, :3], np.argsort(-compute_outputs(model, x))[:, :3])
    np.testing.assert_allclose(scores[:, 0], compute_outputs(model, x).max(1), atol=1e-5)
    assert (labels[:, 3] == -1).all()
    with pytest.raises(ValueError, match="at most 4"):
        kc.top_k(model, x, 5)
