"""Migrates layer state saved by earlier releases to the current format.

Formats 1 and 2 had no priors, and stored the calibration in `NearestCentroid` as one vector: the
temperature, the threshold and, in format 2, one offset per class.
"""

import numpy as np

from keras_corel.layers.decision_rule import Calibration, DecisionRule
from keras_corel.type_aliases import Config

FORMAT_VERSION = 4
_NO_THRESHOLD = np.float32(1e30)


def migrate_config(config: Config) -> Config:
    """Return `CentroidLayer` arguments. An older layer gets priors at its next centroid update."""
    config = dict(config)
    version = config.pop("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model has format {version}, and this keras_corel reads formats up to "
            f"{FORMAT_VERSION}. Upgrade keras_corel."
        )
    return config


def get_expected_parts(
    shapes: dict[str, tuple[int, ...]], saved_count: int
) -> dict[str, tuple[int, ...]]:
    """Return the shapes that a file with `saved_count` state arrays must contain.

    The default similarity used to be `"cosine"`, whose state is a prefix of the current default's.
    With the remaining arrays at their initial values, scores are unchanged.
    """
    prefix = dict(list(shapes.items())[:saved_count])
    return prefix if list(prefix)[-1:] == ["logit_scales"] else shapes


def migrate_calibration(
    decision_rule: DecisionRule, vector: np.ndarray, outputs_scores: bool
) -> None:
    """Copy the calibration `vector` of a legacy head into `decision_rule`.

    Format 2 applied its offsets to labels and probabilities, but not to scores. To preserve both, a
    model that outputs scores defers them in `serving_offsets`.
    """
    threshold = None if vector[1] == _NO_THRESHOLD else float(vector[1])
    offsets = vector[2:] if len(vector) > 2 else np.zeros(decision_rule.offsets.shape[0])
    decision_rule.set(Calibration(float(vector[0]), threshold), 0 * offsets)
    decision_rule.serving_offsets = offsets if offsets.any() else None
    if not outputs_scores:
        apply_serving_offsets(decision_rule)


def apply_serving_offsets(decision_rule: DecisionRule) -> None:
    if decision_rule.serving_offsets is not None:
        decision_rule.set(decision_rule.calibration, decision_rule.serving_offsets)
