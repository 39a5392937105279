"""Encoder functions that look up the default encoders' embeddings, which are cached on disk."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from PIL import Image

import keras_corel as kc
from benchmarks.data import CACHE


def load_embeddings(samples: Sequence[str], encode: Callable[..., np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256(json.dumps(list(samples)).encode()).hexdigest()[:16]
    path = CACHE / f"embeddings_{digest}.npy"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, encode(list(samples)))
    return np.load(path)


def make_text_encoder(texts: Iterable[str]) -> Callable[[list[str]], np.ndarray]:
    """Any other text, such as a probe that `save` encodes, gets the first text's embedding."""
    known = sorted({text.strip() for text in texts})
    embeddings = load_embeddings(known, kc.CorelTextClassifier(verbose=0).encode)
    indices = {text: index for index, text in enumerate(known)}
    return lambda batch: embeddings[[indices.get(text, 0) for text in batch]]


def make_image_encoder(paths: Sequence[str]) -> tuple[Callable[..., np.ndarray], np.ndarray]:
    """The encoder, and for each path a one-pixel image whose color is its index."""
    embeddings = load_embeddings(paths, kc.CorelImageClassifier(verbose=0).encode)
    indices = np.arange(len(paths))
    colors = np.stack([indices // 256, indices % 256, 0 * indices], axis=1).astype("uint8")

    def encode(images: list[Image.Image]) -> np.ndarray:
        return embeddings[[np.asarray(image)[0, 0] @ [256, 1, 0] for image in images]]

    return encode, colors[:, None, None]
