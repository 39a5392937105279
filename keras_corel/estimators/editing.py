"""The methods that change a fitted estimator in place, without gradient steps."""

from collections.abc import Iterable
from typing import Self

import numpy as np
from sklearn.utils.validation import check_consistent_length

from keras_corel.calibration import held_out
from keras_corel.data.batches import as_labels
from keras_corel.editing import class_edits, corrections, examples
from keras_corel.engine.locking import with_model_lock
from keras_corel.estimators.prediction import FittedClassifier
from keras_corel.layers.decision_rule import DEFAULT_ACCEPTANCE_RATE
from keras_corel.type_aliases import InputData, Label


class EditableClassifier(FittedClassifier):
    """Each edit is atomic and returns the estimator. Only a directory of images needs no `y`."""

    def calibrate(
        self,
        X: InputData,
        y: InputData | None = None,
        accept: float | None = DEFAULT_ACCEPTANCE_RATE,
        *,
        out_of_scope: InputData | None = None,
    ) -> Self:
        """Fits the temperature, and a threshold with this acceptance rate, on held-out samples.

        `let_through_` is then the number of false accepts among the `out_of_scope` samples.
        """
        result = held_out.calibrate(self, X, y, accept=accept, out_of_scope=out_of_scope)
        self.let_through_ = result.let_through
        return self

    @with_model_lock
    def add_classes(self, X: InputData, y: InputData | None = None) -> Self:
        """Learns new labels from a few samples. Samples of known labels are added as examples."""
        classes = self.get_label_index()
        X, given_labels = self.preprocessor_.require_labels(X, y)
        samples = self.preprocessor_.to_indexable(X)
        labels = as_labels(given_labels).ravel()
        check_consistent_length(samples, labels)
        new_labels = [label for label in classes.find_names(labels) if not classes.has_label(label)]
        if not new_labels:
            return self.add_examples(samples, labels)
        is_new = np.isin(labels, np.array(new_labels, labels.dtype))
        extended = examples.add_classes(self, samples[is_new], labels[is_new])
        if not is_new.all():
            examples.add_examples(extended, samples[~is_new], labels[~is_new])
        return self._replace_state(extended)

    def add_examples(self, X: InputData, y: InputData | None = None) -> Self:
        """Adds samples to the statistics of their classes. A new label is an error."""
        examples.add_examples(self, X, y)
        return self

    def remove_examples(self, X: InputData, y: InputData | None = None) -> Self:
        """Subtracts samples from the statistics. An encoder that trained on them is unchanged."""
        examples.remove_examples(self, X, y)
        return self

    def correct_predictions(self, X: InputData, y: InputData | None = None) -> Self:
        """Adds samples with enough weight that they are predicted as `y`, or raises an error."""
        corrections.correct_predictions(self, X, y)
        return self

    def rename_class(self, old: Label, new: Label) -> Self:
        """Renames a class. The old label remains an alias for it."""
        class_edits.rename_class(self, old, new)
        return self

    def merge_classes(self, labels: Iterable[Label], into: Label) -> Self:
        """Merges classes. `into` is one of them, another class or a new label."""
        class_edits.merge_classes(self, labels, into)
        return self

    def remove_class(self, label: Label) -> Self:
        """Removes a class from the predictions and from `classes_`."""
        class_edits.remove_class(self, label)
        return self

    @with_model_lock
    def _replace_state(self, other: Self) -> Self:
        """One assignment, so that neither a thread nor an interrupt sees a partial change."""
        self.__dict__ = other.__dict__
        return self
