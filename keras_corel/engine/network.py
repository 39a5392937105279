"""Finds a model's centroid layer and runs the encoder that feeds it."""

import contextlib
import copy
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import keras
import numpy as np
from keras import ops, tree

from keras_corel.backend import execution
from keras_corel.data.batches import Batch, split_batch
from keras_corel.engine import introspection
from keras_corel.engine.estimator import Estimator
from keras_corel.engine.introspection import iterate_layers
from keras_corel.layers import wiring
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.layers.decision_rule import Calibration
from keras_corel.layers.nearest_centroid import NearestCentroid
from keras_corel.ops import loss_terms
from keras_corel.ops.likelihood import ScoredSamples
from keras_corel.ops.similarity import is_present, select_top_k
from keras_corel.type_aliases import ArrayTree, Label, Tensor

Reducer = Callable[[Tensor, Tensor], Sequence[Tensor]]  # (features, labels) to per-sample results.

_NON_ENCODER_TYPES = (keras.Model, CentroidLayer, NearestCentroid)
_MAX_SCORES_PER_BATCH = 2**26  # 256 MiB of float32.
_FINGERPRINT_SIZE = 64  # Per weight. Training changes nearly all values, so a subset suffices.


type TrainedModel = keras.Model | Estimator


def find_network(model: TrainedModel, name: str | None = None) -> Network:
    """The only `CentroidLayer` of a model or estimator, or the one called `name`."""
    if not isinstance(model, keras.Model):
        if not hasattr(model, "get_label_index"):
            raise TypeError(
                "Expected a Keras model or a fitted keras_corel estimator. Received a "
                f"{type(model).__name__}. From a pipeline or a search, pass the inner estimator."
            )
        classes = model.get_label_index()
        network = copy.copy(find_network(model.classifier_, name))
        network.estimator = model
        network.classes = classes
        return network
    # Cached on the model, so that compiled functions share its lifetime.
    key = f"_corel_network_{name}"
    cached = vars(model).get(key)
    if cached is not None and cached.cache.structure_ids == introspection.get_structure_ids(model):
        return cached
    layers = [layer for layer in iterate_layers(model) if isinstance(layer, CentroidLayer)]
    matches = [layer for layer in layers if name in (None, layer.name)]
    if not layers:
        raise ValueError(
            f"Model {model.name!r} has no CentroidLayer. End it with "
            "`CentroidLayer(num_classes)` and `NearestCentroid()`."
        )
    if len(matches) != 1:
        raise ValueError(
            f"Model {model.name!r} has the centroid layers {sorted(x.name for x in layers)}. Name "
            f"one of them with `layer=`. Received: layer={name!r}"
        )
    if name is not None and len(layers) == 1:
        return find_network(model)
    vars(model)[key] = Network(model, matches[0], alone=len(layers) == 1)
    return vars(model)[key]


@dataclass
class _Cache:
    """State cached between calls, shared with an estimator's shallow copy of the network."""

    structure_ids: list[int]
    attributes: introspection.AttributeSnapshot | None = None
    compiled: dict[object, execution.BatchFunction] = field(default_factory=dict)
    values: dict[object, object] = field(default_factory=dict)
    calibrated: tuple[Calibration, np.ndarray] | None = None  # With a weight fingerprint.


class Network:
    """A view of a model as an encoder that feeds one centroid layer."""

    def __init__(self, model: keras.Model, layer: CentroidLayer, alone: bool) -> None:
        self.model = model
        self.layer = layer
        self.classes = layer.classes
        self.has_single_layer = alone
        self.estimator: Estimator | None = None
        self.cache = _Cache(introspection.get_structure_ids(model))
        self._branches = introspection.find_output_branches(model, layer)
        roots = [model] if alone else self._branches.values()
        layers = (child for root in roots for child in iterate_layers(root))
        heads = [child for child in layers if isinstance(child, NearestCentroid)]
        self.heads = [
            head for head in heads if alone or head.decision_rule in (None, layer.decision_rule)
        ]
        for head in self.heads:
            head.set_decision_rule(layer.decision_rule)

    @property
    def activation_shapes(self) -> set[tuple[int | None, ...] | None]:
        """Per-sample output shapes of the encoder's layers, with None for an unknown shape."""

        def collect_shapes() -> set[tuple[int | None, ...] | None]:
            layers = (
                x for x in iterate_layers(self.model) if not isinstance(x, _NON_ENCODER_TYPES)
            )
            outputs = tree.flatten([getattr(layer, "output", None) for layer in layers])
            return {None if tensor is None else tensor.shape[1:] for tensor in outputs}

        return self.get_cached("activation shapes", collect_shapes)

    @property
    def score_output_indices(self) -> list[int]:
        """Indices of the model outputs that come directly from this layer or its head."""

        def get_last_layer(layer: keras.Layer) -> keras.Layer:
            while isinstance(layer, keras.Model) and layer.layers:
                layer = layer.layers[-1]
            return layer

        return [
            i
            for i, part in self._branches.items()
            if get_last_layer(part) in (self.layer, *self.heads)
        ]

    def select_output(self, per_output: ArrayTree) -> ArrayTree:
        """Select this layer's entry from per-output labels, weights or metrics."""
        return introspection.select_output_entry(self.model, list(self._branches), per_output)

    def resolve_edited_labels(self, y: np.ndarray) -> np.ndarray:
        """Apply class renames and merges to the labels `y`. Unknown labels are unchanged."""
        classes = self.classes
        targets = self.layer.decision_rule.merges.targets

        @functools.cache
        def resolve_label(label: Label) -> Label:
            if not classes.has_label(label):
                return label
            columns = classes.encode_labels(np.array([label]))
            return classes.decode_labels(targets[columns]).tolist()[0]

        resolved = list(map(resolve_label, y.ravel().tolist()))
        dtype = object if len(set(map(type, resolved))) > 1 else None
        return np.array(resolved, dtype).reshape(y.shape)

    def forward(self, x: ArrayTree, training: bool = False) -> Tensor:
        """The representations of a batch, as a tensor."""
        with wiring.capture_inputs(self.layer) as captured:
            self.model(x, training=training)
        if len(captured) != 1:
            raise ValueError(
                f"Model {self.model.name!r} must call layer {self.layer.name!r} once for each "
                f"batch. It calls it {len(captured)} times."
            )
        return captured[0]

    def encode(self, x: ArrayTree, checked: bool = True) -> np.ndarray:
        """The representations of a batch, in inference mode. If `checked`, they must be finite."""
        if not self.layer.built:
            with wiring.capture_inputs(self.layer):
                self.model(tree.map_structure(lambda part: ops.convert_to_tensor(part[:1]), x))
            self.cache.structure_ids = introspection.get_structure_ids(self.model)
        features = self._run_compiled("encode", self.forward, x)
        if checked:
            _check_finite(np.isfinite(features))
        return features

    def get_cached[T](self, key: object, compute: Callable[[], T]) -> T:
        """Return `compute()`, cached under `key` until the encoder's attributes change."""
        if key not in self.cache.values:
            self.cache.values[key] = compute()
        return cast("T", self.cache.values[key])

    def reduce(
        self, key: object, reducer: Reducer, batches: Iterable[Batch], encoded: bool = False
    ) -> list[np.ndarray]:
        """Encode, score and reduce in one compiled pass, so that only results leave the device.

        `reducer` returns a tuple of tensors and is cached under `key`. Returns its outputs for all
        samples, then the labels and weights. If `encoded`, `batches` hold representations.
        """
        parts = list(self.iterate_reduced(key, reducer, batches, encoded))
        return [np.concatenate(column) for column in zip(*parts, strict=True)]

    def iterate_reduced(
        self, key: object, reducer: Reducer, batches: Iterable[Batch], encoded: bool = False
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield the results of `reduce` for each batch."""
        layer = self.layer
        layer.require_centroids()

        def step(data: tuple[ArrayTree, Tensor]) -> tuple[Tensor, ...]:
            features = data[0] if encoded else self.forward(data[0])
            return (ops.sum(features * 0, axis=1), *reducer(features, data[1]))

        similarity = layer.similarity_function
        values_per_sample = layer.kernel.shape[1] * similarity.get_values_per_score(layer.width)
        values_per_sample += similarity.get_samples_per_class(layer.width) * layer.num_classes
        batch_size = 1 << max((_MAX_SCORES_PER_BATCH // values_per_sample).bit_length() - 1, 0)
        key = (key, encoded, layer.decision_rule.has_added_classes, layer.decision_rule.merges.key)
        for batch in (
            chunk for full_batch in batches for chunk in split_batch(full_batch, batch_size)
        ):
            zeros, *results = self._run_compiled(key, step, (batch.x, batch.labels.astype("int32")))
            _check_finite(zeros == 0)
            yield (*results, batch.labels, batch.weights)

    def compute_top_k(
        self, batches: Iterable[Batch], k: int, encoded: bool = False
    ) -> list[np.ndarray]:
        """The top `k` scores of each sample, and their column indices."""
        scores = self.layer.compute_scores
        results = self.reduce(
            ("top_k", k), lambda x, _: select_top_k(scores(x), k), batches, encoded
        )
        return results[:2]

    def score_samples(
        self,
        batches: Iterable[Batch],
        top_k: int,
        encoded: bool = False,
        with_in_distribution: bool = True,
    ) -> ScoredSamples:
        """The `top_k` similarities of each sample with positive weight and a non-empty class.

        The in-distribution score is expensive, so it is 0 unless `with_in_distribution`.
        """
        layer = self.layer
        num_classes = layer.num_classes

        def score_batch(features: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
            values = self.layer.compute_similarities(features)
            top = select_top_k(values, top_k) if top_k < num_classes else [values]
            target_scores = loss_terms.gather_target_scores(labels, values)
            if not with_in_distribution:
                return (*top, target_scores, ops.zeros_like(target_scores))
            return (
                *top,
                target_scores,
                layer.score_in_distribution_from_similarities(features, values),
            )

        targets = layer.decision_rule.merges.targets
        batches = (batch._replace(labels=targets[batch.labels]) for batch in batches)
        results = self.reduce(
            ("scored", top_k, with_in_distribution), score_batch, batches, encoded
        )
        *results, target_scores, in_distribution_scores, labels, weights = results
        if top_k >= num_classes:
            results.append(np.broadcast_to(np.arange(num_classes, dtype="int32"), results[0].shape))
        mask = is_present(target_scores) & (weights > 0)
        return ScoredSamples(
            *(
                part[mask]
                for part in (*results, target_scores, in_distribution_scores, labels, weights)
            )
        )

    def compute_centroid_distance(self) -> float:
        """The mean cosine distance between the centroids of different classes.

        It is computed after each epoch, so the same pass also checks the weights for NaN.
        """
        state = self.layer.state
        weights = self.model.trainable_weights

        def compute_summary() -> Tensor:
            distance = loss_terms.compute_centroid_distance(state["centroids"], state["counts"] > 0)
            return ops.stack([distance, *(ops.sum(ops.cast(w, "float32")) for w in weights)])

        distance, *sums = self._evaluate(("distance", len(weights)), compute_summary)
        if np.isnan(sums).any():
            raise ValueError(
                "Training has made some weights NaN. Check the batches passed to `fit` for NaN or "
                "infinity, or lower the learning rate, then reinitialize the weights."
            )
        return float(distance)

    def get_calibration(self, fingerprint: np.ndarray | None = None) -> Calibration:
        """The layer's calibration, invalidated if the weights have changed since it was set.

        A caller that already ran `compute_fingerprint` can pass the result as `fingerprint`.
        """
        decision_rule = self.layer.decision_rule
        if not (decision_rule.threshold.is_set or decision_rule.quantiles.is_set):
            return decision_rule.calibration
        fingerprint = (
            self._evaluate("fingerprint", self.compute_fingerprint)
            if fingerprint is None
            else fingerprint
        )
        current = decision_rule.make_calibration(*fingerprint[:2]), fingerprint[2:]
        previous = self.cache.calibrated or current
        self.cache.calibrated = current
        if previous[0] != current[0] or np.array_equal(previous[1], current[1], equal_nan=True):
            return current[0]
        with self.warn_if_invalidated():
            decision_rule.invalidate()
        return decision_rule.calibration

    def mark_calibrated(self) -> None:
        """Record that the calibration is valid for the current weights."""
        self.cache.calibrated = None
        self.get_calibration()

    @contextlib.contextmanager
    def warn_if_invalidated(self) -> Iterator[None]:
        """Warn if the enclosed block invalidates the layer's threshold."""
        had_threshold = self.layer.decision_rule.calibration.threshold is not None
        yield
        if had_threshold and not self.layer.decision_rule.threshold.is_set:
            warnings.warn(
                "The weights or centroids changed, so the calibration was cleared. Call "
                "`calibrate` again.",
                stacklevel=2,
            )

    def compute_fingerprint(self) -> Tensor:
        """A fingerprint: the temperature, the threshold and a subset of the encoder's weights."""
        layer_weight_ids = {id(variable) for variable in self.layer.weights}
        decision_rule = self.layer.decision_rule
        parts = [ops.stack([decision_rule.temperature.value, decision_rule.threshold.value])]
        for weight in self.model.weights:
            if id(weight) not in layer_weight_ids and weight.dtype != "string":
                # An odd stride avoids sampling a single column.
                stride = math.prod(weight.shape) // _FINGERPRINT_SIZE | 1
                parts.append(ops.cast(ops.reshape(weight, (-1,))[::stride], "float32"))
        return ops.concatenate(parts)

    def _evaluate(self, key: object, function: Callable[[], Tensor]) -> np.ndarray:
        return np.array(
            self._run_compiled(key, lambda _: function()[None], np.zeros(1, "float32"))[0]
        )

    def _run_compiled(
        self, key: object, function: Callable[[ArrayTree], ArrayTree], batch: ArrayTree
    ) -> ArrayTree:
        cache = self.cache
        if cache.attributes is not None and not cache.attributes.is_current():
            cache.compiled.clear()
            cache.values.clear()
        if key in cache.compiled:
            return cache.compiled[key](batch)
        run = execution.compile_function(function, self.model)
        result = run(batch)
        # Snapshot after the first call, because a layer may set attributes during tracing.
        cache.compiled[key] = run
        cache.attributes = introspection.AttributeSnapshot(self.model)
        return result


def _check_finite(finite: np.ndarray) -> None:
    if not finite.all():
        raise ValueError(
            "The encoder gave NaN or infinite representations; expected finite ones. Check the "
            "inputs for non-finite values and fully masked samples. If training diverged, "
            "lower the learning rate."
        )
