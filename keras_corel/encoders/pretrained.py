"""Runs a frozen encoder over raw samples, with chunking, batching and caching."""

import abc
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, ClassVar, Self

import cachetools
import keras
import numpy as np
from tqdm import tqdm

from keras_corel.backend import execution
from keras_corel.data.batches import to_dense_array, to_numpy
from keras_corel.type_aliases import ArrayTree

MAX_WIDTH = 2**14
_MAX_CACHE_BYTES = 2**28


class EncodedArray(np.ndarray):
    """Marks embeddings, so that passing them to another function does not encode them again."""


class PretrainedEncoder[Sample = Any](abc.ABC):
    """Wraps a Keras model or a function that maps a batch to embeddings.

    Recent embeddings are cached, so that a search or cross-validation encodes each sample once.

    Args:
        function: The model or function.
        hub_preprocessor: The KerasHub preprocessor that produces the model's input, if any.
    """

    CHUNK_SIZE: ClassVar[int]  # The number of raw samples that are loaded at a time.

    def __init__(
        self, function: Callable[..., object], hub_preprocessor: keras.Layer = None
    ) -> None:
        self.function = function
        self.hub_preprocessor = hub_preprocessor
        self.model = function if isinstance(function, keras.Model) else None
        self.width: int | None = None
        self._encode_batch = function
        if self.model is not None:
            self.width = self.model.output_shape[-1]
            self._encode_batch = execution.compile_function(self._call_model, self.model)
        self._lock = threading.Lock()
        self._cache: cachetools.LRUCache[bytes, np.ndarray] = cachetools.LRUCache(
            _MAX_CACHE_BYTES, lambda embedding: embedding.nbytes + 256
        )

    @classmethod
    @abc.abstractmethod
    def from_parameter(cls, encoder: object) -> PretrainedEncoder[Sample]:
        """Creates an instance from an estimator's `encoder` parameter. A Keras model is copied."""

    @abc.abstractmethod
    def load_samples(self, samples: np.ndarray, indices: Sequence[int]) -> list[Sample]:
        """Returns the samples at `indices` in the form that `make_batch` takes. Blanks are None."""

    @abc.abstractmethod
    def make_batch(self, samples: list[Sample]) -> ArrayTree:
        """Returns one input batch for `function`."""

    @abc.abstractmethod
    def get_probe_samples(self) -> np.ndarray:
        """Returns fixed samples whose embeddings identify an encoder. Saved files rely on them."""

    @abc.abstractmethod
    def _iterate_batches(self, samples: list[Sample]) -> Iterator[tuple[np.ndarray, ArrayTree]]:
        """Yields indices into `samples` and the corresponding batch."""

    @abc.abstractmethod
    def _to_bytes(self, sample: Sample) -> bytes:
        """Returns the content that determines the cache key."""

    def _compute_loaded_lengths(self, samples: list[Sample]) -> np.ndarray:
        return np.ones(len(samples), int)

    def compute_lengths(self, samples: np.ndarray) -> np.ndarray:
        """Returns each raw sample's sequence length, for batching samples of similar length."""
        chunks = self._load_chunks(samples)
        return np.concatenate([self._compute_loaded_lengths(chunk) for chunk in chunks])

    def encode(self, samples: np.ndarray, progress_bar: tqdm | None = None) -> EncodedArray:
        start = 0
        for chunk in self.iterate_embeddings(samples, progress_bar):
            if not start:
                embeddings = np.empty((len(samples), chunk.shape[1]), "float32").view(EncodedArray)
            embeddings[start : start + len(chunk)] = chunk
            start += len(chunk)
        return embeddings

    def iterate_embeddings(
        self, samples: np.ndarray, progress_bar: tqdm | None = None
    ) -> Iterator[EncodedArray]:
        """Yields the embeddings in order, one chunk at a time. A blank sample's is all zeros."""
        if not len(samples):
            raise ValueError("Expected at least one sample. Received none.")
        if progress_bar is None:
            progress_bar = tqdm(disable=True)
        progress_bar.total = len(samples)
        with progress_bar:
            for chunk in self._load_chunks(samples):
                yield self._encode_chunk(chunk, progress_bar)

    def _load_chunks(self, samples: np.ndarray) -> Iterator[list[Sample]]:
        for start in range(0, len(samples), self.CHUNK_SIZE):
            yield self.load_samples(samples, range(len(samples))[start : start + self.CHUNK_SIZE])

    def _compute_cache_key(self, sample: Sample) -> bytes:
        if sample is None:
            return b""
        return hashlib.blake2b(self._to_bytes(sample), digest_size=16).digest()

    def _encode_chunk(self, samples: list[Sample], progress_bar: tqdm) -> EncodedArray:
        keys = [self._compute_cache_key(sample) for sample in samples]
        with self._lock:
            by_key = {key: self._cache[key] for key in keys if key in self._cache}
        misses = {key: x for key, x in zip(keys, samples, strict=True) if key and key not in by_key}
        progress_bar.update(len(samples) - len(misses))
        miss_keys = list(misses)
        for indices, batch in self._iterate_batches(list(misses.values())) if misses else ():
            embeddings = self._validate_output(self._encode_batch(batch), len(indices))
            entries = {miss_keys[i]: x.copy() for i, x in zip(indices, embeddings, strict=True)}
            by_key |= entries
            with self._lock:
                self._cache.update(entries)
            progress_bar.update(len(indices))
        blank = np.zeros(self.width or self.encode(self.get_probe_samples()).shape[1], "float32")
        return np.stack([by_key[key] if key else blank for key in keys]).view(EncodedArray)

    def _call_model(self, batch: ArrayTree) -> object:
        return self.function(batch, training=False)

    def _validate_output(self, output: object, sample_count: int) -> np.ndarray:
        embeddings = to_numpy(output)
        if (
            embeddings.ndim != 2
            or embeddings.shape[0] != sample_count
            or embeddings.dtype.kind not in "biuf"
            or self.width not in (None, embeddings.shape[1])
        ):
            raise ValueError(
                f"Expected `encoder` to return one vector per sample, of shape ({sample_count}, "
                f"{self.width or 'width'}). Received {embeddings.dtype} of shape "
                f"{embeddings.shape}."
            )
        if embeddings.shape[1] > MAX_WIDTH:
            raise ValueError(
                f"`encoder` returned vectors of width {embeddings.shape[1]:,}; the limit is "
                f"{MAX_WIDTH:,}. Pool them, or pass a sparse matrix to CorelClassifier."
            )
        embeddings = to_dense_array(embeddings).astype("float32")
        if not np.isfinite(embeddings).all():
            raise ValueError("`encoder` returned NaN or infinite values. Expected finite ones.")
        self.width = embeddings.shape[1]
        return embeddings

    def __reduce__(self) -> tuple[type[Self], tuple[object, object]]:
        return type(self), (self.function, self.hub_preprocessor)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # It is immutable: fine-tuning creates a new instance.


def import_keras_hub(encoder: object) -> ModuleType:
    try:
        import keras_hub
    except ImportError as error:
        raise ImportError(
            f"The encoder {encoder!r} needs KerasHub, which could not be imported. In a clone of "
            'keras-corel, run `pip install ".[hub]"`, or pass a Keras model or a function as '
            "`encoder`."
        ) from error
    return keras_hub


def is_from_keras_hub(model: object) -> bool:
    return any(base.__module__.startswith("keras_hub.") for base in type(model).__mro__)


def validate_encoder(encoder: object) -> Callable[..., object]:
    if not callable(encoder) or (isinstance(encoder, keras.Layer) and not _is_supported(encoder)):
        raise TypeError(
            "`encoder` must be a KerasHub preset, a Keras model that starts with one "
            "`keras.Input` and has one output, or a function from a batch to vectors. Received: "
            f"{encoder!r:.100}"
        )
    if hasattr(encoder, "encode") and not isinstance(encoder, keras.Layer):
        raise TypeError(
            f"Expected a function from a batch to vectors. Received a {type(encoder).__name__}: "
            "pass its `encode` method."
        )
    return encoder


def _is_supported(model: keras.Layer) -> bool:
    counts = (len(getattr(model, name, None) or ()) for name in ("inputs", "outputs"))
    return is_from_keras_hub(model) or all(count == 1 for count in counts)
