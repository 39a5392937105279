"""Keras metrics on centroid scores. Labels may be class indices or one-hot."""

import keras
from keras import ops

from keras_corel.ops import loss_terms
from keras_corel.ops.similarity import is_present
from keras_corel.type_aliases import Config, Tensor


@keras.saving.register_keras_serializable("keras_corel")
class MacroF1(keras.metrics.F1Score):
    """Keras's F1 score, averaged as scikit-learn does: over the classes labelled or predicted.

    Args:
        name: The name in the logs.
        dtype: The dtype of the result.

    Returns:
        A metric for `compile`, logged as `macro_f1`.

    Examples:
        >>> scores = np.array([[1.0, 0.0], [0.0, 0.5]], "float32")
        >>> round(float(kc.MacroF1()(np.array([0, 1]), scores)), 3)
        1.0
    """

    def __init__(self, name: str = "macro_f1", dtype: str = "float32") -> None:
        super().__init__(name=name, dtype=dtype)

    def update_state(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> None:
        y_true = ops.convert_to_tensor(y_true)
        num_classes = y_pred.shape[-1]
        # Pass one-hot predictions: Keras counts every tied class and skips a top score of 0.
        actual = loss_terms.to_class_indices(y_true, num_classes)
        predicted = ops.argmax(y_pred, axis=-1)
        if sample_weight is not None:
            sample_weight = ops.reshape(sample_weight, (-1,))
        super().update_state(
            ops.one_hot(actual, num_classes), ops.one_hot(predicted, num_classes), sample_weight
        )

    def result(self) -> Tensor:
        if not self.variables:
            return ops.zeros(())
        present = ops.cast(self.intermediate_weights + self.false_positives > 0, self.dtype)
        return ops.divide_no_nan(ops.sum(super().result()), ops.sum(present))

    def reset_state(self) -> None:
        keras.metrics.Metric.reset_state(self)

    def get_config(self) -> Config:
        return {"name": self.name, "dtype": self.dtype}


class _MeanDistance(keras.metrics.Mean):
    def update_state(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> None:
        y_true, y_pred = (ops.cast(tensor, "float32") for tensor in (y_true, y_pred))
        target_scores = loss_terms.gather_target_scores(y_true, y_pred)
        weights = ops.cast(is_present(target_scores), "float32")
        if sample_weight is not None:
            weights = weights * ops.cast(ops.reshape(sample_weight, (-1,)), "float32")
        super().update_state(
            loss_terms.to_distance(self._select_scores(target_scores, y_pred)), weights
        )


@keras.saving.register_keras_serializable("keras_corel")
class OwnDistance(_MeanDistance):
    """The mean intra-class distance: `(1 - score) / 2` for each sample's target class.

    Args:
        name: The name in the logs.
        dtype: The dtype of the result.

    Returns:
        A metric for `compile`, logged as `own_distance`.

    Examples:
        >>> scores = np.array([[1.0, 0.0], [0.0, 0.5]], "float32")
        >>> float(kc.OwnDistance()(np.array([0, 1]), scores))
        0.125
    """

    def __init__(self, name: str = "own_distance", dtype: str = "float32") -> None:
        super().__init__(name=name, dtype=dtype)

    def _select_scores(self, target_scores: Tensor, scores: Tensor) -> Tensor:
        return target_scores


@keras.saving.register_keras_serializable("keras_corel")
class RivalDistance(_MeanDistance):
    """The mean distance to negative classes: `(1 - score) / 2` for the non-target centroids.

    Args:
        name: The name in the logs.
        dtype: The dtype of the result.

    Returns:
        A metric for `compile`, logged as `rival_distance`.

    Examples:
        >>> scores = np.array([[1.0, 0.0], [0.0, 0.5]], "float32")
        >>> float(kc.RivalDistance()(np.array([0, 1]), scores))
        0.5
    """

    def __init__(self, name: str = "rival_distance", dtype: str = "float32") -> None:
        super().__init__(name=name, dtype=dtype)

    def _select_scores(self, target_scores: Tensor, scores: Tensor) -> Tensor:
        return loss_terms.pool_negative_scores(scores, target_scores, inverse_temperature=0)
