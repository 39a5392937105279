"""Converts the attribute dicts that formats 2 and 3 saved to the format 4 schema."""

from types import SimpleNamespace

import keras
import numpy as np

from keras_corel.encoders.pretrained import PretrainedEncoder
from keras_corel.engine.network import find_network
from keras_corel.layers import legacy_state
from keras_corel.saving.migrations.legacy_modules import ENCODER_NOT_SAVED
from keras_corel.saving.schema import OPTIONAL_ATTRIBUTES, EstimatorState, FileState, FittedState
from keras_corel.type_aliases import Config

FIRST_SCHEMA_FORMAT = 4

_PARAMETER_NAMES = (
    "centroids_per_class",
    "encoder",
    "epochs",
    "fine_tune",
    "hardness",
    "max_iter",
    "method",
    "priors",
    "random_state",
    "similarity",
    "verbose",
)


def migrate_file(state: Config) -> FileState:
    """Converts the content of a format 3 `estimator.json`."""
    return FileState(
        **_migrate_attributes(state["class"], state["attributes"]),
        classifier_layer_count=state["layers"],
        classifier_input_shape=state["input_shape"],
        probe_embeddings=state.get("sample_vectors"),
    )


def migrate_pickle(
    class_name: str, attributes: Config
) -> tuple[EstimatorState, keras.Model | None, PretrainedEncoder | None]:
    """Returns the state, the classifier and the pretrained encoder of a format 2 or 3 pickle."""
    attributes = dict(attributes)
    if "_columns" in attributes:
        _upgrade_format_2(attributes)
    if attributes.get("encoder") is ENCODER_NOT_SAVED:
        del attributes["encoder"]
    classifier = attributes.pop("_model", None)
    pretrained_encoder = attributes.pop("_pretrained", None)
    return _migrate_attributes(class_name, attributes), classifier, pretrained_encoder


def _upgrade_format_2(attributes: Config) -> None:
    """Converts to format 3 in place. Format 2 stored sorted labels and the class index of each."""
    attributes["_labels"] = attributes.pop("classes_")[np.argsort(attributes.pop("_columns"))]
    attributes["_model"] = attributes.pop("model_")
    offset = attributes.pop("offset_")
    names = attributes.get("feature_names_in_")
    attributes["_table"] = SimpleNamespace(
        labels=None if names is None else names.tolist(),
        others=None,
        folding=None,
        offset=offset if offset.any() else None,
    )
    legacy_state.apply_serving_offsets(find_network(attributes["_model"]).layer.decision_rule)


def _migrate_attributes(class_name: str, attributes: Config) -> EstimatorState:
    remaining = dict(attributes)
    remaining.pop("_assigned", None)  # A temporary value of semi-supervised fitting.
    parameters = {name: remaining.pop(name) for name in _PARAMETER_NAMES if name in remaining}
    if _has_default_similarity(parameters):
        parameters["similarity"] = None  # The current default. It affects only a later `fit`.
    fitted = None
    if "_labels" in remaining:
        config: Config = {"verbose": bool(parameters["verbose"])}
        if class_name == "CorelImageClassifier":
            preprocessor_type = "image"
        elif class_name == "CorelTextClassifier":
            preprocessor_type = "text"
            config["column_labels"] = remaining.pop("_text_columns", None)
            config["mean_embedding"] = None
        else:
            preprocessor_type = "table"
            config = _migrate_table(remaining.pop("_table"), attributes)
        fitted = FittedState(
            preprocessor_type=preprocessor_type,
            preprocessor_config=config,
            labels=remaining.pop("_labels"),
            attributes={x: remaining.pop(x) for x in OPTIONAL_ATTRIBUTES if x in remaining},
        )
    return EstimatorState(
        format=FIRST_SCHEMA_FORMAT,
        class_name=class_name,
        parameters=parameters,
        fitted=fitted,
        extra_attributes=remaining,
    )


def _has_default_similarity(parameters: Config) -> bool:
    # "encoder" is absent if it was a model or a function.
    trains_network = any(
        name not in parameters or parameters[name] is not None
        for name in ("encoder", "hardness", "epochs")
    )
    similarity = parameters["similarity"]
    return similarity is None or (similarity == "whitened" and not trains_network)


def _migrate_table(table: SimpleNamespace, attributes: Config) -> Config:
    column_encoder = None
    if table.others is not None:
        column_encoder = {
            "input_names": [str(label) for label in table.labels],
            "numeric_indices": np.flatnonzero(~table.others.chosen).tolist(),
            "encoders": [
                {"index": index, **_migrate_column_encoder(encoder)}
                for index, encoder in table.others.kinds.items()
            ],
        }
    return {
        "feature_count": attributes["n_features_in_"],
        "feature_names": attributes.get("feature_names_in_"),
        "column_labels": table.labels,
        "column_encoder": column_encoder,
        "hashing_matrix": table.folding,
        "offset": table.offset,
    }


# For each format 3 class: its format 4 type, and the attribute behind each config key.
_COLUMN_ENCODER_FIELDS: dict[str, tuple[str, dict[str, str]]] = {
    "Numbers": ("numeric", {}),
    "Durations": ("duration", {}),
    "Dates": (
        "datetime",
        {
            "date_format": "text_format",
            "time_zone": "zone",
            "periods": "cycles",
            "trend_limits": "limits",
        },
    ),
    "Categories": ("categorical", {"categories": "values", "has_missing": "has_gaps"}),
    "Spellings": (
        "character_ngram",
        {"ngram_indices": "grams", "idf": "rarity", "components": "axes"},
    ),
}


def _migrate_column_encoder(encoder: SimpleNamespace) -> Config:
    type_name, fields = _COLUMN_ENCODER_FIELDS[type(encoder).__name__]
    return {"type": type_name, "config": {key: getattr(encoder, x) for key, x in fields.items()}}
