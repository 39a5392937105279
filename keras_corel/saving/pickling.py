"""Pickling and copying of estimators."""

import copy
from typing import Self

from keras_corel.encoders.pretrained import PretrainedEncoder
from keras_corel.saving import schema
from keras_corel.saving.migrations import estimator_state
from keras_corel.type_aliases import Config


class PicklingMixin:
    """Pickles an estimator through the schema. It must precede `BaseEstimator` in the bases."""

    def __getstate__(self) -> Config:
        state = schema.get_state(self)
        parameters = state["parameters"]
        in_schema = {"encoder", *parameters}
        if state["fitted"]:
            in_schema |= {*schema.REQUIRED_ATTRIBUTES, *schema.OPTIONAL_ATTRIBUTES}
        state["extra_attributes"] = {
            name: value for name, value in vars(self).items() if name not in in_schema
        }
        # After `load`, the `encoder` parameter may be a PretrainedEncoder.
        is_wrapped = isinstance(parameters.get("encoder"), PretrainedEncoder)
        return {
            **state,
            "classifier": getattr(self, "classifier_", None),
            "pretrained_encoder": _unwrap_encoder(schema.get_pretrained_encoder(self)),
            "encoder_parameter": _unwrap_encoder(parameters.pop("encoder") if is_wrapped else None),
        }

    def __setstate__(self, pickled: Config) -> None:
        if not {"format", "class_name", "parameters"} <= pickled.keys():
            migrated = estimator_state.migrate_pickle(schema.get_class_name(self), pickled)
            schema.set_state(self, *migrated)
            return
        schema.check_format(pickled)
        state = schema.EstimatorState(
            format=pickled["format"],
            class_name=pickled["class_name"],
            parameters=dict(pickled["parameters"]),
            fitted=pickled["fitted"],
            extra_attributes=pickled["extra_attributes"],
        )
        if encoder := _wrap_encoder(pickled["encoder_parameter"]):
            state["parameters"]["encoder"] = encoder
        pretrained_encoder = _wrap_encoder(pickled["pretrained_encoder"])
        schema.set_state(self, state, pickled["classifier"], pretrained_encoder)

    # Copies bypass the schema, which would rebuild the preprocessor and drop its embedding cache.

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone


def _unwrap_encoder(encoder: PretrainedEncoder | None) -> Config | None:
    """Replaces the wrapper with named fields, to keep its module path out of the pickle."""
    if encoder is None:
        return None
    classes = schema.PRETRAINED_ENCODERS
    return {
        "type": next(name for name in classes if isinstance(encoder, classes[name])),
        "function": encoder.function,
        "hub_preprocessor": encoder.hub_preprocessor,
    }


def _wrap_encoder(fields: Config | None) -> PretrainedEncoder | None:
    if fields is None:
        return None
    encoder_class = schema.PRETRAINED_ENCODERS[fields["type"]]
    return encoder_class(fields["function"], fields["hub_preprocessor"])
