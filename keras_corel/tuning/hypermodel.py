"""A keras-tuner search space for centroid models, and for their softmax baseline."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import keras
import keras_tuner
import numpy as np
from keras_tuner import HyperParameters
from numpy.typing import ArrayLike

from keras_corel.backend import execution
from keras_corel.backend.call_stack import is_checkpoint_callback
from keras_corel.callbacks.centroid_update import CentroidUpdate
from keras_corel.checks import check_choice, check_count
from keras_corel.data.batches import to_numpy
from keras_corel.data.classes import ClassIndex
from keras_corel.data.datasets import is_dataset
from keras_corel.data.labels import is_text
from keras_corel.encoders.dense import build_encoder
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.layers.decision_rule import DEFAULT_TEMPERATURE
from keras_corel.layers.nearest_centroid import NearestCentroid
from keras_corel.losses import CorelLoss
from keras_corel.metrics import MacroF1
from keras_corel.models.corel_model import CorelModel
from keras_corel.models.probability_metrics import MetricIdentifier, make_trial_metric
from keras_corel.similarities import get_similarity_class
from keras_corel.tuning.linear_start import initialize_from_pca
from keras_corel.tuning.space import (
    CENTROID_SPACE,
    ENCODER_SPACE,
    TRAINING_SPACE,
    override_space,
    sample_values,
)
from keras_corel.type_aliases import Config, InputData

_MAX_MAHALANOBIS_WIDTH = 128
_MAX_COVARIANCE_ELEMENTS = 2**22
_LOSS_OPTIONS = ("attraction", "repulsion", "hardness")
_KERAS_METRIC_NAMES = {name.lower() for name in dir(keras.metrics) if name[0].isupper()}


class CorelHyperModel(keras_tuner.HyperModel):
    """The search space of docs/tune.md, for any keras-tuner tuner.

    Trials report `accuracy` and `macro_f1`. Unless `search` receives `epochs`, each trial runs for
    up to 30 epochs, with early stopping on validation accuracy and `patience=4`.

    Args:
        input_shape: The shape of one sample.
        num_classes: The number of classes.
        space: Search space overrides: a mapping from hyperparameter name to a value or a list.
        encoder: A custom builder that maps keras-tuner's `hp` to a layer or model.
        head: `"softmax"` selects the baseline with the same encoders.
        class_names: One name per class. The labels passed to `search` may then be names.
        metrics: Additional Keras metrics for trials to report. They receive probabilities. In
            binary classification, class 1 is the positive class.

    Returns:
        A hypermodel to pass to a tuner.

    Examples:
        >>> import keras_tuner
        >>> hypermodel = kc.CorelHyperModel(6, 3, {"width": 16, "depth": 1}, class_names=names)
        >>> tuner = keras_tuner.RandomSearch(hypermodel, "val_accuracy", max_trials=1, seed=1)
        >>> tuner.search(x, names[y], validation_split=0.2, epochs=1, verbose=0)
        >>> kc.answer(tuner.get_best_models()[0], x[:1]).label.tolist()
        ['cat']
    """

    def __init__(
        self,
        input_shape: int | Sequence[int],
        num_classes: int,
        space: Mapping[str, ArrayLike] | None = None,
        encoder: Callable[[HyperParameters], keras.layers.Layer] | None = None,
        head: Literal["centroids", "softmax"] = "centroids",
        class_names: Sequence[str] | None = None,
        metrics: Sequence[MetricIdentifier] | None = None,
    ) -> None:
        super().__init__()
        check_choice("head", head, ("centroids", "softmax"))
        self.input_shape = tuple(np.atleast_1d(input_shape).tolist())
        self.num_classes = check_count("num_classes", num_classes, minimum=2)
        self.classes = ClassIndex(self.num_classes, class_names)
        self.encoder = encoder
        self.head = head
        self.metrics = list(metrics or ())
        encoder_space = ENCODER_SPACE if encoder is None else {}
        head_space = CENTROID_SPACE if head == "centroids" else {}
        self.space = override_space(encoder_space | TRAINING_SPACE | head_space, space or {})

    def build(self, hp: HyperParameters) -> keras.Model:
        if execution.is_batch_sharded() and "centroids" in hp.values:
            # Batch centroids need an unsharded batch. Record the fallback in the trial's values.
            hp.values["centroids"] = "stored"
            hp.values.pop("centroid_repulsion", None)
        values = self._sample_values(hp)
        encoder = self._build_dense_encoder(values) if self.encoder is None else self.encoder(hp)
        model = keras.Sequential([keras.Input(self.input_shape), encoder])
        if self.head == "softmax":
            model.add(keras.layers.Dense(self.num_classes))
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        else:
            self._add_centroid_head(model, values)
            loss = CorelLoss(**{name: values[name] for name in _LOSS_OPTIONS})
        weight_decay = values["weight_decay"] or None
        optimizer = keras.optimizers.Adam(values["learning_rate"], weight_decay=weight_decay)
        model.compile(optimizer, loss=loss, metrics=self._make_metrics())
        return model

    def fit(
        self,
        hp: HyperParameters,
        model: keras.Model,
        x: InputData,
        y: InputData | None = None,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        y = self._encode_labels(y)
        if isinstance(kwargs.get("validation_data"), list | tuple):
            x_val, y_val, *weights = kwargs["validation_data"]
            kwargs["validation_data"] = (x_val, self._encode_labels(y_val), *weights)
        callbacks = list(kwargs.pop("callbacks", None) or [])
        if "epochs" not in kwargs:
            kwargs["epochs"] = 30
            if kwargs.get("validation_data") is not None or kwargs.get("validation_split"):
                callbacks.append(keras.callbacks.EarlyStopping("val_accuracy", patience=4))
        if is_dataset(x):
            kwargs.setdefault("shuffle", isinstance(x, keras.utils.PyDataset))
        elif "batch_size" not in kwargs:
            kwargs["batch_size"] = sample_values(hp, self.space, ["batch_size"])["batch_size"]
        steps = kwargs.get("steps_per_epoch") if is_dataset(x) else None
        if self.head == "centroids" and not any(isinstance(c, CentroidUpdate) for c in callbacks):
            # Any epoch's checkpoint can be the tuner's result, so disable subsampling.
            callbacks.append(CentroidUpdate(sample_size=None))
        values = self._sample_values(hp)
        if values.get("encoder") == "linear" and not kwargs.get("initial_epoch"):
            initialize_from_pca(model.layers[0], x, steps)
        training_model = self._prepare_training_model(model, values, callbacks)
        if training_model is not model:
            callbacks.append(_make_checkpoint_redirect(model, callbacks))
        return training_model.fit(x, y, callbacks=callbacks, **kwargs)

    def _prepare_training_model(
        self, model: keras.Model, values: Config, callbacks: list[keras.callbacks.Callback]
    ) -> keras.Model:
        """Add the tuner's metrics to `model`, and wrap it in a `CorelModel` for batch centroids."""
        tuner = next((other.tuner for other in callbacks if hasattr(other, "tuner")), None)
        extra_metrics = []
        if tuner is not None:
            extra_metrics = [*(tuner.metrics or ()), *self._find_missing_objectives(tuner)]
        training_model = model
        loss = model.loss
        with execution.get_device_scope(model):
            if values.get("centroids") == "batch":
                overrides = {"centroid_repulsion": values.get("centroid_repulsion", 0.0)}
                training_model = CorelModel(model)
                loss = CorelLoss.from_config(loss.get_config() | overrides)
            tuner_recompiles = tuner and (tuner.optimizer or tuner.loss)
            if extra_metrics or training_model is not model or tuner_recompiles:
                metrics = self._make_metrics(extra_metrics)
                training_model.compile(model.optimizer, loss, metrics=metrics)
        return training_model

    def _find_missing_objectives(self, tuner: keras_tuner.Tuner) -> list[str]:
        """Return the Keras metric names in the tuner's objective that trials do not log yet."""
        objective = tuner.oracle.objective
        logged_metrics = self._make_metrics()
        names = {x.name.removeprefix("val_") for x in getattr(objective, "objectives", [objective])}
        searched_names = {entry.name for entry in tuner.oracle.get_space().space}
        if "loss" in names and searched_names.intersection([*_LOSS_OPTIONS, "similarity"]):
            raise keras_tuner.errors.FatalValueError(
                "Trials cannot be ranked by their loss, because the search varies the loss "
                "function. Use objective='val_accuracy', or another metric."
            )
        names -= {getattr(metric, "name", metric) for metric in logged_metrics}
        return sorted(name for name in names if name.replace("_", "") in _KERAS_METRIC_NAMES)

    def _make_metrics(
        self, extra_metrics: Sequence[MetricIdentifier] = ()
    ) -> list[MetricIdentifier]:
        metrics: dict[str, MetricIdentifier] = {"accuracy": "accuracy", "macro_f1": MacroF1()}
        temperature = 1.0 if self.head == "softmax" else DEFAULT_TEMPERATURE
        for identifier in (*self.metrics, *extra_metrics):
            if identifier != "accuracy":
                metric = make_trial_metric(identifier, temperature)
                metrics.setdefault(metric.name, metric)
        return list(metrics.values())

    def _encode_labels(self, y: InputData | None) -> np.ndarray | None:
        labels = None if y is None else to_numpy(y)
        if labels is None or not is_text(labels):
            return labels
        if self.classes.names is None:
            raise ValueError(
                f"Received text labels, such as {labels.flat[0]!r}, for classes with no names. "
                "Pass `class_names` to CorelHyperModel."
            )
        return self.classes.encode_labels(labels)

    def _sample_values(self, hp: HyperParameters) -> Config:
        # `fit` samples `batch_size`, because the caller or a dataset may already set it.
        return sample_values(hp, self.space, [name for name in self.space if name != "batch_size"])

    def _build_dense_encoder(self, values: Config) -> keras.Model:
        width_names = ("linear_width", "width", "bottleneck", "last_width")
        option_names = ("leak", "dropout", "input_dropout", "keep_input")
        return build_encoder(
            self.input_shape,
            [values[name] for name in width_names if name in values],
            activation=values.get("activation", "linear"),
            **{name: values.get(name, 0.0) for name in option_names},
        )

    def _add_centroid_head(self, model: keras.Sequential, values: Config) -> None:
        options = {name: values[name] for name in ("similarity", "centroids_per_class")}
        if get_similarity_class(options["similarity"]).has_covariance:
            # The size of a covariance matrix is quadratic in the width.
            if model.output_shape[-1] > _MAX_MAHALANOBIS_WIDTH:
                model.add(keras.layers.Dense(_MAX_MAHALANOBIS_WIDTH))
            if self.num_classes * model.output_shape[-1] ** 2 > _MAX_COVARIANCE_ELEMENTS:
                options["covariance"] = "shared"
        model.add(CentroidLayer(self.num_classes, class_names=self.classes.names, **options))
        model.add(NearestCentroid())


def _make_checkpoint_redirect(
    model: keras.Model, callbacks: list[keras.callbacks.Callback]
) -> keras.callbacks.Callback:
    """Make checkpoints save the unwrapped `model`, because they load into the result of `build`."""
    checkpoints = list(filter(is_checkpoint_callback, callbacks))
    return keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: [checkpoint.set_model(model) for checkpoint in checkpoints]
    )
