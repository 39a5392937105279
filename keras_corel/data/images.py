"""Loads directories, paths, PIL images and arrays as RGB images with EXIF orientation applied."""

import io
import mimetypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeGuard, cast

import numpy as np
import pandas as pd
from keras import ops
from PIL import Image, ImageOps

from keras_corel.type_aliases import FilePath

_CHANNEL_COUNTS = (1, 3, 4)


def is_directory(X: object) -> TypeGuard[FilePath]:
    return isinstance(X, str | os.PathLike) and os.path.isdir(X)


def list_images(directory: FilePath) -> tuple[list[Path], list[str | None]]:
    """Returns the sorted image paths, and each one's top-level subdirectory name or None."""
    paths = sorted(_iterate_image_paths(Path(directory)))
    if not paths:
        raise ValueError(f"Expected images in the directory {os.fspath(directory)!r}. Found none.")
    path_parts = (path.relative_to(directory).parts for path in paths)
    return paths, [parts[0] if len(parts) > 1 else None for parts in path_parts]


def _iterate_image_paths(directory: Path) -> Iterator[Path]:
    for path in directory.iterdir():
        if path.name.startswith(".") or path.name == "@eaDir":  # Synology's thumbnail directory.
            continue
        if path.is_dir():
            yield from _iterate_image_paths(path)
        # Filter by suffix only, so that an unreadable image raises later and is never skipped.
        elif not path.suffix or _has_image_suffix(path):
            yield path


def _has_image_suffix(path: Path) -> bool:
    if mime_type := mimetypes.guess_type(path.name)[0]:
        return mime_type.startswith("image/")
    return path.suffix.lower() in Image.registered_extensions()


def as_images(X: object) -> np.ndarray:
    """Returns an array with one image source per index. No file is opened."""
    if is_directory(X):
        X = list_images(X)[0]
    elif isinstance(X, str | bytes | os.PathLike | Image.Image) or hasattr(X, "read"):
        X = [X]
    elif ops.is_tensor(X):
        X = ops.convert_to_numpy(X)
    elif hasattr(X, "to_numpy"):
        X = X.to_numpy()
    if not isinstance(X, np.ndarray):
        if isinstance(X, dict | set) or not hasattr(X, "__iter__"):
            raise TypeError(
                "Expected images as a directory, or a list of paths, PIL images or arrays. "
                f"Received a {type(X).__name__}."
            )
        return np.fromiter(X, object)
    if X.dtype.kind in "OSU" and X.size == len(X):
        return X.ravel()
    if X.ndim == 3 and X.shape[2] in _CHANNEL_COUNTS:
        return X[None]
    if X.ndim not in (3, 4):
        raise ValueError(
            "Expected one column of paths, or images of shape (n, height, width) or (n, height, "
            f"width, channels). Received shape {X.shape}."
        )
    return X


def open_image(source: object, index: int, min_side: int) -> Image.Image:
    """Loads `source` as RGB. A large JPEG is decoded at reduced size, down to `min_side`."""
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        if not (isinstance(file, str | os.PathLike) or hasattr(file, "read")):
            return _to_rgb(source if isinstance(source, Image.Image) else _array_to_image(source))
        with Image.open(cast("FilePath | IO[bytes]", file)) as image:
            image.draft(None, (min_side, min_side))
            return _to_rgb(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        location = f"at index {index}"
        if isinstance(source, str | os.PathLike):
            location = repr(os.fspath(source))
        raise ValueError(
            f"Cannot read the image {location}: {error}. Replace or remove it."
        ) from None


def _to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these modes at 255.
        image = _array_to_image(np.asarray(image, "uint16" if image.mode[0] == "I" else None))
    if not image.has_transparency_data:
        return image.convert("RGB")
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def _array_to_image(array: object) -> Image.Image:
    if pd.api.types.is_scalar(array):
        raise ValueError(f"it is {array!r}, where a path, a PIL image or an array was expected")
    values = np.asarray(ops.convert_to_numpy(array) if ops.is_tensor(array) else array)
    has_image_shape = values.ndim == 2 or (values.ndim == 3 and values.shape[2] in _CHANNEL_COUNTS)
    if values.dtype.kind not in "biuf" or not has_image_shape or not values.size:
        raise ValueError(
            f"it is {values.dtype} of shape {values.shape}, where a numeric array of shape "
            "(height, width) was expected, optionally with 1, 3 or 4 channels last"
        )
    if values.dtype != "uint8":
        minimum = values.min()
        maximum = values.max()
        full_scale = 65535 if values.dtype == "uint16" and maximum > 255 else 255
        if values.dtype.kind in "bf" and maximum < 1.1:  # Interpolation can overshoot 1.
            full_scale = 1
        if not -0.1 * full_scale <= minimum <= maximum <= 1.1 * full_scale:
            raise ValueError(
                f"its values range from {minimum:.3g} to {maximum:.3g}, where 0 to 255 or 0 to 1 "
                "was expected, without normalization"
            )
        values = (values * (255 / full_scale)).round().clip(0, 255).astype("uint8")
    return Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)
