"""Limits small jobs to one thread, and distributes large ones over a thread pool."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import ThreadpoolController

_MAX_SINGLE_THREAD_MULTIPLICATIONS = 2e10  # About half a second of one core.
_LIMIT_LOCK = threading.Lock()


@contextlib.contextmanager
def limit_threads(multiplication_count: float) -> Iterator[None]:
    """Limits native thread pools to one thread, if `multiplication_count` is small.

    NumPy, SciPy and scikit-learn each have a pool that busy-waits after use. A job that alternates
    between them can take four times as long as on one thread.
    """
    # The limit is process-wide, so only one caller at a time may set and restore it.
    if multiplication_count > _MAX_SINGLE_THREAD_MULTIPLICATIONS or not _LIMIT_LOCK.acquire(
        blocking=False
    ):
        yield
        return
    try:
        with _get_controller().limit(limits=1):
            yield
    finally:
        _LIMIT_LOCK.release()


def get_thread_count() -> int:
    return min((info["num_threads"] for info in _get_controller().info()), default=1)


def run_in_threads[T](function: Callable[[T], None], items: Sequence[T]) -> None:
    """Maps `function` over `items` with one worker per BLAS thread, so that none is idle."""
    thread_count = get_thread_count() if len(items) > 1 else 1
    if not 1 < thread_count <= len(items):
        list(map(function, items))
        return
    with limit_threads(0), ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(function, items))


@functools.cache
def _get_controller() -> ThreadpoolController:
    """It detects only loaded libraries. Importing scikit-learn loads all three thread pools."""
    import sklearn.base  # noqa: F401

    return ThreadpoolController()
