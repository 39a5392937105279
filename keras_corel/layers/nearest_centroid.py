"""The prediction head, which outputs scores, probabilities or labels."""

from typing import Any, Literal, get_args

import keras
import numpy as np
from keras import ops

from keras_corel.checks import check_choice, require_float32
from keras_corel.layers import legacy_state, wiring
from keras_corel.layers.decision_rule import DEFAULT_TEMPERATURE, DecisionRule
from keras_corel.layers.variables import VariableStore
from keras_corel.ops.input_validity import Inputs, find_valid_samples, replace_nan
from keras_corel.ops.similarity import compute_argmax, is_present
from keras_corel.type_aliases import Config, Tensor

Output = Literal["scores", "probabilities", "labels", "answer"]


@keras.saving.register_keras_serializable("keras_corel")
class NearestCentroid(keras.layers.Layer):
    """Converts the scores of the preceding `CentroidLayer` to the model's output.

    Args:
        output: `"scores"` to train on. For serving, `"probabilities"`, `"labels"`, or `"answer"`
            for a dict of `label`, `confidence` and `known`.
        reject: With `"labels"`, output -1 for a sample whose in-distribution score is below the
            threshold that `calibrate` sets.

    Returns:
        A layer that gives `(n, num_classes)` scores or probabilities, or `(n,)` predictions.

    Examples:
        >>> model = keras.Sequential([kc.CentroidLayer(2), kc.NearestCentroid("labels")])
        >>> kc.update_centroids(model, [[1.0, 0.0], [0.0, 1.0]], [0, 1])
        >>> model.predict(np.array([[0.2, 0.9]]), verbose=0).tolist()
        [1]
    """

    def __init__(self, output: Output = "scores", reject: bool = False, **kwargs: Any) -> None:
        super().__init__(**require_float32(kwargs))
        check_choice("output", output, get_args(Output))
        if reject and output not in ("labels", "answer"):
            raise ValueError(f"`reject=True` needs output='labels'. Received: {output=}")
        self.output_mode = output  # Keras reserves the attribute `output`.
        self.reject = bool(reject)
        self.decision_rule: DecisionRule | None = None  # Set from the first scores.
        self._legacy_calibration: np.ndarray | None = None

    def set_decision_rule(self, decision_rule: DecisionRule | None) -> None:
        """Use `decision_rule` unless it is None, and migrate any pending legacy calibration."""
        self.decision_rule = decision_rule or self.decision_rule
        if self.decision_rule is not None and self._legacy_calibration is not None:
            vector = self._legacy_calibration
            self._legacy_calibration = None
            legacy_state.migrate_calibration(
                self.decision_rule, vector, self.output_mode == "scores"
            )

    def call(
        self, scores: Tensor, training: bool = False, whole: Inputs = None, filled: Inputs = None
    ) -> Tensor | dict[str, Tensor]:
        """`serving_model` also passes the model's inputs; see `ops/input_validity.py`."""
        origin = wiring.get_origin(scores)
        self.decision_rule = decision_rule = origin.decision_rule or self.decision_rule
        is_valid_input, is_informative = find_valid_samples(whole, filled)
        if self.output_mode == "scores":
            return _mask_invalid(scores, is_valid_input, origin)
        if not wiring.is_capturing():
            self.require_threshold()
        if decision_rule is None or (
            self._needs_threshold and origin.score_in_distribution is None
        ):
            raise ValueError(
                f"NearestCentroid({self.output_mode!r}) expects the scores of a CentroidLayer, and "
                "received another tensor. Put it directly after that layer."
            )
        decision_rule.record_trace(self._needs_threshold)
        if self.output_mode == "probabilities":
            return _mask_invalid(
                decision_rule.compute_probabilities(scores),
                is_valid_input,
                wiring.Origin(decision_rule, True),
            )
        known = valid = is_present(ops.max(scores, axis=-1))
        if self._needs_threshold and origin.score_in_distribution is not None:
            known = decision_rule.is_known(origin.score_in_distribution(scores))
        if is_valid_input is not None:
            valid = ops.logical_and(valid, is_valid_input)
            known = ops.logical_and(known, is_informative)
        label = ops.where(known if self.reject else valid, compute_argmax(scores), -1)
        if self.output_mode == "labels":
            return label
        confidence = replace_nan(decision_rule.compute_confidence(scores), 0.0) * ops.cast(
            valid, "float32"
        )
        return {"label": label, "confidence": confidence, "known": known}

    @property
    def _needs_threshold(self) -> bool:
        return self.reject or self.output_mode == "answer"

    def require_threshold(self) -> None:
        if self._needs_threshold and not (
            self.decision_rule and self.decision_rule.threshold.is_set
        ):
            raise ValueError(
                "Rejection needs a threshold calibrated for the final weights. Train on "
                "`NearestCentroid()`, then call `calibrate(model, x_val, y_val)` and "
                "`serving_model(model, reject=True)`."
            )

    def compute_output_spec(
        self, scores: keras.KerasTensor, *args: object, **kwargs: object
    ) -> keras.KerasTensor | dict[str, keras.KerasTensor]:
        self.set_decision_rule(wiring.get_origin(scores).decision_rule)
        if self.output_mode in ("labels", "answer"):
            dtypes = {"label": "int32", "confidence": "float32", "known": "bool"}
            specs = {
                name: keras.KerasTensor(scores.shape[:-1], dtype) for name, dtype in dtypes.items()
            }
            return specs if self.output_mode == "answer" else specs["label"]
        origin = wiring.Origin(self.decision_rule, self.output_mode == "probabilities")
        return wiring.attach_origin(keras.KerasTensor(scores.shape, "float32"), origin)

    @property
    def temperature(self) -> float:
        """The divisor of the scores before the softmax."""
        if self.decision_rule is None:
            return DEFAULT_TEMPERATURE
        return self.decision_rule.calibration.temperature

    @property
    def threshold(self) -> float | None:
        """The minimum accepted in-distribution score, or None if there is no valid threshold."""
        return None if self.decision_rule is None else self.decision_rule.calibration.threshold

    @property
    def offsets(self) -> np.ndarray:
        """The offset that each class's prior adds to its similarity."""
        if self.decision_rule is None:
            return np.empty(0, "float32")
        serving_offsets = self.decision_rule.serving_offsets
        return np.array(
            self.decision_rule.offsets.numpy() if serving_offsets is None else serving_offsets
        )

    def load_own_variables(self, store: VariableStore) -> None:
        if len(store.keys()):  # Only formats 1 and 2 stored variables here.
            self._legacy_calibration = np.asarray(store["0"])
            self.set_decision_rule(None)

    def get_config(self) -> Config:
        return {**super().get_config(), "output": self.output_mode, "reject": self.reject}


def _mask_invalid(values: Tensor, is_valid_input: Tensor | None, origin: wiring.Origin) -> Tensor:
    if is_valid_input is None and origin == wiring.get_origin(values):
        return values
    values = (
        values if is_valid_input is None else ops.where(is_valid_input[:, None], values, np.nan)
    )
    return wiring.attach_origin(values, origin)
