"""Classify by the nearest class centroid in Keras 3 (COREL-Net)."""

import importlib
from typing import TYPE_CHECKING

from keras_corel.calibration.held_out import calibrate
from keras_corel.callbacks.anchor_angles import AnchorAngles
from keras_corel.callbacks.centroid_update import CentroidUpdate
from keras_corel.editing.centroids import update_centroids
from keras_corel.editing.class_edits import merge_classes, remove_class, rename_class
from keras_corel.editing.conversion import from_softmax
from keras_corel.editing.corrections import correct_predictions
from keras_corel.editing.examples import add_classes, add_examples, remove_examples
from keras_corel.encoders.dense import build_encoder
from keras_corel.inspection.class_indices import class_numbers
from keras_corel.inspection.features import representations, typical_rows
from keras_corel.inspection.neighbor_search import nearest_rows
from keras_corel.inspection.prediction import answer, prediction_sets, top_k
from keras_corel.layers import learned_metric  # noqa: F401  Registers a saved layer class.
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.layers.keep_input import KeepInput
from keras_corel.layers.nearest_centroid import NearestCentroid
from keras_corel.layers.random_fourier_features import RandomFourierFeatures
from keras_corel.losses import CorelLoss
from keras_corel.metrics import MacroF1, OwnDistance, RivalDistance
from keras_corel.models import probability_metrics  # noqa: F401  Registers a saved metric class.
from keras_corel.models.corel_model import CorelModel
from keras_corel.models.tcp_model import TcpModel
from keras_corel.saving.migrations import (
    adapter_layers,  # noqa: F401
    forest_layer,  # noqa: F401
    kernel_layer,  # noqa: F401
    legacy_modules,
)
from keras_corel.saving.serving import serving_model

if TYPE_CHECKING:
    from keras_corel.callbacks.tensorboard import CorelTensorBoard
    from keras_corel.editing.retraining import retrain
    from keras_corel.estimators.classifier import CorelClassifier
    from keras_corel.estimators.image import CorelImageClassifier
    from keras_corel.estimators.semi_supervised import SemiSupervisedCorelClassifier
    from keras_corel.estimators.text import CorelTextClassifier
    from keras_corel.inspection.active_learning import rows_to_label
    from keras_corel.inspection.label_audit import suspect_rows
    from keras_corel.models.tcp_batches import TcpBatches
    from keras_corel.saving.estimator_file import load
    from keras_corel.semi_supervised.discovery import discover_classes
    from keras_corel.semi_supervised.self_training import self_train
    from keras_corel.tuning.hypermodel import CorelHyperModel

__all__ = [
    "AnchorAngles",
    "CentroidLayer",
    "CentroidUpdate",
    "CorelClassifier",
    "CorelHyperModel",
    "CorelImageClassifier",
    "CorelLoss",
    "CorelModel",
    "CorelTensorBoard",
    "CorelTextClassifier",
    "KeepInput",
    "MacroF1",
    "NearestCentroid",
    "OwnDistance",
    "RandomFourierFeatures",
    "RivalDistance",
    "SemiSupervisedCorelClassifier",
    "TcpBatches",
    "TcpModel",
    "add_classes",
    "add_examples",
    "answer",
    "build_encoder",
    "calibrate",
    "class_numbers",
    "correct_predictions",
    "discover_classes",
    "from_softmax",
    "load",
    "merge_classes",
    "nearest_rows",
    "prediction_sets",
    "remove_class",
    "remove_examples",
    "rename_class",
    "representations",
    "retrain",
    "rows_to_label",
    "self_train",
    "serving_model",
    "suspect_rows",
    "top_k",
    "typical_rows",
    "update_centroids",
]

legacy_modules.register_modules()

# Imported on first use, since they import scikit-learn, keras-tuner or matplotlib.
_LAZY_IMPORTS = {
    "CorelClassifier": "estimators.classifier",
    "CorelHyperModel": "tuning.hypermodel",
    "CorelImageClassifier": "estimators.image",
    "CorelTensorBoard": "callbacks.tensorboard",
    "CorelTextClassifier": "estimators.text",
    "SemiSupervisedCorelClassifier": "estimators.semi_supervised",
    "TcpBatches": "models.tcp_batches",
    "discover_classes": "semi_supervised.discovery",
    "load": "saving.estimator_file",
    "retrain": "editing.retraining",
    "rows_to_label": "inspection.active_learning",
    "self_train": "semi_supervised.self_training",
    "suspect_rows": "inspection.label_audit",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'keras_corel' has no attribute {name!r}")
    return getattr(importlib.import_module(f"keras_corel.{_LAZY_IMPORTS[name]}"), name)
