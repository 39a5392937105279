import keras
import numpy as np
import pytest

from keras_corel.layers.learned_metric import LearnedMetric, Metric
from tests.helpers import to_numpy

METRIC = Metric(
    projection=np.array([[1.0, 2.0], [0.0, -1.0]]),
    columns=np.array([0, 0, 1]),
    starts=np.array([-1.0, 0.0, 0.5]),
    slopes=np.array([1.0, 0.5, 4.0]),
    scales=np.array([2.0, 3.0, 0.5]),
)
X = np.random.default_rng(0).uniform(-3, 3, (50, 2)).astype("float32")
EXPECTED = np.c_[
    X[:, 0],
    2 * X[:, 0] - X[:, 1],
    np.interp(X[:, 0], [-1, 0], [0, 2]),
    np.interp(X[:, 0], [0, 2], [0, 3]),
    np.interp(X[:, 1], [0.5, 0.75], [0, 0.5]),
]


@pytest.mark.one_backend
def test_the_metric_concatenates_a_projection_and_ramps():
    np.testing.assert_allclose(METRIC.transform(X), EXPECTED, atol=1e-5)


def test_the_layer_computes_the_metric():
    np.testing.assert_allclose(to_numpy(LearnedMetric.from_metric(METRIC)(X)), EXPECTED, atol=1e-5)


@pytest.mark.one_backend
def test_the_layer_loads_in_safe_mode(tmp_path):
    model = keras.Sequential([keras.Input((2,)), LearnedMetric.from_metric(METRIC)])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", safe_mode=True)
    assert loaded.output_shape == (None, 5)
    np.testing.assert_allclose(to_numpy(loaded(X)), EXPECTED, atol=1e-5)
