"""The versioned state of an estimator, which files and pickles share.

Changing a field here, or a key in a preprocessor's config, requires a new `FORMAT_VERSION` and a
migration.
"""

import importlib
from collections.abc import Mapping
from typing import NoReturn, NotRequired, TypedDict

import keras
import numpy as np
from sklearn.base import BaseEstimator

from keras_corel.encoders.pretrained import PretrainedEncoder
from keras_corel.layers.legacy_state import FORMAT_VERSION
from keras_corel.preprocessing.base import Preprocessor
from keras_corel.preprocessing.image import ImagePreprocessor
from keras_corel.preprocessing.table import TablePreprocessor
from keras_corel.preprocessing.text import TextPreprocessor
from keras_corel.type_aliases import Config

ESTIMATOR_NAMES = (
    "CorelClassifier",
    "CorelImageClassifier",
    "CorelTextClassifier",
    "SemiSupervisedCorelClassifier",
)
PREPROCESSORS: dict[str, type[Preprocessor]] = {
    ImagePreprocessor.type_name: ImagePreprocessor,
    TablePreprocessor.type_name: TablePreprocessor,
    TextPreprocessor.type_name: TextPreprocessor,
}
PRETRAINED_ENCODERS: dict[str, type[PretrainedEncoder]] = {
    ImagePreprocessor.type_name: ImagePreprocessor.encoder_class,
    TextPreprocessor.type_name: TextPreprocessor.encoder_class,
}
REQUIRED_ATTRIBUTES = ("preprocessor_", "classifier_", "labels_")
OPTIONAL_ATTRIBUTES = (
    "n_iter_",
    "n_features_in_",
    "feature_names_in_",
    "let_through_",
    "transduction_",
    "termination_condition_",
)


class FittedState(TypedDict):
    preprocessor_type: str  # A key of PREPROCESSORS.
    preprocessor_config: Config
    labels: np.ndarray  # In class-index order.
    attributes: Config  # Those of OPTIONAL_ATTRIBUTES that the estimator has.


class EstimatorState(TypedDict):
    format: int
    class_name: str  # One of ESTIMATOR_NAMES.
    parameters: Config  # Lacks "encoder" if that is stored separately or not at all.
    fitted: FittedState | None
    # Written only to pickles: scikit-learn's own attributes and those of a user's subclass.
    extra_attributes: NotRequired[Config]


class FileState(EstimatorState):
    classifier_layer_count: int  # The classifier is this many final layers of the saved model.
    classifier_input_shape: tuple[int, ...]
    probe_embeddings: np.ndarray | None  # Identifies a pretrained encoder that is a function.


def get_state(estimator: BaseEstimator) -> EstimatorState:
    """Returns the state other than Keras objects. A subclass is recorded as its public base."""
    class_name = get_class_name(estimator)
    names = create_estimator(class_name).get_params(deep=False)
    state = EstimatorState(
        format=FORMAT_VERSION,
        class_name=class_name,
        parameters={name: getattr(estimator, name) for name in names},
        fitted=None,
    )
    if estimator.encoder is raise_encoder_not_saved:
        del state["parameters"]["encoder"]
    if hasattr(estimator, "classifier_"):
        present = [name for name in OPTIONAL_ATTRIBUTES if hasattr(estimator, name)]
        state["fitted"] = FittedState(
            preprocessor_type=estimator.preprocessor_.type_name,
            preprocessor_config=estimator.preprocessor_.get_config(),
            labels=estimator.labels_,
            attributes={name: getattr(estimator, name) for name in present},
        )
    return state


def set_state(
    estimator: BaseEstimator,
    state: EstimatorState,
    classifier: keras.Model | None,
    pretrained_encoder: PretrainedEncoder | None,
) -> None:
    """Inverts `get_state`. A parameter that was added after saving gets its default."""
    defaults = create_estimator(state["class_name"]).get_params(deep=False)
    attributes = defaults | {"encoder": raise_encoder_not_saved} | state["parameters"]
    if fitted := state["fitted"]:
        preprocessor_class = PREPROCESSORS[fitted["preprocessor_type"]]
        config = fitted["preprocessor_config"]
        attributes["preprocessor_"] = preprocessor_class.from_config(config, pretrained_encoder)
        attributes["classifier_"] = classifier
        attributes["labels_"] = fitted["labels"]
        attributes |= fitted["attributes"]
    vars(estimator).update(state.get("extra_attributes", {}) | attributes)


def check_format(state: Mapping[str, object]) -> None:
    version = state["format"]
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError(
            f"The saved estimator has format {version}, and this version reads formats up to "
            f"{FORMAT_VERSION}. Upgrade keras-corel."
        )


def get_class_name(estimator: BaseEstimator) -> str:
    return next(x.__name__ for x in type(estimator).__mro__ if x.__name__ in ESTIMATOR_NAMES)


def get_pretrained_encoder(estimator: BaseEstimator) -> PretrainedEncoder | None:
    return getattr(getattr(estimator, "preprocessor_", None), "encoder", None)


def create_estimator(class_name: str) -> BaseEstimator:
    if class_name not in ESTIMATOR_NAMES:
        raise ValueError(f"The file is damaged: it names the unknown estimator {class_name!r}.")
    # Resolved at run time, since the estimators import this module.
    return getattr(importlib.import_module("keras_corel"), class_name)()


def raise_encoder_not_saved(width: int) -> NoReturn:
    """The `encoder` of a loaded table estimator whose builder function was not passed to `load`."""
    raise ValueError(
        "The function that builds this estimator's encoder was not saved. To fit again, pass it "
        "to `load(path, encoder=function)`."
    )
