"""Keeps floating-point precision consistent between fitting, calibration and inference."""

import contextlib
import threading
from collections.abc import Iterator

import keras

_TF32_LOCK = threading.Lock()
_tf32_stack: list[bool] = []  # The previous TF32 setting, per active context.


def takes_float64(model: keras.Layer) -> bool:
    return any(x.dtype == "float64" for x in getattr(model, "inputs", None) or ())


@contextlib.contextmanager
def use_full_precision(model: keras.Layer) -> Iterator[None]:
    """Use full float32 precision in matrix products, and preserve float64 input on JAX.

    On recent GPUs, JAX and TensorFlow multiply in TF32, which has three significant digits. That
    error can exceed a score's margin to the rejection threshold, or a kernel encoder's sums.
    """
    with contextlib.ExitStack() as stack:
        if keras.backend.backend() == "tensorflow":
            stack.enter_context(_disable_tf32())
        elif keras.backend.backend() == "jax":
            import jax

            stack.enter_context(jax.default_matmul_precision("highest"))
            if takes_float64(model):
                stack.enter_context(jax.enable_x64())
        yield


@contextlib.contextmanager
def _disable_tf32() -> Iterator[None]:
    """Disable TF32. The setting is process-wide, so the last context to exit restores it."""
    import tensorflow as tf

    settings = tf.config.experimental
    with _TF32_LOCK:
        _tf32_stack.append(settings.tensor_float_32_execution_enabled())
        settings.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        with _TF32_LOCK:
            settings.enable_tensor_float_32_execution(_tf32_stack.pop())
