"""`SemiSupervisedCorelClassifier`."""

import numpy as np
import pytest
from sklearn.base import clone

import keras_corel as kc
from tests.helpers import make_blobs

pytestmark = pytest.mark.many_traces


@pytest.mark.parametrize("parameters", [{}, {"epochs": 5}], ids=["kernel", "network"])
def test_one_string_label_per_class_propagates_to_all_samples(parameters):
    x, y = make_blobs(200, 2, 20)
    names = np.array(["yes", "no"], object)[y]
    model = clone(kc.SemiSupervisedCorelClassifier(random_state=0, **parameters))
    model.fit(x, [*names[:2], *[-1] * 198])
    assert model.classes_.tolist() == ["no", "yes"]
    np.testing.assert_array_equal(model.transduction_, names)
    assert model.score(x, names) == 1
    assert model.termination_condition_ == "converged"


@pytest.mark.usefixtures("few_features")
def test_transduction_keeps_mislabelled_sample():
    x, y = make_blobs(150)
    labels = np.where(np.arange(150) < 30, y, -1)
    labels[0] = 1
    model = kc.SemiSupervisedCorelClassifier(max_iter=1, epochs=5, random_state=0).fit(x, labels)
    np.testing.assert_array_equal(model.transduction_[:30], labels[:30])
    assert (model.transduction_[30:] == y[30:]).mean() > 0.9


@pytest.mark.usefixtures("few_features")
def test_fully_labelled_data_skips_self_training():
    x, y = make_blobs(9)
    model = kc.SemiSupervisedCorelClassifier(epochs=1).fit(x, y)
    assert model.termination_condition_ == "all_labeled"
    np.testing.assert_array_equal(model.transduction_, y)


@pytest.mark.parametrize(
    ("labels", "message"),
    [(np.full(9, -1), "Every label is -1"), (np.array(["a", "b", "-1"] * 3), "dtype object")],
)
@pytest.mark.usefixtures("few_features")
def test_invalid_labels_raise_and_keep_previous_fit(labels, message):
    x, y = make_blobs(9)
    model = kc.SemiSupervisedCorelClassifier(epochs=1).fit(x, y)
    with pytest.raises(ValueError, match=message):
        model.fit(x, labels)
    np.testing.assert_array_equal(model.transduction_, y)


@pytest.mark.usefixtures("few_features")
def test_partial_fit_ignores_unlabelled_samples():
    x, y = make_blobs(12)
    model = kc.SemiSupervisedCorelClassifier(epochs=1).partial_fit(x[:9], y[:9], classes=[0, 1, 2])
    model.partial_fit(x[9:], [0, -1, -1], classes=[0, 1, 2])
    assert model.model_.layers[-2].counts.numpy().tolist() == [4, 3, 3]


@pytest.mark.usefixtures("few_features")
def test_no_gain_gives_supervised_model():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 6)), np.arange(200) % 2
    model = kc.SemiSupervisedCorelClassifier(random_state=0)
    model.fit(x, np.where(np.arange(200) < 10, y, -1))
    assert model.termination_condition_ == "no_gain"
    expected = kc.CorelClassifier(random_state=0).fit(x[:10], y[:10])
    np.testing.assert_allclose(model.predict_proba(x), expected.predict_proba(x), atol=1e-5)
    np.testing.assert_array_equal(model.transduction_[10:], expected.predict(x[10:]))
