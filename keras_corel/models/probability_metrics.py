"""Adapts probability-based Keras metrics, such as AUC, to models that output scores or logits."""

from collections.abc import Callable

import keras
from keras import ops

from keras_corel.engine.start_checks import reads_probabilities
from keras_corel.ops import loss_terms
from keras_corel.type_aliases import Config, Tensor

type MetricIdentifier = str | keras.Metric | Callable[[Tensor, Tensor], Tensor]

_ONE_HOT_METRICS = (
    keras.metrics.CategoricalAccuracy,
    keras.metrics.CategoricalCrossentropy,
    keras.metrics.FBetaScore,
    keras.metrics.TopKCategoricalAccuracy,
)


def make_trial_metric(identifier: MetricIdentifier, temperature: float) -> keras.Metric:
    """Return a new metric that accepts scores, from a metric instance, name or function."""
    metric = keras.metrics.get(identifier) if isinstance(identifier, str) else identifier
    if not isinstance(metric, keras.Metric):
        metric = keras.metrics.MeanMetricWrapper(metric, metric.__name__)
        return OfProbabilities(metric, temperature)
    overrides = {"name": identifier.lower()} if isinstance(identifier, str) else {}
    metric = type(metric).from_config(metric.get_config() | overrides)
    accepts_scores = type(metric).__module__.startswith("keras_corel")
    return metric if accepts_scores else OfProbabilities(metric, temperature)


@keras.saving.register_keras_serializable("keras_corel")
class OfProbabilities(keras.Metric):
    """A wrapper that passes `metric` probabilities, and labels in the encoding it expects.

    `temperature` is a constant, because on JAX a metric cannot read the model's variables.
    """

    def __init__(self, metric: keras.Metric, temperature: float) -> None:
        super().__init__(name=metric.name, dtype="float32")
        self.metric = metric
        self.temperature = temperature
        config = metric.get_config()
        is_thresholded = any(reads_probabilities(base.__name__) for base in type(metric).__mro__)
        self._needs_one_hot = is_thresholded or isinstance(metric, _ONE_HOT_METRICS)
        self._is_micro_averaged = (
            is_thresholded
            and not config.get("multi_label")
            and not config.get("top_k")
            and config.get("class_id") is None
        )

    def update_state(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> None:
        probabilities = ops.softmax(y_pred / self.temperature)
        class_count = y_pred.shape[-1]
        if self._needs_one_hot:
            y_true = ops.one_hot(loss_terms.to_class_indices(y_true, class_count), class_count)
        if self._is_micro_averaged and class_count == 2:  # Class 1 is the positive class.
            y_true = y_true[:, 1:]
            probabilities = probabilities[:, 1:]
        self.metric.update_state(y_true, probabilities, sample_weight)

    def result(self) -> Tensor:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()

    def get_config(self) -> Config:
        metric = keras.saving.serialize_keras_object(self.metric)
        return {"metric": metric, "temperature": self.temperature}

    @classmethod
    def from_config(cls, config: Config) -> OfProbabilities:
        return cls(keras.saving.deserialize_keras_object(config["metric"]), config["temperature"])
