import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

from keras_corel.data.batches import Batch
from keras_corel.encoders.metric_learning import learn_metric

pytestmark = pytest.mark.one_backend
X = np.random.default_rng(0).normal(size=(500, 10)).astype("float32")
Y = (X[:, 0] * X[:, 1] > 0).astype(int)  # The other eight columns are noise.


def fit_metric(x, y, seed=0):
    return learn_metric(Batch(x, y, np.ones(len(y))), np.random.default_rng(seed))


def measure_sensitivity(metric, x):
    """The mean distance that adding 1 to each column moves a sample."""
    shifts = [metric.transform(x + step) - metric.transform(x) for step in np.eye(x.shape[1])]
    return np.linalg.norm(shifts, axis=2).mean(axis=1)


@pytest.fixture(scope="module")
def metric():
    return fit_metric(X[:250], Y[:250])


def test_informative_columns_are_stretched(metric):
    sensitivity = measure_sensitivity(metric, X)
    assert sensitivity[:2].min() > 2 * sensitivity[2:].max()


def test_the_metric_improves_nearest_neighbor_accuracy(metric):
    def measure_accuracy(x):
        return KNeighborsClassifier().fit(x[:250], Y[:250]).score(x[250:], Y[250:])

    assert measure_accuracy(metric.transform(X)) > measure_accuracy(X) + 0.15


def test_the_seed_determines_the_metric():
    labels = np.arange(60) % 20  # Enough classes that the targets are randomly projected.
    for actual, expected in zip(*(fit_metric(X[:60], labels) for _ in range(2)), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("value", [-1, 1])
def test_a_new_value_in_a_constant_column_adds_distance(value):
    x = np.c_[X[:60, :2], np.zeros(60, "float32")]
    metric = fit_metric(x, Y[:60])
    shifts = metric.transform(x + np.array([0, 0, value])) - metric.transform(x)
    assert np.linalg.norm(shifts, axis=1).min() > 0.1


@pytest.mark.parametrize(
    "x",
    [X[:2], X[:30, :1], np.zeros((30, 3)), X[:30, [0, 0, 0]], np.sign(X[:30, :2])],
    ids=["two samples", "one column", "constant", "collinear", "binary"],
)
def test_degenerate_tables_give_a_finite_metric(x):
    metric = fit_metric(x.astype("float32"), np.arange(len(x)) % 2)
    assert np.isfinite(metric.transform(x)).all()
