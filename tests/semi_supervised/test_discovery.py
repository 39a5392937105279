import numpy as np
import pytest

import keras_corel as kc
from tests.helpers import compute_outputs, make_blobs, make_model


@pytest.mark.parametrize("novel_class_count", [0, 1, 4])
def test_novel_classes_are_proposed_and_can_be_added(novel_class_count):
    model = make_model(width=20, hidden=())
    kc.update_centroids(model, *make_blobs(300, width=20))
    x, y = make_blobs(700, 3 + novel_class_count, 20, seed=2)
    with pytest.raises(ValueError, match="calibrate"):
        kc.discover_classes(model, x)
    kc.calibrate(model, *make_blobs(300, width=20, seed=1))
    proposals = kc.discover_classes(model, x)
    proposed_labels = [np.unique(y[proposal.rows]).tolist() for proposal in proposals]
    assert sorted(proposed_labels) == [[label] for label in range(3, 3 + novel_class_count)]
    for label, proposal in enumerate(proposals, start=3):
        assert proposal.size > 0.8 * 700 / (3 + novel_class_count)
        model = kc.add_classes(model, x[proposal.rows])
        assert (compute_outputs(model, x[proposal.typical]).argmax(1) == label).all()


@pytest.mark.parametrize("novel_class_count", [0, 2])
def test_duplicate_samples_do_not_form_a_class(novel_class_count):
    model = make_model(width=20, hidden=())
    kc.update_centroids(model, *make_blobs(300, width=20))
    kc.calibrate(model, *make_blobs(300, width=20, seed=1))
    x = make_blobs(500, 3 + novel_class_count, 20, seed=2)[0]
    unique_proposals, duplicated_proposals = (
        kc.discover_classes(model, x.repeat(repeat_count, axis=0)) for repeat_count in (1, 10)
    )
    assert len(unique_proposals) == novel_class_count
    assert [proposal.rows.tolist() for proposal in duplicated_proposals] == [
        (10 * proposal.rows).tolist() for proposal in unique_proposals
    ]
