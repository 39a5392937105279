"""Converts images to embeddings."""

import os
from typing import Self

import numpy as np

from keras_corel.data.images import as_images, is_directory, list_images
from keras_corel.encoders.image import ImageEncoder
from keras_corel.encoders.pretrained import PretrainedEncoder
from keras_corel.preprocessing.pretrained import PretrainedPreprocessor
from keras_corel.type_aliases import Config, InputData


class ImagePreprocessor(PretrainedPreprocessor):
    """Encodes paths, PIL images, arrays, or a directory with one subdirectory per class."""

    type_name = "image"
    encoder_class = ImageEncoder

    def to_samples(self, X: InputData) -> np.ndarray:
        return as_images(X)

    def resolve_labels(self, X: InputData, y: InputData | None) -> tuple[InputData, InputData]:
        if y is not None or not isinstance(X, str | os.PathLike):
            return X, y
        if not is_directory(X):
            raise ValueError(
                f"Expected a directory as `X`, or labels as `y`. {str(X)!r} is not a directory."
            )
        paths, labels = list_images(X)
        if None in labels:
            raise ValueError(
                "Expected each image in a subdirectory named after its class. "
                f"{str(paths[labels.index(None)])!r} is in none: move it, or pass labels as `y`."
            )
        return paths, labels

    def get_config(self) -> Config:
        return {"verbose": self.verbose}

    @classmethod
    def from_config(cls, config: Config, encoder: PretrainedEncoder | None = None) -> Self:
        return cls(encoder, verbose=config["verbose"])
