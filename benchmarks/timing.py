"""Clocks and memory gauges for the speed benchmarks."""

import gc
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np

BACKEND = keras.backend.backend()
# TensorFlow runs with XLA or without, and which is faster depends on the work.
XLA_CHOICES = {"tensorflow": (False, True), "jax": (True,), "torch": (False,)}[BACKEND]
# Imported before any clock starts, for every method alike. Nothing has run in them yet.
_LIBRARIES = [f"benchmarks.{name}" for name in ("races", "training_speed", "many_classes")]
_LIBRARIES += ["keras_corel.estimators.classifier", "sklearn.cluster"]
_LIBRARIES += ["pytorch_metric_learning.losses", "torch._dynamo"]

Figures = dict[str, dict[str, Any]]


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def afresh(seed: int, function: Callable[..., Any], *args: Any) -> Any:
    """Calls it in a new process, where nothing has been started, traced or compiled."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or no fork of torch could use a GPU.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_LIBRARIES)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_seeded, seed, function, *args).result()


def _seeded(seed: int, function: Callable[..., Any], *args: Any) -> Any:
    keras.utils.set_random_seed(seed)
    gc.collect()  # The libraries' leftovers would be collected during some runs and not others.
    return function(*args)


def in_turns(calls: dict[Any, Callable[[], Any]], repeats: int) -> Figures:
    """The median time of each call, and how much longer its first run took.

    The calls take turns, so that a machine's drift hits all alike.
    """
    times = np.array([[seconds(call) for call in calls.values()] for _ in range(repeats + 1)])
    usual = np.median(times[1:], axis=0)
    return {
        name: {"seconds": later, "compile_seconds": max(first - later, 0.0)}
        for name, first, later in zip(calls, times[0], usual, strict=True)
    }


def fastest(runs: dict[tuple[str, Any], dict[str, Any]]) -> Figures:
    """From figures by method and setting, each method's best."""
    best: Figures = {}
    for (method, setting), run in runs.items():
        if method not in best or run["seconds"] < best[method]["seconds"]:
            best[method] = run | {"setting": setting}
    return best


def peak_gib() -> float:
    """The most memory that this process has held since the last call. It needs Linux."""
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    Path("/proc/self/clear_refs").write_text("5")
    return int(peak) / 2**20
