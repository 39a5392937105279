"""The table estimator that also learns from unlabelled samples."""

import dataclasses
from collections.abc import Callable
from typing import Self

import keras
import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import accuracy_score

from keras_corel.callbacks.fit_monitor import Callbacks
from keras_corel.checks import check_choice, check_count
from keras_corel.data.batches import Batch, as_labels
from keras_corel.data.classes import is_unlabelled
from keras_corel.data.splitting import SMALL_DATASET_SIZE
from keras_corel.engine.network import find_network
from keras_corel.estimators.base import ValidationData
from keras_corel.estimators.classifier import CorelClassifier
from keras_corel.estimators.fitting import TrainingSet, encode_groups, stack_samples
from keras_corel.estimators.retraining import has_network
from keras_corel.inspection.features import representations
from keras_corel.inspection.prediction import answer, top_k
from keras_corel.layers.decision_rule import Priors
from keras_corel.preprocessing.base import Matrix
from keras_corel.semi_supervised.assignment import ReliabilityCheck, assign_pseudo_labels
from keras_corel.semi_supervised.self_training import Method
from keras_corel.type_aliases import InputData

_MAX_POOL_SIZE = 16_000
_MIN_PSEUDO_LABEL_WEIGHT = 0.05
_CONVERGENCE_TOLERANCE = 0.002
# With this few classes, propagated labels depend too much on which samples happen to be labelled.
_MAX_STRICT_CLASS_COUNT = 5
# Above this fraction of a random guess's error rate, self-training reinforces its own errors.
_MAX_RELATIVE_ERROR_RATE = 0.55


class SemiSupervisedCorelClassifier(CorelClassifier):
    """`CorelClassifier`, followed by self-training on the samples whose label is -1.

    In every method, a sample labelled -1 counts as unlabelled.

    Args:
        encoder: As in `CorelClassifier`.
        method: As in `self_train`.
        max_iter: The maximum number of rounds of pseudo-labelling and fitting.
        similarity: As in `CorelClassifier`.
        centroids_per_class: As in `CentroidLayer`.
        priors: As in `CorelClassifier`.
        hardness: As in `CorelClassifier`.
        epochs: The maximum number of passes over the labelled samples, before self-training.
        random_state: Makes `fit` repeatable.
        verbose: As in `CorelClassifier`.

    Returns:
        A classifier with the methods and attributes of `CorelClassifier`, and those below.

    Attributes:
        transduction_: A label for every sample given to `fit`. True labels are kept.
        termination_condition_: `"converged"`, `"max_epochs"`, `"all_labeled"`, or `"no_gain"` if
            the unlabelled samples were not used, since they would not have helped.

    Examples:
        >>> partly_labelled = np.where(np.arange(len(y)) < 9, y, -1)
        >>> classifier = kc.SemiSupervisedCorelClassifier(random_state=0)
        >>> classifier.fit(x, partly_labelled).transduction_[9:12].tolist()
        [0, 1, 2]
    """

    _HAS_UNLABELLED = True

    def __init__(
        self,
        encoder: keras.Model | Callable[[int], keras.Model] | None = None,
        *,
        method: Method = "graph",
        max_iter: int = 3,
        similarity: str | None = None,
        centroids_per_class: int = 1,
        priors: Priors = "empirical",
        hardness: float | None = None,
        epochs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int | str = "auto",
    ) -> None:
        super().__init__(
            encoder,
            similarity=similarity,
            centroids_per_class=centroids_per_class,
            priors=priors,
            hardness=hardness,
            epochs=epochs,
            random_state=random_state,
            verbose=verbose,
        )
        self.method = method
        self.max_iter = max_iter

    def fit(  # type: ignore[override]
        self,
        X: InputData,
        y: InputData,
        *,
        groups: ArrayLike | None = None,
        validation_data: ValidationData = None,
        callbacks: Callbacks = None,
    ) -> Self:
        """With text labels, `y` is a list or an object array that holds the number -1.

        `callbacks` follow the training on the labelled samples.
        """
        check_choice("method", self.method, ("graph", "hard", "soft"))
        check_count("max_iter", self.max_iter)
        with self._start_fit(callbacks) as (new, monitor, seed):
            x, labels = new._fit_preprocessor(X, None if y is None else as_labels(y))
            is_labelled = ~is_unlabelled(labels)
            if not is_labelled.any():
                raise ValueError(
                    "Every label is -1. Expected labelled samples of at least two classes."
                )
            if groups is not None:
                groups = encode_groups(groups, len(labels))[is_labelled]
            weights = np.ones(is_labelled.sum())
            samples = new._encode_labels(x[is_labelled], labels[is_labelled], weights)
            unlabelled = None if is_labelled.all() else x[~is_labelled]
            data = new._fit_samples(samples, groups, validation_data, monitor, seed, unlabelled)
            new.termination_condition_ = "all_labeled"
            new.transduction_ = labels.copy()
            if unlabelled is not None:
                class_indices = new._self_train(data, unlabelled, seed)
                # Scale by the labelled samples alone, unless callbacks have controlled the fit.
                if new.termination_condition_ == "no_gain" and not monitor.callbacks:
                    new._fit_samples(samples, groups, validation_data, monitor, seed)
                    class_indices = top_k(new.classifier_, unlabelled, 1)[0][:, 0]
                new.transduction_[~is_labelled] = new.labels_[class_indices]
        return self

    def score(self, X: InputData, y: InputData, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy on the samples that have labels."""
        labels = as_labels(self._resolve_edited_labels(y)).ravel()
        predicted = self.predict(X)
        indices = np.flatnonzero(self.get_label_index().is_labelled(labels))
        if not len(indices) or len(labels) != len(predicted):
            raise ValueError(
                f"Expected a label for each of the {len(predicted)} samples, and not only -1. "
                f"Received {len(labels)}, of which {len(indices)} are not -1."
            )
        weights = None if sample_weight is None else np.asarray(sample_weight)[indices]
        return accuracy_score(labels[indices].tolist(), predicted[indices], sample_weight=weights)

    def _self_train(self, data: TrainingSet, unlabelled: Matrix, seed: int) -> np.ndarray:
        """Alternates pseudo-labelling and fitting. Returns a class index per unlabelled sample."""
        pool = np.sort(
            np.random.default_rng(seed).permutation(unlabelled.shape[0])[:_MAX_POOL_SIZE]
        )
        x = stack_samples(data.samples.x, unlabelled[pool])
        true_labels = data.samples.labels
        # Holding out few labelled samples again would cost accuracy, so their temperature stays.
        recalibrates = data.validation is not None or len(true_labels) > SMALL_DATASET_SIZE
        calibration, offsets, _ = find_network(self).layer.decision_rule.calibration_state
        pseudo_labels = np.full(len(pool), -1)
        self.termination_condition_ = "max_epochs"
        for iteration in range(self.max_iter):
            check: ReliabilityCheck = None
            if iteration == 0:
                if self.method == "graph" and self._expects_many_errors(unlabelled[pool]):
                    self.termination_condition_ = "no_gain"
                    break
                check = "strict" if len(self.labels_) <= _MAX_STRICT_CLASS_COUNT else "default"
            assignment = assign_pseudo_labels(
                find_network(self.classifier_),
                representations(self.classifier_, x),
                true_labels,
                self.method,
                check,
            )
            if np.mean(assignment.labels != pseudo_labels) <= _CONVERGENCE_TOLERANCE:
                self.termination_condition_ = "converged" if iteration else "no_gain"
                break
            pseudo_labels = assignment.labels
            indices, labels, weights = assignment.get_weighted_labels(
                true_labels, _MIN_PSEUDO_LABEL_WEIGHT
            )
            extended = dataclasses.replace(
                data,
                samples=Batch(x[indices], labels, weights),
                candidates=None if recalibrates else np.empty(0, int),
                unlabelled=None,
            )
            layer = self._build_next_head(self.get_label_index())
            self._refit(extended, layer, seed, warm_start=has_network(self.classifier_))
            if not recalibrates:
                layer.decision_rule.set(calibration._replace(threshold=None), offsets)
        class_indices = top_k(self.classifier_, unlabelled, 1)[0][:, 0]
        class_indices[pool] = np.where(pseudo_labels < 0, class_indices[pool], pseudo_labels)
        return class_indices

    def _expects_many_errors(self, x: Matrix) -> bool:
        if self.threshold_ is None:  # Too few samples were held out to trust the confidence.
            return False
        error_rate = 1 - answer(self.classifier_, x).confidence.mean()
        return bool(error_rate > _MAX_RELATIVE_ERROR_RATE * (1 - 1 / len(self.labels_)))
