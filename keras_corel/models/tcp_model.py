"""Transductive Centroid Projection (Liu et al., 2018): the model and its loss."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_corel.backend import execution
from keras_corel.checks import check_count, check_number
from keras_corel.models.own_loss_model import OwnLossModel, build_from_serialized
from keras_corel.ops import similarity
from keras_corel.type_aliases import ArrayTree, Config, InputData, Tensor


@keras.saving.register_keras_serializable("keras_corel")
class TcpModel(OwnLossModel):
    """A softmax classifier that also learns from clusters of unlabelled samples.

    In each batch of `TcpBatches`, every cluster's centroid is appended to the anchors (the output
    layer's weight vectors) as an extra class. These centroids add no weights: the model predicts
    `(n, num_classes)` logits. The loss is built in, so compile with an optimizer and metrics only.

    Args:
        encoder: A built model that maps samples to feature vectors.
        num_classes: The number of labelled classes.
        scale: The logit scale: the L2 norm of the representations that the output layer receives.

    Returns:
        A model to compile, and to fit on `TcpBatches`. `from_softmax` converts it to centroids.

    Examples:
        >>> tcp = kc.TcpModel(kc.build_encoder(6, [8]), num_classes=2)
        >>> tcp.compile("adam", metrics=["accuracy"])
        >>> _ = tcp.fit(kc.TcpBatches(x[y < 2], y[y < 2], x[y == 2]), verbose=0)
        >>> tcp.predict(x[:5], verbose=0).shape
        (5, 2)
    """

    def __init__(
        self, encoder: keras.Model, num_classes: int, scale: float = 10.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if len(getattr(encoder, "outputs", None) or []) != 1 or len(encoder.outputs[0].shape) != 2:
            raise ValueError(
                "`encoder` must be a Sequential or Functional model that starts with `keras.Input` "
                f"and outputs one vector per sample. Received: {encoder=}"
            )
        if execution.is_batch_sharded():
            raise ValueError(
                "TCP needs whole clusters, but a tf.distribute strategy shards the batch across "
                "devices. Use one device, or keras.distribution.DataParallel on JAX."
            )
        self.encoder = encoder
        self.num_classes = check_count("num_classes", num_classes, minimum=2)
        self.scale = check_number("scale", scale, allow_zero=False)
        initializer = keras.initializers.VarianceScaling()  # Anchors of approximately unit norm.
        self.anchors = keras.layers.Dense(
            self.num_classes, use_bias=False, kernel_initializer=initializer, dtype="float32"
        )
        self.anchors.build(encoder.outputs[0].shape)
        self.built = True

    def compile(
        self,
        optimizer: str | keras.Optimizer = "adam",
        metrics: Sequence[object] | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("loss") is not None or isinstance(metrics, str | keras.losses.Loss):
            raise ValueError(
                "TcpModel has its own loss. Pass only `optimizer` and `metrics=[...]`."
            )
        # All metrics are weighted, so that zero weights can mask the unlabelled samples.
        weighted_metrics = [*(metrics or []), *(kwargs.pop("weighted_metrics", None) or [])]
        super().compile(optimizer, weighted_metrics=weighted_metrics or None, **kwargs)

    def fit(
        self,
        x: InputData | None = None,
        *args: object,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        callbacks = list(callbacks or [])
        if x is not None and hasattr(x, "make_callback"):
            callbacks.insert(0, x.make_callback(self))
        return super().fit(x, *args, callbacks=callbacks, **kwargs)

    def call(self, inputs: ArrayTree, training: bool = False) -> Tensor | dict[str, Tensor]:
        features = ops.cast(self.encoder(inputs, training=training), "float32")
        directions = similarity.normalize(features)
        logits = self.anchors(self.scale * directions)
        return {"logits": logits, "directions": directions} if training else logits

    def compute_metrics(
        self,
        x: ArrayTree,
        y: Tensor,
        y_pred: Tensor | dict[str, Tensor],
        sample_weight: Tensor | None = None,
    ) -> dict[str, Tensor]:
        weights = ops.cast(ops.reshape(y, (-1,)) >= 0, "float32")
        if sample_weight is not None:
            weights = weights * ops.cast(sample_weight, "float32")
        logits = y_pred["logits"] if isinstance(y_pred, dict) else y_pred
        return super().compute_metrics(x, ops.maximum(y, 0), logits, weights)

    def compute_loss(
        self,
        x: ArrayTree = None,
        y: Tensor | None = None,
        y_pred: Tensor | dict[str, Tensor] | None = None,
        sample_weight: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        """Return the cross-entropy over anchors and clusters. Negative labels are clusters."""
        labels = ops.cast(ops.reshape(y, (-1,)), "int32")
        logits = y_pred["logits"] if isinstance(y_pred, dict) else y_pred
        targets = ops.cast(ops.equal(labels[:, None], ops.arange(self.num_classes)), "float32")
        if isinstance(y_pred, dict):
            cluster_logits, cluster_targets = self._compute_cluster_logits(
                y_pred["directions"], labels
            )
            logits = ops.concatenate([logits, cluster_logits], axis=1)
            targets = ops.concatenate([targets, cluster_targets], axis=1)
        losses = ops.logsumexp(logits, axis=1) - ops.sum(targets * logits, axis=1)
        losses = losses + ops.where(labels < self.num_classes, 0.0, float("nan"))
        return self.compute_total_loss(losses, sample_weight)

    def _compute_cluster_logits(self, directions: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return `(n, n)` logits and targets. Each cluster uses the column of its first sample."""
        same_cluster = ops.cast(ops.equal(labels[:, None], labels) & (labels < 0), "float32")
        is_first = ops.cast(ops.equal(ops.sum(ops.tril(same_cluster), axis=1), 1.0), "float32")
        anchor_norms = ops.sqrt(similarity.compute_squared_norm(ops.transpose(self.anchors.kernel)))
        centroids = ops.mean(anchor_norms) * similarity.normalize(
            ops.matmul(same_cluster, directions)
        )
        logits = self.scale * similarity.compute_dot_products(directions, centroids)
        return logits + similarity.compute_absence_bias(is_first), same_cluster * is_first

    def get_config(self) -> Config:
        return {
            "name": self.name,
            "encoder": keras.saving.serialize_keras_object(self.encoder),
            "num_classes": self.num_classes,
            "scale": self.scale,
        }

    @classmethod
    def from_config(cls, config: Config) -> TcpModel:
        return cls(**{**config, "encoder": build_from_serialized(config["encoder"])})
