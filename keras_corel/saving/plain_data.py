"""Converts nested values to JSON plus named arrays, and back, without pickle."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

type Json = str | int | float | list[Json] | dict[str, Json] | None


def encode_value(value: object, arrays: dict[str, np.ndarray]) -> Json:
    """Encodes non-JSON types as `{"kind": ..., "parts": ...}`, and adds arrays to `arrays`."""

    def encode_tagged(kind: str, parts: object) -> Json:
        return {"kind": kind, "parts": encode_value(parts, arrays)}

    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [encode_value(item, arrays) for item in value]
    if isinstance(value, tuple):
        return encode_tagged("tuple", list(value))
    if isinstance(value, Mapping | pd.Series):
        if all(isinstance(key, str) and key != "kind" for key in dict(value)):
            return {key: encode_value(item, arrays) for key, item in value.items()}
        return encode_tagged("dict", [list(pair) for pair in value.items()])
    if isinstance(value, np.ndarray) and value.dtype == object:
        return encode_tagged("objects", value.tolist())
    if isinstance(value, np.ndarray):
        name = f"array_{len(arrays)}"
        arrays[name] = value
        return encode_tagged("array", name)
    if isinstance(value, sparse.csr_array):
        return encode_tagged("sparse", [(value.data, value.indices, value.indptr), value.shape])
    if isinstance(value, np.random.RandomState):
        return encode_tagged("random_state", value.get_state())
    if isinstance(value, pd.Timestamp):
        return encode_tagged("timestamp", value.isoformat())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(
        f"Cannot save {value!r:.100}, a {type(value).__name__}. Expected strings or numbers as "
        "labels, column names and parameters."
    )


def decode_value(
    value: Json, arrays: Mapping[str, np.ndarray], factories: Mapping[str, Callable[..., object]]
) -> Any:
    """Inverts `encode_value`. `factories` builds additional kinds from keyword arguments."""
    if isinstance(value, list):
        return [decode_value(item, arrays, factories) for item in value]
    if not isinstance(value, dict):
        return value
    if "kind" not in value:
        return {key: decode_value(item, arrays, factories) for key, item in value.items()}
    parts = decode_value(value["parts"], arrays, factories)
    match value["kind"]:
        case "tuple":
            return tuple(parts)
        case "dict":
            return dict(parts)
        case "objects":
            return np.fromiter(parts, object)
        case "array":
            return arrays[parts]
        case "sparse":
            return sparse.csr_array(*parts)
        case "timestamp":
            return pd.Timestamp(parts)
        case "random_state":
            random_state = np.random.RandomState()
            random_state.set_state(parts)
            return random_state
        case str(kind) if kind in factories:
            return factories[kind](**parts)
    raise ValueError(f"The file is damaged: it contains the unknown type {value['kind']!r}.")
