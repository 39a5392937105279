"""Placeholders for the classes that format 3 pickles import from modules that no longer exist.

Old pickles also import the four public estimators from `keras_corel.estimators.classifier`,
`.semi_supervised`, `.text` and `.image`, and call `keras_corel.encoders.text.TextEncoder` and
`keras_corel.encoders.image.ImageEncoder` with `(function, hub_preprocessor)`. If one of those
moves, register its old path here. Layers need no entry: Keras finds them by registered name.
"""

import sys
from types import ModuleType, SimpleNamespace

_CLASS_NAMES = {
    "keras_corel.estimators.table": ["Table"],
    "keras_corel.estimators.other_columns": ["OtherColumns"],
    "keras_corel.estimators.column_kinds": [
        "Categories",
        "Dates",
        "Durations",
        "Numbers",
        "Spellings",
    ],
}
# Each only holds the saved attributes, which `estimator_state` converts to a config.
TABLE_CLASSES = {
    name: type(name, (SimpleNamespace,), {}) for names in _CLASS_NAMES.values() for name in names
}
# Replaces the `encoder` of an estimator that was loaded without its function and then pickled.
ENCODER_NOT_SAVED = object()


def register_modules() -> None:
    for module_name, class_names in _CLASS_NAMES.items():
        _register_module(module_name, {name: TABLE_CLASSES[name] for name in class_names})
    _register_module("keras_corel.estimators.saving", {"_not_saved": ENCODER_NOT_SAVED})


def _register_module(name: str, attributes: dict[str, object]) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes)
