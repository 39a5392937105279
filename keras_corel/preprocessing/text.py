"""Converts texts to embeddings."""

from collections.abc import Hashable, Sequence
from typing import Self, cast

import numpy as np
import pandas as pd

from keras_corel.data.batches import as_labels
from keras_corel.data.datasets import is_dataset
from keras_corel.data.texts import as_texts
from keras_corel.encoders.pretrained import EncodedArray, PretrainedEncoder
from keras_corel.encoders.text import TextEncoder
from keras_corel.ops.similarity import normalize_numpy
from keras_corel.preprocessing.class_descriptions import select_informative_names
from keras_corel.preprocessing.pretrained import PretrainedPreprocessor
from keras_corel.type_aliases import Config, InputData, Label


class TextPreprocessor(PretrainedPreprocessor):
    """Selects a DataFrame's text columns and encodes the texts."""

    type_name = "text"
    encoder_class = TextEncoder
    # None before `fit`, and empty if the training input was not a DataFrame.
    column_labels: list[Hashable] | None = None
    # Of the unit-length training embeddings. Class names are compared with samples around it.
    mean_embedding: np.ndarray | None = None

    def fit(self, X: InputData) -> Self:
        self.column_labels = list(getattr(X, "columns", ()))
        return self

    def to_samples(self, X: InputData) -> np.ndarray:
        # Other columns, such as the labels, must not become part of the text.
        received = list(getattr(X, "columns", ()))
        fitted = self.column_labels
        if fitted and set(fitted) <= set(received):
            return as_texts(cast(pd.DataFrame, X)[fitted])
        if received and fitted is not None and max(len(received), len(fitted)) > 1:
            expected = f"the columns {fitted}" if fitted else "one column of texts"
            raise ValueError(
                f"Expected {expected}, as in training. Received the columns {received[:10]}. "
                "Select or rename them."
            )
        return as_texts(X)

    def is_nonblank(self, samples: np.ndarray) -> np.ndarray:
        return samples != ""

    def prepare_new_classes(
        self, X: InputData, y: InputData | None, names: Sequence[Label] | None
    ) -> tuple[InputData, InputData]:
        """Appends each informative class name as one more sample."""
        if is_dataset(X) or (y is None and (names is None or np.size(names) != 1)):
            return X, y
        x = self.transform(X)
        labels = as_labels(names).ravel().repeat(len(x)) if y is None else as_labels(y).ravel()
        if len(x) != len(labels):
            return x.view(EncodedArray), labels  # The caller reports the mismatch.
        mean = self.mean_embedding
        if mean is None:  # Format 3 did not store it.
            mean = normalize_numpy(self.transform_samples(self.encoder.get_probe_samples())).mean(0)
        classes, indices = np.unique(labels, return_inverse=True)
        is_used = self.has_content(x)
        name_embeddings, named = select_informative_names(
            classes, x[is_used], indices[is_used], self.transform, mean
        )
        return np.r_[x, name_embeddings].view(EncodedArray), np.r_[labels, classes[named]]

    def get_config(self) -> Config:
        return {
            "verbose": self.verbose,
            "column_labels": self.column_labels,
            "mean_embedding": self.mean_embedding,
        }

    @classmethod
    def from_config(cls, config: Config, encoder: PretrainedEncoder | None = None) -> Self:
        preprocessor = cls(encoder, verbose=config["verbose"])
        preprocessor.column_labels = config["column_labels"]
        preprocessor.mean_embedding = config["mean_embedding"]
        return preprocessor
