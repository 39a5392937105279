"""The read-only methods of a fitted estimator. Most delegate to the package's functions."""

import copy
from typing import Self

import keras
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils.validation import check_is_fitted

from keras_corel.data.batches import as_labels
from keras_corel.data.classes import LabelIndex
from keras_corel.engine.data_adapter import iterate_unlabelled_batches
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import find_network
from keras_corel.inspection import (
    active_learning,
    features,
    label_audit,
    neighbor_search,
    prediction,
)
from keras_corel.models.served_model import prepend_layer
from keras_corel.preprocessing.base import Preprocessor
from keras_corel.saving import estimator_file
from keras_corel.saving.pickling import PicklingMixin
from keras_corel.type_aliases import ArrayTree, FilePath, InputData, Label, Tensor


class FittedClassifier(
    PicklingMixin, ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator
):
    """A preprocessor, the Keras classifier behind it, and the label of each class index."""

    _HAS_UNLABELLED = False
    preprocessor_: Preprocessor
    classifier_: keras.Model
    labels_: np.ndarray

    @with_model_lock
    def preprocess(self, X: InputData) -> ArrayTree:
        """The input of `model_` and its exports: numeric columns, tokens, pixels or embeddings."""
        check_is_fitted(self)
        return self.preprocessor_.to_model_input(X)

    def answer(self, X: InputData) -> prediction.Answer:
        """Prediction with rejection: each sample's `label`, `confidence` and `known`."""
        return prediction.answer(self, X)

    def predict(self, X: InputData) -> np.ndarray:
        """The class with the highest score. It never rejects: see `is_known`."""
        return prediction.top_k(self, X, 1)[0][:, 0]

    @with_model_lock
    def score(self, X: InputData, y: InputData, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy. A label that was renamed or merged counts as its current class."""
        return super().score(X, self._resolve_edited_labels(y), sample_weight)

    @with_model_lock
    def decision_function(self, X: InputData) -> np.ndarray:
        """The score of each class or, with two classes, the second's minus the first's."""
        scores = self._compute_scores(X, as_probabilities=False)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    @with_model_lock
    def predict_proba(self, X: InputData) -> np.ndarray:
        """The calibrated probability of each class."""
        probabilities = self._compute_scores(X, as_probabilities=True)
        return probabilities / probabilities.sum(axis=1, keepdims=True)  # To 1 in float64 too.

    @with_model_lock
    def score_samples(self, X: InputData) -> np.ndarray:
        """The in-distribution score. It is higher for samples that resemble the training data."""
        return prediction.score_in_distribution(find_network(self), X).astype("float64")

    def is_known(self, X: InputData) -> np.ndarray:
        """Whether each sample's in-distribution score reaches `threshold_`."""
        known = self.answer(X).known
        if known is None:
            raise ValueError(
                "There is no threshold: too few samples could be held out to set one, or the model "
                "has changed since. Call `calibrate(X, y)`."
            )
        return known

    def transform(self, X: InputData) -> np.ndarray:
        """The features that the centroid layer receives."""
        return features.representations(self, X)

    def prediction_sets(self, X: InputData, coverage: float = 0.95) -> list[list[Label]]:
        """Conformal prediction: the labels that contain each sample's true one at this rate."""
        return prediction.prediction_sets(self, X, coverage)

    def nearest_rows(
        self, query: InputData, X: InputData, y: InputData | None = None, k: int = 5
    ) -> neighbor_search.Neighbors:
        """Nearest-neighbor search: the `rows` of `X`, their `similarity` and their `labels`."""
        return neighbor_search.nearest_rows(self, query, X, y, k)

    def suspect_rows(
        self, X: InputData, y: InputData | None = None, k: int = 20
    ) -> label_audit.Suspects:
        """Label error detection: sample indices, with a `score` and a `suggested` label."""
        return label_audit.suspect_rows(self, X, y, k)

    def rows_to_label(self, pool: InputData, count: int, *, seed: int = 0) -> np.ndarray:
        """Active learning: the indices of a diverse batch of the most uncertain samples."""
        return active_learning.rows_to_label(self, pool, count, seed=seed)

    @with_model_lock
    def save(self, path: FilePath) -> None:
        """Writes one `.keras` file that holds everything, for `load` to open."""
        check_is_fitted(self)
        find_network(self).get_calibration()  # Invalidates a stale threshold before it is saved.
        estimator_file.save(self, path)

    def get_label_index(self) -> LabelIndex:
        """The mapping between labels and the class indices of `classifier_`."""
        check_is_fitted(self, "classifier_")
        former = self.classifier_.layers[-2].classes.former_names
        return LabelIndex(self.labels_, self._HAS_UNLABELLED, former)

    def with_classifier(self, classifier: keras.Model, labels: np.ndarray) -> Self:
        """A shallow copy that has another `classifier_` and its `labels_`."""
        clone = copy.copy(self)
        clone.classifier_ = classifier
        clone.labels_ = labels
        return clone

    @property
    def model_(self) -> keras.Model:
        cache = vars(self.classifier_)  # So that it lives as long as the layers that it shares.
        if "_corel_full_model" not in cache:
            input_stage = self.preprocessor_.build_input_stage()
            if input_stage is None:
                return self.classifier_
            model = prepend_layer(*input_stage, self.classifier_)
            cache["_corel_full_model"] = lambda: model  # Keras would save a model attribute.
        return cache["_corel_full_model"]()

    @property
    def classes_(self) -> np.ndarray:
        return self.labels_[self._get_class_order()]

    @property
    @with_model_lock
    def centroids_(self) -> np.ndarray:
        return find_network(self).layer.centroids.numpy()[self._get_class_order()]

    @property
    @with_model_lock
    def threshold_(self) -> float | None:
        return find_network(self).get_calibration().threshold

    @property
    def _n_features_out(self) -> int:
        return find_network(self).layer.width

    @with_model_lock
    def _get_class_order(self) -> np.ndarray:
        """The class indices by sorted label, without those of removed and merged classes."""
        order = np.argsort(self.labels_)
        return order[find_network(self.classifier_).layer.has_centroid_mask[order]]

    def _resolve_edited_labels(self, y: InputData) -> InputData:
        network = find_network(self)
        is_edited = network.classes.former_names or network.layer.decision_rule.merges
        return network.resolve_edited_labels(as_labels(y)) if is_edited else y

    def _compute_scores(self, X: InputData, as_probabilities: bool) -> np.ndarray:
        network = find_network(self)

        def reduce_features(inputs: Tensor, labels: Tensor) -> tuple[Tensor]:
            scores = network.layer.compute_scores(inputs)
            rule = network.layer.decision_rule
            return (rule.compute_probabilities(scores) if as_probabilities else scores,)

        batches = iterate_unlabelled_batches(network, X)
        scores = network.reduce(("scores", as_probabilities), reduce_features, batches)[0]
        return scores[:, self._get_class_order()].astype("float64")
