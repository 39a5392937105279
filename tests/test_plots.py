import io

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix
from sklearn.metrics.pairwise import cosine_similarity

from keras_corel import plots
from tests.helpers import compute_class_means, make_blobs

pytestmark = pytest.mark.one_backend


@pytest.mark.parametrize("class_count", [2, 150])
def test_class_names_are_rendered_as_literal_text(class_count):
    x, y = make_blobs(2 * class_count, class_count)
    centroids, class_names = (
        compute_class_means(x, y),
        [rf"$\bad$ {index}" for index in range(class_count)],
    )
    for figure in (
        plots.centroid_paths([centroids + 1, centroids], class_names=class_names),
        plots.latent_space(x, y, centroids, "pca", class_names),
    ):
        figure.savefig(io.BytesIO())
        assert [text.get_text() for text in figure.axes[0].texts] == class_names
    predicted = np.roll(y, 1)
    for figure, expected in (
        (plots.class_similarity(centroids, class_names), cosine_similarity(centroids)),
        (
            plots.confusion(y, predicted, class_names),
            confusion_matrix(y, predicted, normalize="true"),
        ),
    ):
        figure.savefig(io.BytesIO())
        np.testing.assert_allclose(figure.axes[0].images[0].get_array(), expected, atol=1e-5)
        assert [text.get_text() for text in figure.axes[0].get_yticklabels()] == class_names


def test_invalid_inputs_raise():
    with pytest.raises(ValueError, match="epochs, classes, width"):
        plots.centroid_paths(np.ones((3, 4)))
    with pytest.raises(ValueError, match="at most 500"):
        plots.class_similarity(np.ones((501, 4)))
    with pytest.raises(ValueError, match="3 class names"):
        plots.class_similarity(np.eye(3), ["a"])


def test_confusion_matrix_has_a_column_for_rejections():
    axes = plots.confusion([0, 0, 1, 1], [0, -1, -1, -1], ["a", "b"]).axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["a", "b", "none of these"]
    assert axes.images[0].get_array().tolist() == [[0.5, 0, 0.5], [0, 0, 1]]
