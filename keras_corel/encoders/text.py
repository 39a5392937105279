"""Pretrained text encoders."""

import functools
import os
from collections.abc import Iterator, Sequence

import keras
import numpy as np
from keras import ops, tree

from keras_corel.data.batches import to_numpy
from keras_corel.data.texts import as_texts
from keras_corel.encoders.pretrained import (
    PretrainedEncoder,
    import_keras_hub,
    is_from_keras_hub,
    validate_encoder,
)
from keras_corel.models.copying import copy_model
from keras_corel.type_aliases import ArrayTree, Tensor

DEFAULT_PRESET = "hf://sentence-transformers/all-MiniLM-L6-v2"
_TOKENS_PER_BATCH = 2048
_TEXTS_PER_BATCH = 128
_MAX_TOKEN_LENGTH = 32  # A loose bound, so truncating a text by it never changes the tokens.
_PROBE_TEXTS = ["Where is my order?", "It rained all day, so we stayed at home.", "2 cafés"]
# The variance of the intermediate layer's embedding relative to the last layer's. A higher ratio
# would obscure the meaning of class names.
_INTERMEDIATE_VARIANCE_RATIO = 0.25


class TextEncoder(PretrainedEncoder[str | None]):
    """The model takes tokens if there is a `hub_preprocessor`, and strings otherwise."""

    CHUNK_SIZE = 4096

    @classmethod
    def from_parameter(cls, encoder: object) -> TextEncoder:
        if isinstance(encoder, cls):
            return encoder
        if encoder is None or isinstance(encoder, str | os.PathLike):
            preset = os.fspath(encoder or DEFAULT_PRESET)
            # A local directory can change, so it bypasses the cache.
            load = _load_preset.__wrapped__ if os.path.isdir(preset) else _load_preset
            return load(preset)
        function = validate_encoder(encoder)
        if not isinstance(encoder, keras.Model):
            return cls(function)
        if getattr(encoder, "preprocessor", None) is not None:
            is_embedder = isinstance(encoder, import_keras_hub(encoder).models.TextEmbedder)
            backbone = encoder if is_embedder else encoder.backbone
            model = _build_embedding_model(backbone, encoder.preprocessor)
            return cls(copy_model(model), encoder.preprocessor)
        if is_from_keras_hub(encoder) or encoder.inputs[0].dtype != "string":
            raise ValueError(
                f"Model {encoder.name!r} does not take text. Expected one that starts with "
                '`keras.Input((), dtype="string")`, or a KerasHub task with its preprocessor.'
            )
        return cls(copy_model(encoder))

    def load_samples(self, samples: np.ndarray, indices: Sequence[int]) -> list[str | None]:
        return [samples[index] or None for index in indices]

    def make_batch(self, samples: Sequence[str | None]) -> ArrayTree:
        texts = [text or "" for text in samples]
        if self.model is None:
            return texts
        if self.hub_preprocessor is None:
            return np.array(texts, object).reshape(-1, *self.model.inputs[0].shape[1:])
        return _trim_padding(self._tokenize(texts))

    def get_probe_samples(self) -> np.ndarray:
        return as_texts(_PROBE_TEXTS)

    def _compute_loaded_lengths(self, samples: list[str | None]) -> np.ndarray:
        if self.hub_preprocessor is None:
            return np.array([len(text or "") for text in samples])
        return _compute_padded_lengths(self._tokenize(samples))

    def _iterate_batches(self, samples: list[str | None]) -> Iterator[tuple[np.ndarray, ArrayTree]]:
        if self.hub_preprocessor is None:
            order = np.argsort(self._compute_loaded_lengths(samples), kind="stable")
            for indices in np.array_split(order, -(-len(order) // _TEXTS_PER_BATCH)):
                yield indices, self.make_batch([samples[index] for index in indices])
            return
        tokens = self._tokenize(samples)
        lengths = _compute_padded_lengths(tokens)
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            max_length = lengths[order[0]]
            indices = order[: max(_TOKENS_PER_BATCH // max_length, 1)]
            # Limits padding to 25% of a sequence, unless the batch would have under 4 samples.
            indices = indices[: max(np.sum(lengths[indices] >= 0.75 * max_length), 4)]
            yield indices, _trim_padding({name: array[indices] for name, array in tokens.items()})
            order = order[len(indices) :]

    def _tokenize(self, texts: Sequence[str | None]) -> dict[str, np.ndarray]:
        assert self.model is not None
        max_characters = _MAX_TOKEN_LENGTH * self.hub_preprocessor.sequence_length
        outputs = self.hub_preprocessor([(text or "")[:max_characters] for text in texts])
        tokens = {
            name: to_numpy(outputs[name]).astype(x.dtype) for name, x in self.model.input.items()
        }
        tokens["padding_mask"][[not text for text in texts]] = 0
        return tokens

    def _to_bytes(self, sample: str | None) -> bytes:
        return (sample or "").encode(errors="surrogatepass")


def _compute_padded_lengths(tokens: dict[str, np.ndarray]) -> np.ndarray:
    """Returns sequence lengths. On JAX they round up to powers of 2, to limit recompilation."""
    mask = tokens["padding_mask"] != 0
    lengths = np.maximum((mask * np.arange(1, mask.shape[1] + 1)).max(axis=1), 1)
    if keras.backend.backend() != "jax":
        return lengths
    return (2 ** np.ceil(np.log2(lengths))).astype(int).clip(16).clip(max=mask.shape[1])


def _trim_padding(tokens: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    max_length = _compute_padded_lengths(tokens).max()
    return {name: array[:, :max_length] for name, array in tokens.items()}


@functools.lru_cache(2)
def _load_preset(preset: str) -> TextEncoder:
    models = import_keras_hub(preset).models
    try:
        model = models.TextEmbedder.from_preset(preset)
        preprocessor = model.preprocessor
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"KerasHub could not load {preset!r}: {error} If the name is correct, pass a function "
            "such as `SentenceTransformer(name).encode` as `encoder`."
        ) from error
    except ValueError:  # KerasHub has an embedder for only a few architectures.
        model = models.Backbone.from_preset(preset)
        preprocessor = models.TextClassifierPreprocessor.from_preset(preset)
    if getattr(preprocessor.tokenizer, "lowercase", False):
        # Uncased models were trained without accents, so "café" would be an unknown token.
        preprocessor.tokenizer.strip_accents = True
    return TextEncoder(_build_embedding_model(model, preprocessor), preprocessor)


def _build_embedding_model(model: keras.Model, preprocessor: keras.Layer) -> keras.Model:
    """Maps tokens to one embedding per text. A blank text maps to zeros."""
    intermediate = _get_intermediate_output(model)
    if intermediate is not None:
        # Taking both outputs from the backbone runs its layers once.
        model = getattr(model, "backbone", model)
    mask = ops.cast(ops.expand_dims(model.input["padding_mask"], 2), "float32")

    def pool_tokens(output: Tensor) -> Tensor:
        output = ops.cast(output, "float32")
        output = ops.sum(output * mask, axis=1) if len(output.shape) == 3 else output
        return keras.layers.UnitNormalization(dtype="float32")(output)

    output = model(model.input) if intermediate is None else model.output
    embedding = pool_tokens(output["sequence_output"] if tree.is_nested(output) else output)
    if intermediate is not None:
        # Weights them by variance and not by norm, since some encoders are highly anisotropic.
        both = keras.Model(model.input, [embedding, pool_tokens(intermediate)])
        tokens = TextEncoder(keras.Model(model.input, embedding), preprocessor).make_batch(
            _PROBE_TEXTS
        )
        last_variance, intermediate_variance = (
            to_numpy(embeddings).var(axis=0).sum() + 1e-12 for embeddings in both(tokens)
        )
        ratio = intermediate_variance / last_variance
        weight = float(1 / (1 + ratio / _INTERMEDIATE_VARIANCE_RATIO))
        embedding = ops.concatenate(
            [embedding * (1 - weight) ** 0.5, both.outputs[1] * weight**0.5], axis=1
        )
    return keras.Model(model.input, embedding * ops.max(mask, axis=1), name="text_encoder")


def _get_intermediate_output(model: keras.Model) -> keras.KerasTensor | None:
    """Returns the output at two thirds of the depth, which retains more lexical information.

    Returns None for an embedder that does more than mean-pool its backbone's tokens.
    """
    backbone = getattr(model, "backbone", model)
    layers = getattr(backbone, "transformer_layers", ())
    uses_mean_pooling = getattr(model, "pooling_mode", "mean") == "mean"
    if len(layers) < 3 or not uses_mean_pooling or len(model.weights) != len(backbone.weights):
        return None
    # Keras can load a layer that has weights and no `build` only as part of its backbone.
    if any(type(layer).build is keras.Layer.build for layer in backbone.layers if layer.weights):
        return None
    output = getattr(layers[len(layers) * 2 // 3 - 1], "output", None)
    return output if isinstance(output, keras.KerasTensor) else None
