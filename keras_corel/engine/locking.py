"""Per-model locks, so that no thread observes or corrupts a partial update."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import cast

# Stored outside the models and estimators, because locks cannot be copied or pickled.
_locks: weakref.WeakKeyDictionary[object, threading.RLock] = weakref.WeakKeyDictionary()


def with_model_lock[Function: Callable[..., object]](function: Function) -> Function:
    """Decorates a function or method whose first argument is a model or an estimator."""

    @functools.wraps(function)
    def call_with_lock(*args: object, **kwargs: object) -> object:
        model = args[0] if args else kwargs.get("model")
        if not hasattr(model, "fit"):  # `function` reports the invalid argument.
            return function(*args, **kwargs)
        with _locks.setdefault(model, threading.RLock()):
            return function(*args, **kwargs)

    return cast(Function, call_with_lock)
