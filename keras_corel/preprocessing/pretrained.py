"""The base class of the preprocessors that run a pretrained encoder."""

import abc
import copy
from collections.abc import Iterator
from typing import ClassVar, Self

import keras
import numpy as np
from keras import tree
from tqdm import tqdm

from keras_corel.callbacks.fit_monitor import make_progress_bar
from keras_corel.encoders.pretrained import EncodedArray, PretrainedEncoder
from keras_corel.preprocessing.base import InputStage, Preprocessor
from keras_corel.type_aliases import ArrayTree, InputData


class PretrainedPreprocessor(Preprocessor):
    """Converts raw samples to embeddings.

    Args:
        encoder: An estimator's `encoder` parameter, or a `PretrainedEncoder`.
        verbose: Whether to show a progress bar once encoding has run for several seconds.
    """

    encoder_class: ClassVar[type[PretrainedEncoder]]

    def __init__(self, encoder: object = None, *, verbose: bool = True) -> None:
        self._encoder = encoder
        self.verbose = verbose

    @property
    def encoder(self) -> PretrainedEncoder:
        """Loaded on first use, so that invalid input is reported before a slow download."""
        self._encoder = encoder = self.encoder_class.from_parameter(self._encoder)
        return encoder

    def with_encoder(self, encoder: PretrainedEncoder) -> Self:
        """Returns a copy that uses `encoder`, such as a fine-tuned one."""
        clone = copy.copy(self)
        clone._encoder = encoder
        return clone

    def fit(self, X: InputData) -> Self:
        """Records the structure of `X`, without encoding it."""
        return self

    @abc.abstractmethod
    def to_samples(self, X: InputData) -> np.ndarray:
        """Returns the raw samples as an indexable array, without decoding or encoding them."""

    def is_nonblank(self, samples: np.ndarray) -> np.ndarray:
        """The equivalent of `has_content` for the result of `to_samples`."""
        return np.ones(len(samples), bool)

    def transform(self, X: InputData) -> np.ndarray:
        if isinstance(X, EncodedArray):
            return np.asarray(X)
        return self.transform_samples(self.to_samples(X))

    def transform_samples(self, samples: np.ndarray) -> np.ndarray:
        """`transform` for the result of `to_samples`."""
        return np.asarray(self.encoder.encode(samples, self._make_progress_bar()))

    def iterate_chunks(self, X: InputData) -> Iterator[EncodedArray]:
        return self.encoder.iterate_embeddings(self.to_samples(X), self._make_progress_bar())

    def has_content(self, x: np.ndarray) -> np.ndarray:
        return np.any(x, axis=1)

    def to_indexable(self, X: InputData) -> EncodedArray:
        return self.transform(X).view(EncodedArray)

    def to_model_input(self, X: InputData) -> ArrayTree:
        if self.encoder.model is None:
            return self.transform(X)
        samples = self.to_samples(X)
        return self.encoder.make_batch(self.encoder.load_samples(samples, range(len(samples))))

    def build_input_stage(self) -> InputStage | None:
        model = self.encoder.model
        return None if model is None else (clone_inputs(model), model)

    def _make_progress_bar(self) -> tqdm:
        return make_progress_bar("Encoding", "sample", self.verbose)


def clone_inputs(model: keras.Model) -> ArrayTree:
    """Returns new symbolic inputs with the structure, shapes, dtypes and names of the model's."""
    inputs = model.inputs[0] if len(model.inputs) == 1 else model.input
    return tree.map_structure(
        lambda x: keras.Input(x.shape[1:], dtype=x.dtype, name=x.name), inputs
    )
