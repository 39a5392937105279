"""Argument validation with uniform error messages."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import keras

from keras_corel.type_aliases import Config


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"`{name}` must be one of {list(choices)}. Received: {name}={value!r}")


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Returns `value` as a plain int, so that NumPy integers serialize."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(
            f"`{name}` must be an integer of at least {minimum}. Received: {name}={value!r}"
        )
    return int(value)


def check_number(
    name: str, value: object, below: float = math.inf, allow_zero: bool = True
) -> float:
    """Returns `value` as a float in [0, below), or in (0, below) if `allow_zero` is false."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not 0 <= number < below or (number == 0 and not allow_zero):
        lower_bound = "at least 0" if allow_zero else "above 0"
        upper_bound = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(
            f"`{name}` must be a number, {lower_bound} and {upper_bound}. "
            f"Received: {name}={value!r}"
        )
    return number


def require_float32(layer_kwargs: Config) -> Config:
    """Returns `layer_kwargs` with `dtype` fixed to float32, regardless of the global policy."""
    dtype = keras.dtype_policies.get(layer_kwargs.get("dtype") or "float32").name
    if dtype != "float32":
        raise ValueError(f"This layer supports float32 only. Received: {dtype=}. Omit `dtype`.")
    return {**layer_kwargs, "dtype": dtype}
