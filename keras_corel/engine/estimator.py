"""What the package's functions need of an estimator: a Keras model and prepared data."""

from collections.abc import Iterable, Sequence
from typing import Protocol, Self

import keras
import numpy as np
from scipy import sparse

from keras_corel.data.classes import LabelIndex
from keras_corel.type_aliases import InputData, Label


class InputPreprocessor(Protocol):
    """The part of `preprocessing.base.Preprocessor` that reads a function's arguments."""

    def transform(self, X: InputData) -> np.ndarray | sparse.csr_array: ...
    def iterate_chunks(self, X: InputData) -> Iterable[InputData]: ...
    def has_content(self, x: np.ndarray) -> np.ndarray | bool: ...
    def resolve_labels(self, X: InputData, y: InputData | None) -> tuple[InputData, InputData]: ...
    def prepare_new_classes(
        self, X: InputData, y: InputData | None, names: Sequence[Label] | None
    ) -> tuple[InputData, InputData]: ...


class Estimator(Protocol):
    classifier_: keras.Model  # It takes the output of `preprocessor_.transform`.
    labels_: np.ndarray

    @property
    def preprocessor_(self) -> InputPreprocessor: ...
    @property
    def model_(self) -> keras.Model: ...
    def get_label_index(self) -> LabelIndex: ...
    def with_classifier(self, classifier: keras.Model, labels: np.ndarray) -> Self: ...
