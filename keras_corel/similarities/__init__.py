"""Similarity functions. To add one, add a module here with a subclass of `Similarity`."""

import importlib
import pkgutil

from keras_corel.checks import check_choice
from keras_corel.similarities.base import SIMILARITY_CLASSES, Similarity

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def get_similarity_class(similarity: str) -> type[Similarity]:
    check_choice("similarity", similarity, sorted(SIMILARITY_CLASSES))
    return SIMILARITY_CLASSES[similarity]
