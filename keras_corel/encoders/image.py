"""Pretrained image encoders."""

import functools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import keras
import numpy as np
from keras import ops, tree
from numpy.typing import ArrayLike
from PIL import Image

from keras_corel.data.images import open_image
from keras_corel.encoders.pretrained import (
    PretrainedEncoder,
    import_keras_hub,
    is_from_keras_hub,
    validate_encoder,
)
from keras_corel.models.copying import copy_model
from keras_corel.type_aliases import ArrayTree, Config, Tensor

DEFAULT_PRESETS = ("hf://facebook/dinov2-small", "hf://timm/resnet50.a1_in1k")
_DEFAULT_IMAGE_SIZE = 224  # For a model that accepts any size.
_MAX_IMAGE_SIZE = 1024  # For the images that are passed to a function.
_PIXELS_PER_BATCH = 8 * _DEFAULT_IMAGE_SIZE**2
_MAX_STAGE_COUNT = 4
_IMAGENET_STATISTICS = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


class ImageEncoder(PretrainedEncoder[Image.Image]):
    """A model takes pixel values from 0 to 255, and a function takes a list of PIL images."""

    CHUNK_SIZE = 64

    @classmethod
    def from_parameter(cls, encoder: object) -> ImageEncoder:
        if isinstance(encoder, cls):
            return encoder
        if encoder is None:
            encoder = DEFAULT_PRESETS
        members = tuple(encoder) if isinstance(encoder, list | tuple) and encoder else (encoder,)
        members = tuple(os.fspath(x) if isinstance(x, os.PathLike) else x for x in members)
        for member in members:
            if not isinstance(member, str):
                validate_encoder(member)
        if all(isinstance(member, str | keras.Model) for member in members):
            # Models and local directories can change, so they bypass the cache.
            is_cacheable = all(isinstance(x, str) and not os.path.isdir(x) for x in members)
            build = _concatenate_encoders if is_cacheable else _concatenate_encoders.__wrapped__
            return build(members)
        if len(members) > 1:
            raise TypeError(
                "A list of encoders may contain presets and Keras models. Received a function: "
                "concatenate the vectors inside one function instead."
            )
        return cls(members[0])

    def load_samples(self, samples: np.ndarray, indices: Sequence[int]) -> list[Image.Image]:
        if self.model is None:
            return [_limit_size(open_image(samples[i], i, _MAX_IMAGE_SIZE)) for i in indices]
        _, height, width, channel_count = self.model.inputs[0].shape
        images = (open_image(samples[i], i, 2 * max(height, width)) for i in indices)
        # Resizes without cropping, to keep the content at the edges.
        resized = (image.resize((width, height), Image.Resampling.BICUBIC) for image in images)
        return [image.convert("L") if channel_count == 1 else image for image in resized]

    def make_batch(self, samples: list[Image.Image]) -> ArrayTree:
        if self.model is None:
            return samples
        pixels = np.stack([np.asarray(image) for image in samples])
        return pixels.reshape(-1, *self.model.inputs[0].shape[1:]).astype("float32")

    def get_probe_samples(self) -> np.ndarray:
        gradients = np.indices((64, 64)).reshape(2, 64, 64, 1) * [1, 2, 3]
        return np.stack([*gradients, gradients[0] * gradients[1] % 256]).astype("uint8")

    def _iterate_batches(
        self, samples: list[Image.Image]
    ) -> Iterator[tuple[np.ndarray, ArrayTree]]:
        pixel_count = samples[0].width * samples[0].height
        batch_size = (
            self.CHUNK_SIZE if self.model is None else max(_PIXELS_PER_BATCH // pixel_count, 1)
        )
        for start in range(0, len(samples), batch_size):
            batch = slice(start, start + batch_size)
            yield np.arange(len(samples))[batch], self.make_batch(samples[batch])

    def _to_bytes(self, sample: Image.Image) -> bytes:
        return repr(sample.size).encode() + sample.tobytes()


def _limit_size(image: Image.Image) -> Image.Image:
    image.thumbnail((_MAX_IMAGE_SIZE, _MAX_IMAGE_SIZE))
    return image


@functools.lru_cache(2)
def _concatenate_encoders(members: tuple[str | keras.Model, ...]) -> ImageEncoder:
    """Concatenates unit-norm embeddings, so that all members have equal weight."""
    models = [_load_preset(x) if isinstance(x, str) else _wrap_model(x) for x in members]
    shapes = {
        tuple(size or _DEFAULT_IMAGE_SIZE for size in model.inputs[0].shape[1:]) for model in models
    }
    shape = max(shapes)
    if len(shape) != 3 or shape[2] not in (1, 3) or {other[2:] for other in shapes} != {shape[2:]}:
        raise ValueError(
            "Expected encoders that take images of shape (height, width, 3), or all with 1 "
            f"channel. Received the shapes {sorted(shapes)}."
        )
    pixels = keras.Input(shape, name="pixels")
    embeddings = []
    for index, model in enumerate(models):
        model.name = f"encoder_{index}"
        size = model.inputs[0].shape[1:3]
        accepts_size = None in size or size == shape[:2]
        embeddings.append(model(pixels if accepts_size else keras.layers.Resizing(*size)(pixels)))
    return ImageEncoder(keras.Model(pixels, _join_embeddings(embeddings), name="image_encoder"))


def _load_preset(preset: str) -> keras.Model:
    hub = import_keras_hub(preset)
    backbone = hub.models.Backbone.from_preset(preset)
    if isinstance(backbone, hub.models.DINOV2Backbone):
        # Its default size of 518 pixels is six times slower.
        shape = (_DEFAULT_IMAGE_SIZE, _DEFAULT_IMAGE_SIZE, 3)
        backbone = hub.models.Backbone.from_preset(preset, image_shape=shape)
    converter = hub.layers.ImageConverter.from_preset(preset)
    if converter is not None:
        return _build_with_converter(backbone, converter)
    # KerasHub does not read the pixel normalization of some Hugging Face models.
    path = Path(preset, "preprocessor_config.json")
    if preset.startswith("hf://"):
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(preset.removeprefix("hf://"), path.name))
    statistics = json.loads(path.read_bytes()) if path.exists() else _IMAGENET_STATISTICS
    return _build_with_statistics(backbone, statistics)


def _wrap_model(model: keras.Model) -> keras.Model:
    """Returns a copy of `model` that maps pixels to a unit-norm embedding."""
    if not is_from_keras_hub(model):
        clone = copy_model(model)
        return keras.Model(clone.inputs[0], _join_embeddings(_pool_output(clone.outputs[0])))
    converter = getattr(getattr(model, "preprocessor", None), "image_converter", None)
    backbone = getattr(model, "backbone", model)
    if converter:
        return copy_model(_build_with_converter(backbone, converter))
    return copy_model(_build_with_statistics(backbone, _IMAGENET_STATISTICS))


def _build_with_statistics(backbone: keras.Model, statistics: Config) -> keras.Model:
    mean = np.array(statistics["image_mean"])
    std = np.array(statistics["image_std"])
    return _build_multistage_model(backbone, (1 / 255 / std).tolist(), (-mean / std).tolist(), None)


def _build_with_converter(backbone: keras.Model, converter: keras.Layer) -> keras.Model:
    return _build_multistage_model(
        backbone, converter.scale or 1, converter.offset or 0, converter.image_size
    )


def _build_multistage_model(
    backbone: keras.Model, scale: ArrayLike, offset: ArrayLike, image_size: Sequence[int] | None
) -> keras.Model:
    """Pools several stages, since early ones retain color and texture that the last discards."""
    inputs = backbone.inputs[0]
    if len(backbone.inputs) != 1 or len(inputs.shape) != 4:
        raise ValueError(f"Expected an image model. Received a {type(backbone).__name__}.")
    stages = list(getattr(backbone, "pyramid_outputs", {}).values())[:-1]
    step = max(len(stages) // _MAX_STAGE_COUNT, 1)
    stages = stages[::-1][step - 1 :: step][: _MAX_STAGE_COUNT - 1]
    embeddings = [_pool_output(stage)[-1] for stage in stages]
    embeddings += _pool_output(tree.flatten(backbone.output)[0])
    size = image_size if image_size and None in inputs.shape[1:] else inputs.shape[1:3]
    pixels = keras.Input((*size, 3))
    model = keras.Model(inputs, _join_embeddings(embeddings))
    return keras.Model(pixels, model(keras.layers.Rescaling(scale, offset)(pixels)))


def _pool_output(output: Tensor) -> list[Tensor]:
    """Returns a transformer's class token and token mean, or a feature map's global average."""
    output = ops.cast(output, "float32")
    if len(output.shape) == 3:
        return [output[:, 0], ops.mean(output, axis=1)]
    return [ops.mean(output, axis=(1, 2)) if len(output.shape) == 4 else output]


def _join_embeddings(embeddings: list[Tensor]) -> Tensor:
    """Normalizes and concatenates `embeddings` into one of unit norm."""
    normalized = [keras.layers.UnitNormalization(dtype="float32")(x) for x in embeddings]
    if len(normalized) == 1:
        return normalized[0]
    return ops.concatenate(normalized, axis=1) * len(normalized) ** -0.5
