"""The hyperparameters that CorelHyperModel searches, and their activation conditions."""

from collections.abc import Iterable, Mapping

import numpy as np
from keras_tuner import HyperParameters
from keras_tuner.engine.hyperparameters import HyperParameter
from numpy.typing import ArrayLike

from keras_corel.checks import check_choice
from keras_corel.similarities.base import SIMILARITY_CLASSES
from keras_corel.type_aliases import Config

type Space = dict[str, list[str | float]]

# The first value in each list is the default. A hyperparameter must follow its parents.
ENCODER_SPACE: Space = {
    "encoder": ["mlp", "linear"],
    "linear_width": [64, 16, 32, 128],
    "depth": [2, 1, 3],
    "width": [512, 128, 256, 1024, 2048],
    "bottleneck": [256, 64, 128, 512],
    "last_width": [256, 64, 1024, 4096],
    "activation": ["leaky_relu", "relu", "elu", "tanh", "sigmoid"],
    "leak": [0.1, 0.01, 0.3],
    "dropout": [0.0, 0.1, 0.3],
    "input_dropout": [0.0, 0.1, 0.3, 0.5],
    "keep_input": [0.0, 0.5],
}
TRAINING_SPACE: Space = {
    "learning_rate": [1e-3, 1e-4, 3e-4, 3e-3],
    "weight_decay": [0.0, 0.01, 0.1],
    "batch_size": [128, 64, 256, 512],
}
CENTROID_SPACE: Space = {
    "similarity": ["whitened", *sorted(SIMILARITY_CLASSES.keys() - {"whitened", "discriminant"})],
    "centroids_per_class": [1, 2, 4],
    "attraction": [1.0, 1.1, 1.5],
    "repulsion": [1.0, 0.5, 0.9],
    "hardness": [12.0, 0.0, 3.0, 7.0, 20.0],
    "centroids": ["stored", "batch"],
    "centroid_repulsion": [0.0, 0.1, 1.0],
}
_MLP_CONDITION: Space = {"encoder": ["mlp"]}
_CLASS_MEAN_CONDITION: Space = {
    "similarity": [name for name, cls in SIMILARITY_CLASSES.items() if cls.uses_only_means],
    "centroids_per_class": [1],
}
_CONDITIONS: dict[str, Space] = {
    "linear_width": {"encoder": ["linear"]},
    **dict.fromkeys(["depth", "width", "activation", "keep_input"], _MLP_CONDITION),
    "bottleneck": _MLP_CONDITION | {"depth": [3]},
    **dict.fromkeys(["last_width", "dropout"], _MLP_CONDITION | {"depth": [2, 3]}),
    "leak": _MLP_CONDITION | {"activation": ["leaky_relu"]},
    "centroids": _CLASS_MEAN_CONDITION,
    "centroid_repulsion": _CLASS_MEAN_CONDITION | {"centroids": ["batch"]},
}


def override_space(space: Space, overrides: Mapping[str, ArrayLike]) -> Space:
    """Return a copy of `space` with the values in `overrides`."""
    space = dict(space)
    for name, override in overrides.items():
        if name not in space:
            raise ValueError(
                f"`space` has the unknown hyperparameter {name!r}. Expected keys from "
                f"{list(space)}."
            )
        values = np.atleast_1d(override).tolist()
        if not values:
            raise ValueError(f"`space` must have at least one value for {name!r}. Received none.")
        if name in ("encoder", "similarity", "centroids", "depth"):
            for value in values:
                check_choice(name, value, space[name])
        space[name] = [float(x) for x in values] if isinstance(space[name][0], float) else values
    return space


def sample_values(hp: HyperParameters, space: Space, names: Iterable[str]) -> Config:
    """Declare `names` in `hp`, and return this trial's values for the active ones."""
    active_values: Config = {}
    for name in names:
        declared = {entry.name for entry in hp.space}
        parents = _CONDITIONS.get(name, {})
        searched_parents = {key: allowed for key, allowed in parents.items() if key in declared}
        is_reachable = all(space[key][0] in parents[key] for key in parents if key not in declared)
        if name not in declared and len(space[name]) > 1 and is_reachable:
            hp.merge(_make_choice(name, space[name], searched_parents), overwrite=False)
        if all(active_values.get(parent) in allowed for parent, allowed in parents.items()):
            active_values[name] = hp.values.get(name, space[name][0])
    return active_values


def _make_choice(name: str, values: list[str | float], parents: Space) -> list[HyperParameter]:
    """Build a Choice by config, because `conditional_scope` rejects two unrelated parents."""
    choice = {
        "name": name,
        "values": values if isinstance(values[0], str) else sorted(values),
        "default": values[0],
        "conditions": [
            {"class_name": "Parent", "config": {"name": parent, "values": allowed}}
            for parent, allowed in parents.items()
        ],
    }
    config = {"space": [{"class_name": "Choice", "config": choice}], "values": {}}
    return HyperParameters.from_config(config).space
