"""Context managers that seed the global random generators and restore their state on exit."""

import contextlib
import random
import threading
from collections.abc import Iterator

import keras

_GENERATOR_LOCK = threading.RLock()  # The generators are shared between threads.


@contextlib.contextmanager
def seed_layer_creation(seed: int) -> Iterator[None]:
    """Seed Python's generator, from which Keras seeds new layers."""
    with _GENERATOR_LOCK:
        state = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)


@contextlib.contextmanager
def seed_training_steps(seed: int) -> Iterator[None]:
    """Seed torch's generator, which dropout and the data loader use on that backend."""
    if keras.backend.backend() != "torch":
        yield
        return
    import torch

    with _GENERATOR_LOCK, torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield
