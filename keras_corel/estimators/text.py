"""The estimator for raw text."""

import functools
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import unique_labels

from keras_corel.callbacks.fit_monitor import Callbacks
from keras_corel.data.batches import Batch, as_labels
from keras_corel.data.near_duplicates import EMBEDDING_RADIUS
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import find_network
from keras_corel.estimators.base import ValidationData
from keras_corel.estimators.pretrained import PretrainedClassifier
from keras_corel.ops.similarity import normalize_numpy
from keras_corel.preprocessing.class_descriptions import (
    Descriptions,
    parse_descriptions,
    select_informative_names,
)
from keras_corel.preprocessing.text import TextPreprocessor
from keras_corel.type_aliases import InputData, Label

type LabelledTexts = list[tuple[str, Label]]


class CorelTextClassifier(PretrainedClassifier):
    """A nearest-centroid classifier for raw text, behind a pretrained encoder.

    It takes lists, arrays and DataFrame columns. A class's name counts as one more sample, if it
    is similar to the others. A blank or missing text is excluded from training, and is never known.
    A long one is truncated to the encoder's limit.

    Args:
        encoder: A KerasHub preset (a name, an `hf://` handle or a directory), a Keras model that
            takes strings, a KerasHub task, or a function from a list of texts to vectors. The
            default, all-MiniLM-L6-v2, is for English and needs the `hub` extra.
        fine_tune: Also train a copy of the encoder against the centroids. It takes minutes.
        similarity: As in `CorelClassifier`.
        centroids_per_class: As in `CentroidLayer`.
        priors: As in `CorelClassifier`.
        hardness: The inverse temperature for fine-tuning, as in `CorelLoss`.
        epochs: The number of fine-tuning passes. Without `fine_tune`, this, `hardness`, callbacks
            or another `similarity` make it train a small network on the embeddings.
        random_state: Makes `fit` repeatable.
        verbose: As in `CorelClassifier`.

    Returns:
        A classifier with the methods and attributes of `CorelClassifier`, and `encode`.

    Examples:
        >>> def count_words(texts):  # Any function will do.
        ...     return [[text.count(word) for word in ("card", "parcel", "bill")] for text in texts]
        >>> router = kc.CorelTextClassifier(count_words)
        >>> router = router.fit(["no card yet", "my parcel is late"], ["cards", "delivery"])
        >>> router = router.add_classes(descriptions={"billing": "questions about a bill"})
        >>> router.predict(["this bill is wrong", "a lost parcel"]).tolist()
        ['billing', 'delivery']
    """

    _PREPROCESSOR = TextPreprocessor
    _USES_KERNEL = True
    _NEAR_DUPLICATE_RADIUS = EMBEDDING_RADIUS
    preprocessor_: TextPreprocessor

    def fit(
        self,
        X: InputData | None = None,
        y: InputData | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        descriptions: Descriptions | None = None,
        groups: ArrayLike | None = None,
        validation_data: ValidationData = None,
        callbacks: Callbacks = None,
    ) -> Self:
        """As in `CorelClassifier`. A class with `descriptions` needs no samples, nor does `fit`.

        They are a dict from labels to a text or a list of texts, or a list of descriptive names.
        """
        described = _read_descriptions(X, y, descriptions)
        sampled_labels = set() if y is None else set(as_labels(y).ravel().tolist())
        only_described = bool(described) and len(sampled_labels) < 2
        with self._start_fit(callbacks) as (new, monitor, seed):
            new.preprocessor_ = TextPreprocessor(self.encoder, verbose=bool(self.verbose)).fit(X)
            if only_described:
                if sample_weight is not None or groups is not None:
                    raise ValueError(
                        "`sample_weight` and `groups` need samples of at least two classes."
                    )
                X, y = new._append_descriptions(X, y, described)
                # Descriptions show neither how large a class is, nor how its samples will score.
                sample_weight = compute_sample_weight("balanced", y)
                described = []
            auxiliary = [pair for pair in described if pair[1] in sampled_labels]
            new._fit_raw_samples(
                X,
                y,
                sample_weight,
                groups,
                validation_data,
                monitor,
                seed,
                functools.partial(new._embed_class_texts, auxiliary),
            )
            if only_described and validation_data is None:
                find_network(new).layer.decision_rule.invalidate()
            if unsampled := [pair for pair in described if pair[1] not in sampled_labels]:
                new.add_classes(*new._append_descriptions(None, None, unsampled))
        return self

    @with_model_lock
    def add_classes(
        self,
        X: InputData | None = None,
        y: InputData | None = None,
        *,
        descriptions: Descriptions | None = None,
    ) -> Self:
        """As in `CorelClassifier`. With `descriptions`, as in `fit`, a class needs no samples."""
        self.get_label_index()  # Raises an error if it is not fitted.
        if described := _read_descriptions(X, y, descriptions):
            X, y = self._append_descriptions(X, y, described)
        return super().add_classes(X, y)

    def _embed_class_texts(self, described: LabelledTexts, samples: Batch) -> Batch:
        """Descriptions and informative names, each with the mean sample weight of its class."""
        self.preprocessor_.mean_embedding = normalize_numpy(samples.x).mean(axis=0)
        x, labels = select_informative_names(self.labels_, samples.x, samples.labels, self.encode)
        if described:
            texts, text_labels = self._append_descriptions(None, None, described)
            x = np.concatenate([x, self.encode(texts)])
            labels = np.concatenate([labels, np.searchsorted(self.labels_, text_labels)])
        mean_weights = np.bincount(samples.labels, samples.weights) / np.bincount(samples.labels)
        return Batch(x, labels, mean_weights[labels])

    def _append_descriptions(
        self, X: InputData | None, y: InputData | None, described: LabelledTexts
    ) -> tuple[list[str], np.ndarray]:
        texts = [] if X is None else self.preprocessor_.to_samples(X).tolist()
        labels = [] if y is None else as_labels(y).ravel().tolist()
        if len(texts) != len(labels):
            raise ValueError(
                f"Expected a label for each of {len(texts)} texts. Received {len(labels)}."
            )
        labels += [label for _, label in described]
        unique_labels(*([label] for label in set(labels)))  # Rejects a mix of text and numbers.
        return [*texts, *(text for text, _ in described)], np.array(labels)


def _read_descriptions(
    X: InputData | None, y: InputData | None, descriptions: Descriptions | None
) -> LabelledTexts:
    described = parse_descriptions(descriptions)
    if (X is None) != (y is None) or (X is None and not described):
        raise ValueError(
            "Expected texts as `X` with their labels as `y`, or `descriptions`, or both. Received "
            + ("no labels." if X is not None else "no texts.")
        )
    return described
