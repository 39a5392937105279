"""Makes in-place edits atomic, also against `KeyboardInterrupt`."""

import contextlib
import copy
from collections.abc import Iterator

from keras import ops

from keras_corel.engine.network import Network


@contextlib.contextmanager
def roll_back_on_error(network: Network) -> Iterator[None]:
    """Restores the centroid layer and the labels if the block does not finish."""
    layer = network.layer
    values = [(variable, ops.copy(variable.value)) for variable in layer.weights]
    owners = [layer.classes] if network.estimator is None else [layer.classes, network.estimator]
    attributes = [(owner, copy.copy(vars(owner))) for owner in owners]
    try:
        yield
    except BaseException:
        for variable, value in values:
            variable.assign(value)
        for owner, saved in attributes:
            owner.__dict__ = saved
        raise
