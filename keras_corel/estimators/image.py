"""The estimator for raw images."""

from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from keras_corel.callbacks.fit_monitor import Callbacks
from keras_corel.data.images import list_images
from keras_corel.data.near_duplicates import IMAGE_RADIUS
from keras_corel.estimators.base import ValidationData
from keras_corel.estimators.pretrained import PretrainedClassifier
from keras_corel.preprocessing.image import ImagePreprocessor
from keras_corel.type_aliases import FilePath, InputData


class CorelImageClassifier(PretrainedClassifier):
    """A nearest-centroid classifier for raw images, behind a pretrained encoder.

    It takes paths, PIL images or arrays, of any size and color mode. A directory with one
    subdirectory per class can stand for both `X` and `y`.

    Args:
        encoder: A KerasHub preset (a name, an `hf://` handle or a directory), a Keras model that
            takes pixels from 0 to 255, a list of those to concatenate, or a function from a list
            of PIL images to vectors. The default, DINOv2-small with ResNet-50, needs the `hub`
            extra.
        fine_tune: Also train a copy of the encoder's last layers. It is slow without a GPU.
        similarity: As in `CorelClassifier`.
        centroids_per_class: As in `CentroidLayer`.
        priors: As in `CorelClassifier`.
        hardness: As in `CorelTextClassifier`.
        epochs: As in `CorelTextClassifier`.
        random_state: Makes `fit` repeatable.
        verbose: As in `CorelClassifier`.

    Returns:
        A classifier with the methods and attributes of `CorelClassifier`, `encode` and
        `list_folder`.

    Examples:
        >>> from PIL import Image
        >>> def compute_mean_colors(images):  # Any function will do.
        ...     return [np.mean(image, axis=(0, 1)) for image in images]
        >>> images = [Image.new("RGB", (40, 30), color) for color in ("red", "yellow", "crimson")]
        >>> sorter = kc.CorelImageClassifier(compute_mean_colors)
        >>> sorter.fit(images[:2], ["tomato", "lemon"]).predict(images[2:]).tolist()
        ['tomato']
    """

    _PREPROCESSOR = ImagePreprocessor
    _USES_KERNEL = False  # It lowers the accuracy on image embeddings.
    _NEAR_DUPLICATE_RADIUS = IMAGE_RADIUS

    def fit(
        self,
        X: InputData,
        y: InputData | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        validation_data: ValidationData | FilePath = None,
        callbacks: Callbacks = None,
    ) -> Self:
        """As in `CorelClassifier`. `X` and `validation_data` may each be a directory."""
        with self._start_fit(callbacks) as (new, monitor, seed):
            new.preprocessor_ = new._make_preprocessor()
            new._fit_raw_samples(X, y, sample_weight, groups, validation_data, monitor, seed)
        return self

    def score(
        self, X: InputData, y: InputData | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """The accuracy."""
        X, labels = self._make_preprocessor().resolve_labels(X, y)
        return super().score(X, labels, sample_weight)

    @staticmethod
    def list_folder(folder: FilePath) -> tuple[list[Path], list[str | None]]:
        """The images in a directory, in prediction order, and the subdirectory of each."""
        return list_images(folder)
