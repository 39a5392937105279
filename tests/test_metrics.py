import numpy as np
import pytest
from sklearn.metrics import f1_score

import keras_corel as kc
from tests.helpers import compute_outputs, fit_model, get_centroids, make_blobs, make_model


@pytest.mark.parametrize("one_hot", [False, True])
def test_metrics_match_scikit_learn_and_numpy_references(one_hot):
    x, y = make_blobs(spread=3)
    model = make_model(4)  # Class 3 has no samples, so the metrics must exclude it.
    model.compile(
        "adam", kc.CorelLoss(), metrics=[kc.MacroF1(), kc.OwnDistance(), kc.RivalDistance()]
    )
    labels = np.eye(4)[y] if one_hot else y
    history = fit_model(model, x, labels, validation_data=(x, labels))
    scores = compute_outputs(model, x)[:, :3]
    true_class_mask = np.eye(3, dtype=bool)[y]
    unit_centroids = get_centroids(model)[:3] / np.linalg.norm(
        get_centroids(model)[:3], axis=1, keepdims=True
    )
    expected = {
        "val_macro_f1": f1_score(y, scores.argmax(1), average="macro"),
        "val_own_distance": (1 - scores[true_class_mask]).mean() / 2,
        "val_rival_distance": (1 - scores[~true_class_mask]).mean() / 2,
        "centroid_distance": (1 - (unit_centroids @ unit_centroids.T)[np.triu_indices(3, 1)]).mean()
        / 2,
    }
    assert {name: history[name][-1] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_weighted_macro_f1_handles_a_maximum_score_of_zero():
    metric, y, weights = kc.MacroF1(), np.array([0, 1, 1]), np.array([1.0, 2, 5])
    metric.update_state(y, np.array([[0, -1], [0, -1], [-1, 0]], "float32"), weights)
    expected = f1_score(y, [0, 0, 1], average="macro", sample_weight=weights)
    assert float(metric.result()) == pytest.approx(expected, abs=1e-5)
