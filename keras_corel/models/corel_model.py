"""Training modes that need representations and labels in the same step."""

from collections.abc import Sequence
from typing import Any, Literal

import keras
from keras import ops

from keras_corel.backend import execution
from keras_corel.checks import check_choice, check_count
from keras_corel.engine.introspection import count_outputs
from keras_corel.engine.network import find_network
from keras_corel.losses import CorelLoss
from keras_corel.models.own_loss_model import OwnLossModel, build_from_serialized
from keras_corel.models.running_mean import RunningMean, RunningPriorUpdate
from keras_corel.ops import loss_terms
from keras_corel.type_aliases import ArrayTree, Config, InputData, Tensor


@keras.saving.register_keras_serializable("keras_corel")
class CorelModel(OwnLossModel):
    """Trains a single-output centroid model with in-step centroids or negative sampling.

    The wrapped model, `corel.model`, is trained in place and can predict without the wrapper.
    Compile with a `CorelLoss`.

    Args:
        model: A model that ends in `CentroidLayer` and `NearestCentroid()`.
        centroids: The centroids that the loss uses. `"batch"`: the differentiable class means of
            the batch. `"running"`: a running mean over the epoch. Both store the running mean in
            the layer, so they need no callback. `"stored"`: the layer's centroids, which
            `CentroidUpdate` sets.
        rivals: The number of negative classes to sample at each step, for large class counts.
            None uses all classes.

    Returns:
        A model to compile and fit. Its predictions are those of `model`.

    Examples:
        >>> inner = keras.Sequential([kc.build_encoder(6, [8]), kc.CentroidLayer(3)])
        >>> streaming = kc.CorelModel(inner, centroids="running")
        >>> streaming.compile("adam", kc.CorelLoss())
        >>> _ = streaming.fit(x, y, verbose=0)
        >>> kc.answer(inner, x[:3]).label.tolist()
        [0, 1, 2]
    """

    def __init__(
        self,
        model: keras.Model,
        centroids: Literal["batch", "running", "stored"] = "batch",
        rivals: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("centroids", centroids, ("batch", "running", "stored"))
        layer = find_network(model).layer
        uses_class_means = (
            layer.centroids_per_class == 1 and layer.similarity_function.uses_only_means
        )
        if not uses_class_means or (layer.weighting != "uniform" and centroids != "stored"):
            raise ValueError(
                "CorelModel needs one unweighted mean per class, and no Mahalanobis distance. "
                f"Received similarity={layer.similarity!r}, weighting={layer.weighting!r} and "
                f"centroids_per_class={layer.centroids_per_class}. Train `model` directly with "
                "CentroidUpdate."
            )
        if not layer.built or count_outputs(model) != 1:
            raise ValueError(
                "CorelModel needs a built model with one output. Start `model` with `keras.Input`, "
                "and end it with a single `NearestCentroid()`."
            )
        self.model = model
        self.centroids = centroids
        self.rivals = None if rivals is None else check_count("rivals", rivals)
        if self.rivals is not None and self.rivals >= layer.num_classes:
            raise ValueError(
                f"`rivals` must be below the {layer.num_classes} classes. Received: {rivals=}. "
                "Pass None to use all classes."
            )
        if execution.is_batch_sharded():
            raise ValueError(
                "CorelModel needs the whole batch, but a tf.distribute strategy shards it across "
                "devices. Train `model` directly, or use keras.distribution.DataParallel on JAX."
            )
        self.running = (
            None if centroids == "stored" else RunningMean(layer.num_classes, layer.width)
        )
        self.seeds = keras.random.SeedGenerator() if rivals else None
        self.built = True

    @property
    def inputs(self) -> list[keras.KerasTensor] | None:
        return getattr(self.model, "inputs", None)

    def compile(self, *args: object, **kwargs: Any) -> None:
        loss = kwargs.get("loss", args[1] if len(args) > 1 else None)
        if not isinstance(loss, CorelLoss) or kwargs.get("loss_weights") is not None:
            raise ValueError(
                f"CorelModel needs `loss=CorelLoss(...)` and no `loss_weights`. Received: {loss=}"
            )
        if loss.centroid_repulsion and self.centroids != "batch":
            raise ValueError(
                f"centroid_repulsion={loss.centroid_repulsion} has no gradient with "
                f"centroids={self.centroids!r}. Set it to 0, or use centroids='batch'."
            )
        super().compile(*args, **kwargs)
        self._has_metrics = len(args) > 3 or bool(
            kwargs.get("metrics") or kwargs.get("weighted_metrics")
        )

    def fit(
        self,
        x: InputData | None = None,
        y: InputData | None = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Sequence[keras.callbacks.Callback] | keras.callbacks.CallbackList | None = None,
        *args: object,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        is_torch = keras.backend.backend() == "torch"
        if is_torch and self.running is not None and execution.get_process_count() > 1:
            raise ValueError(
                f"centroids={self.centroids!r} needs the whole batch, but each process has a "
                "shard. Use centroids='stored', or train `model` directly, with CentroidUpdate."
            )
        if find_network(self.model).layer.decision_rule.merges:
            raise ValueError(
                "CorelModel needs one mean per class, but a merged class has several. Train "
                "`model` directly with CentroidUpdate, or use `retrain`."
            )
        callbacks = list(getattr(callbacks, "callbacks", callbacks) or [])
        if self.running is not None and not any(
            hasattr(other, "validated_layer") for other in callbacks
        ):
            callbacks.insert(0, RunningPriorUpdate())
        return super().fit(x, y, batch_size, epochs, verbose, callbacks, *args, **kwargs)

    def reset_metrics(self) -> None:
        """Also reset the running mean, because Keras calls this at the start of each epoch."""
        super().reset_metrics()
        if self.running is not None:
            self.running.reset_counts()

    def call(self, inputs: ArrayTree, training: bool = False) -> Tensor | dict[str, Tensor]:
        if not training:
            return self.model(inputs, training=False)
        network = find_network(self.model)
        network.layer.record_step(training=True)
        # The scores depend on the labels, so `compute_loss` computes them.
        return {"representations": network.forward(inputs, training=True)}

    def compute_metrics(
        self,
        x: ArrayTree,
        y: Tensor,
        y_pred: Tensor | dict[str, Tensor],
        sample_weight: Tensor | None = None,
    ) -> dict[str, Tensor]:
        if isinstance(y_pred, dict):
            if not self._has_metrics:
                return self.get_metrics_result()
            y_pred = y_pred["scores"]
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def compute_loss(
        self,
        x: ArrayTree = None,
        y: Tensor | None = None,
        y_pred: Tensor | dict[str, Tensor] | None = None,
        sample_weight: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        layer = find_network(self.model).layer
        loss = self.loss
        y = ops.cast(y, "float32")
        labels = loss_terms.to_class_indices(y, layer.num_classes)
        weights = ops.ones_like(labels, "float32")
        if sample_weight is not None:
            weights = ops.cast(ops.reshape(sample_weight, (-1,)), "float32")
        centroids = layer.state["centroids"]
        counts = layer.state["counts"]
        if not isinstance(y_pred, dict):
            losses = loss.compute_from_output(y, y_pred)
        else:
            features = y_pred["representations"]
            if self._has_metrics:  # Score before this batch's labels leak into the centroids.
                y_pred["scores"] = layer.compute_scores(features)
            if self.running is None:
                layer.require_centroids()
            else:
                detached = ops.stop_gradient(features)
                centroids, counts = self.running.add_batch(layer, detached, labels, weights)
                if self.centroids == "batch":
                    centroids = _compute_batch_means(features, labels, weights, centroids)
            if self.rivals is not None:
                losses = self._compute_sampled_loss(features, labels, centroids, counts)
                losses = losses + loss_terms.compute_label_penalty(y, layer.num_classes)
            else:
                if self.centroids == "batch":
                    similarities = layer.compare_to_centroids(
                        features, centroids, counts, from_batch=True
                    )
                else:
                    similarities = layer.compute_similarities(features, training=True)
                losses = loss.compute_from_similarities(y, similarities, layer.decision_rule)
        total_loss = self.compute_total_loss(losses, sample_weight)
        if loss.centroid_repulsion:
            distance = loss_terms.compute_centroid_distance(
                centroids, counts > 0, loss.repulsion_weights
            )
            total_loss = total_loss - loss.centroid_repulsion * distance
        return total_loss

    def _compute_sampled_loss(
        self, features: Tensor, labels: Tensor, centroids: Tensor, counts: Tensor
    ) -> Tensor:
        """Return per-sample losses against importance-weighted, sampled negative classes."""
        layer = find_network(self.model).layer
        loss = self.loss
        rule = layer.decision_rule
        negative_count = self.rivals
        assert negative_count is not None
        inverse_temperature = loss.get_inverse_temperature(rule)
        negatives = keras.random.randint((negative_count,), 0, layer.num_classes, seed=self.seeds)
        classes = ops.concatenate([labels, negatives])
        scores = layer.compare_to_centroids(
            features,
            ops.take(centroids, classes, axis=0),
            ops.take(counts, classes),
            self.centroids == "batch",
        )
        target_mask = ops.eye(ops.shape(labels)[0])
        negative_weights = ops.cast(ops.not_equal(ops.expand_dims(labels, 1), negatives), "float32")
        if loss.repulsion_weights is not None:
            pair_weights = ops.take(ops.take(loss.repulsion_weights, labels, 0), negatives, 1)
            negative_weights = negative_weights * pair_weights
        target_scores = ops.sum(target_mask * scores[:, :-negative_count], axis=1)
        compactness = 0.0
        if loss.uses_sizes(rule):
            log_sizes = ops.take(rule.log_sizes, classes)
            compactness = loss.compute_compactness_reward(
                target_scores, scores[:, -negative_count:], log_sizes[-negative_count:], rule
            )
            target_scores = target_scores + log_sizes[:-negative_count] / inverse_temperature
            scores = scores + log_sizes / inverse_temperature
        negative_weights = negative_weights * layer.num_classes / negative_count
        weights = ops.concatenate([target_mask, negative_weights], 1)
        noise_probability = loss.get_noise_probability(labels, rule)
        losses = loss.compute_from_scores(
            target_scores, scores, weights, inverse_temperature, noise_probability
        )
        return losses + compactness

    def get_config(self) -> Config:
        return {
            "name": self.name,
            "model": keras.saving.serialize_keras_object(self.model),
            "centroids": self.centroids,
            "rivals": self.rivals,
        }

    @classmethod
    def from_config(cls, config: Config) -> CorelModel:
        return cls(**{**config, "model": build_from_serialized(config["model"])})


def _compute_batch_means(
    features: Tensor, labels: Tensor, weights: Tensor, fallback: Tensor
) -> Tensor:
    """Return the batch's class means (Eq. 1), with the `fallback` centroid for absent classes."""
    sums, counts = loss_terms.compute_class_sums(features, labels, weights, fallback.shape[0])
    counts = ops.expand_dims(counts, 1)
    return ops.where(counts > 0, sums / ops.where(counts > 0, counts, 1.0), fallback)
