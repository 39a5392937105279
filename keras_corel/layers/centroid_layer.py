"""The layer that stores class centroids and scores samples against them."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from keras_corel.backend import call_stack
from keras_corel.checks import check_choice, check_count, check_number, require_float32
from keras_corel.data.classes import ClassIndex
from keras_corel.layers import legacy_state, wiring
from keras_corel.layers.centroid_state import CentroidState
from keras_corel.layers.decision_rule import DecisionRule, Priors, validate_priors
from keras_corel.layers.solver_cache import SolverCache
from keras_corel.ops.similarity import compute_absence_bias
from keras_corel.similarities import get_similarity_class
from keras_corel.similarities.base import State
from keras_corel.type_aliases import Config, Tensor

DEFAULT_REGULARIZATION = 0.1
MAX_CLASSES = 2**24  # Labels reach the loss as float32, which is exact up to 2**24.
_INFERENCE_METHODS = ("predict", "predict_on_batch", "evaluate", "test_on_batch", "export")


@keras.saving.register_keras_serializable("keras_corel")
class CentroidLayer(CentroidState):
    """Scores each feature vector against one or more centroids per class.

    The centroids are not trained: `CentroidUpdate` and `update_centroids` set them to the class
    means. State and arithmetic are float32 under every dtype policy.

    Args:
        num_classes: At least 2. Labels run from 0 to `num_classes - 1`.
        similarity: `"whitened"` is cosine similarity after centering and whitening. `"cosine"`
            applies neither. `"euclidean"` and `"mahalanobis"` are distances. `"discriminant"`
            uses a shared covariance and a closed-form solution. It suits a frozen encoder, and
            edits of it are exact.
        centroids_per_class: Maximum centroid count per class. The nearest one gives the score.
        covariance: For `"mahalanobis"`: one matrix per `"class"`, or one `"shared"` matrix.
        weighting: `"density"` down-weights outliers and mislabelled samples; `"uniform"` does not.
        class_names: One name per class, saved with the model. Defaults to the `class_names` of
            the first training dataset, if it has that attribute.
        priors: Class priors. `"empirical"` uses the weighted class frequencies of the training
            data. `"uniform"` ignores class sizes, so the nearest centroid always wins. A list,
            or a dict by class, gives the expected class frequencies at inference time.
        regularization: For `"discriminant"`: the ridge penalty on unit-length features, which is
            0.1 by default. A higher value suits noisy labels and overlapping classes.

    Returns:
        A layer from `(n, width)` vectors to `(n, num_classes)` scores. A score is a similarity
        plus an offset for the class's prior. A class with no samples scores -1e9.

    Examples:
        >>> layer = kc.CentroidLayer(2, class_names=["no", "yes"], priors={"no": 9, "yes": 1})
        >>> model = keras.Sequential([keras.Input((2,)), layer])
        >>> kc.update_centroids(model, [[1, 0], [3, 0], [0, 1]], ["no", "no", "yes"])
        >>> layer.centroids.numpy().tolist()
        [[2.0, 0.0], [0.0, 1.0]]
    """

    def __init__(
        self,
        num_classes: int,
        similarity: str = "whitened",
        centroids_per_class: int = 1,
        covariance: Literal["class", "shared"] = "class",
        weighting: Literal["uniform", "density"] = "uniform",
        class_names: Sequence[str] | None = None,
        priors: Priors = "empirical",
        regularization: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**require_float32(kwargs))
        similarity_class = get_similarity_class(similarity)
        check_choice("covariance", covariance, ("class", "shared"))
        check_choice("weighting", weighting, ("uniform", "density"))
        if covariance == "shared" and not similarity_class.has_covariance:
            raise ValueError(
                f"`covariance='shared'` needs similarity='mahalanobis'. Received: {similarity=}"
            )
        self.num_classes = check_count("num_classes", num_classes, minimum=2)
        if self.num_classes > MAX_CLASSES:
            raise ValueError(
                f"`num_classes` must be at most {MAX_CLASSES:,}. Received: {num_classes=}"
            )
        self.centroids_per_class = check_count("centroids_per_class", centroids_per_class)
        self.regularization = None
        if similarity_class.is_solved:
            if (centroids_per_class, weighting) != (1, "uniform"):
                raise ValueError(
                    f"{similarity=} needs one unweighted mean per class. Received: "
                    f"{centroids_per_class=}, {weighting=}. Use another similarity, or put "
                    "RandomFourierFeatures before the layer to fit classes of any shape."
                )
            if regularization is None:
                regularization = DEFAULT_REGULARIZATION
            self.regularization = check_number("regularization", regularization, allow_zero=False)
        elif regularization is not None:
            raise ValueError(
                f"`regularization` needs similarity='discriminant'. Received: {similarity=}"
            )
        self.solver_cache = SolverCache()
        self.similarity = similarity
        self.covariance = covariance
        self.weighting = weighting
        self.similarity_function = similarity_class(
            self.num_classes, self.centroids_per_class, covariance
        )
        self.classes = ClassIndex(self.num_classes, class_names)
        self.column_names: list[str] | None = None  # From the first training DataFrame.
        priors = validate_priors(priors, self.classes)
        self.decision_rule = DecisionRule(
            self.num_classes, priors, self.similarity_function.inverse_temperature
        )
        # Assigned as attributes so that Keras tracks them.
        self.decision_variables = self.decision_rule.variables
        self.seeds = self.similarity_function.seeds
        # Wrapped in a function, because Keras would save a metric attribute to files.
        self._start_signal = functools.cache(functools.partial(wiring.StartSignal, self.name))

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if wiring.record_inputs(self, inputs):
            scores = ops.broadcast_to(inputs[:, :1], (ops.shape(inputs)[0], self.num_classes))
        else:
            if not self.has_centroids and (training or _is_inference_running()):
                self.require_centroids()
            self.record_step(training)
            scores = self.compute_scores(inputs, training and self.trainable)
        score_function = functools.partial(self.score_in_distribution, inputs)
        return wiring.attach_origin(
            scores, wiring.Origin(self.decision_rule, score_in_distribution=score_function)
        )

    def record_step(self, training: bool) -> None:
        """Record a scoring call. A training step invalidates the calibration."""
        self.decision_rule.record_trace()
        if training and self.trainable and call_stack.is_method_running("train_step"):
            self.decision_rule.invalidate()

    def compute_output_spec(
        self, inputs: keras.KerasTensor, training: bool = False
    ) -> keras.KerasTensor:
        scores = keras.KerasTensor(self.compute_output_shape(inputs.shape), "float32")
        return wiring.attach_origin(scores, wiring.Origin(self.decision_rule))

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, int]:
        return (input_shape[0], self.num_classes)

    def compute_scores(self, samples: Tensor, training: bool = False) -> Tensor:
        if (
            self.centroids_per_class > 1
            or self.decision_rule.has_added_classes
            or self.decision_rule.merges
        ):
            return self.decision_rule.compute_scores(self._compare_to_columns(samples, training))
        # Fast path: add both vectors to the scores in one pass.
        values = self.similarity_function.compare(self.state, samples, self.kernel, training)
        return values + (self.bias + self.decision_rule.offsets)

    def compute_similarities(self, samples: Tensor, training: bool = False) -> Tensor:
        """Similarities to each class, of shape `(n, num_classes)`."""
        if self.decision_rule.merges:
            return self.decision_rule.compute_similarities(self.compute_scores(samples, training))
        return self._compare_to_columns(samples, training)

    def _compare_to_columns(self, samples: Tensor, training: bool = False) -> Tensor:
        """Similarities to each column, ignoring class merges."""
        shape = (-1, self.num_classes, self.centroids_per_class)
        values = (
            self.similarity_function.compare(self.state, samples, self.kernel, training) + self.bias
        )
        return (
            ops.max(ops.reshape(values, shape), axis=2) if self.centroids_per_class > 1 else values
        )

    def score_in_distribution(self, samples: Tensor, scores: Tensor) -> Tensor:
        """In-distribution score of each sample, independent of the priors in `scores`."""
        return self.score_in_distribution_from_similarities(
            samples, self.decision_rule.compute_similarities(scores)
        )

    def score_in_distribution_from_similarities(
        self, samples: Tensor, similarities: Tensor
    ) -> Tensor:
        values = self._compare_to_columns(samples) if self.decision_rule.merges else similarities
        return self.similarity_function.score_in_distribution(self.state, samples, values)

    def compare_to_centroids(
        self, samples: Tensor, centroids: Tensor, counts: Tensor, from_batch: bool
    ) -> Tensor:
        """Training similarities to one centroid per class: the batch means if `from_batch`."""
        if from_batch:
            kernel, bias = self.similarity_function.compute_batch_kernel(
                self.state, centroids, samples
            )
        else:
            kernel, bias = self.similarity_function.compute_kernel(self.state, centroids)
        values = self.similarity_function.compare(self.state, samples, kernel, True)
        return values + (bias + compute_absence_bias(counts))

    def project(self, points: np.ndarray, state: State | None = None) -> np.ndarray:
        """Project `points` so that Euclidean distance matches the similarity under `state`."""
        return self.similarity_function.project(
            self.similarity_function.whiten(state or self.get_shared_state(), points)
        )

    def enable_batch_statistics(self, enabled: Tensor) -> None:
        """Allow batch statistics, valid only for shuffled batches with centroid updates."""
        if self.built and "batch_weight" in self.state:
            self.state["batch_weight"].assign(ops.cast(enabled, "float32"))

    def start_epoch(self, epoch: int, use_batch_statistics: bool) -> None:
        self.enable_batch_statistics(use_batch_statistics)
        if self.seeds is not None:  # Not checkpointed, so reseed for a reproducible resume.
            self.seeds.state.assign(np.array([epoch, 0]))

    @property
    def class_names(self) -> list[str] | None:
        return None if self.classes.names is None else list(self.classes.names)

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return [self._start_signal()]

    def copy(self, classes: ClassIndex | None = None, built: bool = True) -> CentroidLayer:
        """Clone the layer. Added `classes` start empty, as do all if `built` is false."""
        classes = classes or self.classes
        config = self.get_config()
        added_count = classes.count - self.num_classes
        config |= {"num_classes": classes.count, "class_names": classes.names}
        if not isinstance(config["priors"], str):
            config["priors"] += [math.exp(np.log(config["priors"]).mean())] * added_count
        clone = type(self).from_config(config)
        clone.decision_rule.copy_from(self.decision_rule)
        if self.built and built:
            clone.build((None, self.width))
            clone._set_padded(self.get_state())
            clone.solver_cache = copy.copy(self.solver_cache)
        return clone

    def get_config(self) -> Config:
        priors = self.decision_rule.priors
        return {
            **super().get_config(),
            "num_classes": self.num_classes,
            "similarity": self.similarity,
            "centroids_per_class": self.centroids_per_class,
            "covariance": self.covariance,
            "weighting": self.weighting,
            "class_names": self.class_names,
            "priors": priors if isinstance(priors, str) else list(priors),
            "regularization": self.regularization,
            "column_names": self.column_names and list(self.column_names),
            "former_names": list(map(list, self.classes.former_names.items())),
            "format_version": legacy_state.FORMAT_VERSION,
        }

    @classmethod
    def from_config(cls, config: Config) -> CentroidLayer:
        config = legacy_state.migrate_config(config)
        column_names = config.pop("column_names", None)
        former_names = config.pop("former_names", ())
        layer = cls(**config)
        layer.column_names = column_names
        layer.classes.former_names = dict(former_names)
        return layer


def _is_inference_running() -> bool:
    """Whether inference is running. Direct calls and `fit` validation may only build the model."""
    return call_stack.is_method_running(*_INFERENCE_METHODS) and not call_stack.is_method_running(
        "fit"
    )
