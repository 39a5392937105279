import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Compilation dominates the run time of the small test models.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# The pytest workers already use every CPU core.
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
# On a GPU, the default precision would round the reference values to TF32.
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
os.environ.setdefault("MPLBACKEND", "Agg")
# Some model hub mirrors recommend a timeout of years. httpcore2 2.19 overflows above 24 days.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"

import keras
import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=15, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
gc.set_threshold(100_000, 20, 100)
if keras.backend.backend() == "torch":
    import torch

    torch.backends.cudnn.allow_tf32 = False


def pytest_collection_modifyitems(items):
    for marker, backend in (("one_backend", "tensorflow"), ("many_traces", "torch")):
        if keras.backend.backend() != backend:
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.fixture(autouse=True)
def _reset_global_state():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    # Tracing allocates millions of objects. Freeze them so that later collections skip them.
    gc.collect()
    gc.freeze()
