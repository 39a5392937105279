"""The interface between raw input and an estimator's Keras classifier."""

import abc
from collections.abc import Iterable, Sequence
from typing import ClassVar, Self

import keras
import numpy as np
from scipy import sparse

from keras_corel.encoders.pretrained import PretrainedEncoder
from keras_corel.type_aliases import ArrayTree, Config, InputData, Label

type Matrix = np.ndarray | sparse.csr_array
# The symbolic inputs of an exported model, and the layer that maps them to the classifier's input.
type InputStage = tuple[ArrayTree, keras.Layer]


class Preprocessor(abc.ABC):
    """Converts tables, texts or images to the array that an estimator's classifier takes.

    Shallow copies of an estimator share one instance, so it must not be modified after fitting.
    """

    type_name: ClassVar[str]  # Identifies the class in saved files.

    @abc.abstractmethod
    def transform(self, X: InputData) -> Matrix:
        """Returns the classifier's float32 input, of shape (sample_count, feature_count)."""

    def require_labels(self, X: InputData, y: InputData | None) -> tuple[InputData, InputData]:
        """`resolve_labels`, for callers that cannot work without labels."""
        X, y = self.resolve_labels(X, y)
        if y is None:
            raise ValueError("Expected a label for each sample as `y`. Received none.")
        return X, y

    def resolve_labels(self, X: InputData, y: InputData | None) -> tuple[InputData, InputData]:
        """Returns samples and labels, where `X` may contain both, as an image directory does."""
        return X, y

    def prepare_new_classes(
        self, X: InputData, y: InputData | None, names: Sequence[Label] | None
    ) -> tuple[InputData, InputData]:
        """Returns the samples and labels of classes to add. `names` are their labels, if given."""
        return self.resolve_labels(X, y) if names is None else (X, y)

    @abc.abstractmethod
    def iterate_chunks(self, X: InputData) -> Iterable[InputData]:
        """Splits `X` into consecutive chunks that `transform` accepts, to bound memory use."""

    def has_content(self, x: Matrix) -> np.ndarray | bool:
        """Returns a mask of the transformed samples that are not blank, or True for all."""
        return True

    @abc.abstractmethod
    def to_indexable(self, X: InputData) -> ArrayTree:
        """Returns `X` in a form that supports boolean masks and that `transform` accepts."""

    @abc.abstractmethod
    def to_model_input(self, X: InputData) -> ArrayTree:
        """Returns the input of the exported model, which starts with the input stage."""

    @abc.abstractmethod
    def build_input_stage(self) -> InputStage | None:
        """Returns what precedes the classifier in the exported model, or None if nothing does."""

    @abc.abstractmethod
    def get_config(self) -> Config:
        """Returns the fitted state. Its keys are part of the file format."""

    @classmethod
    @abc.abstractmethod
    def from_config(cls, config: Config, encoder: PretrainedEncoder | None = None) -> Self:
        """Inverts `get_config`. A pretrained `encoder` is stored outside the config."""
