"""Trains one encoder under each output layer: centroids, softmax, or a metric-learning loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from sklearn.utils.class_weight import compute_sample_weight

import keras_corel as kc
from benchmarks.data import Data

Function = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Recipe:
    """The encoder and schedule that every method gets on one data set."""

    epochs: int
    batch_size: int
    rate: float
    encoder: dict[str, Any] = field(default_factory=dict)

    def steps(self, data: Data) -> int:
        return self.epochs * math.ceil(len(data.train[1]) / self.batch_size)


_TABULAR = {"widths": (256, 256, 256), "batch_norm": True, "noise": 0.15}
_TEXT = {"widths": (1024,), "input_dropout": 0.2}
RECIPES = {
    "report": Recipe(30, 128, 2e-3, {"widths": (512, 256), "input_dropout": 0.3}),
    "letter": Recipe(80, 256, 4e-3, _TABULAR),
    "noisy-letter": Recipe(40, 256, 4e-3, _TABULAR),
    "banking77": Recipe(15, 128, 3e-3, _TEXT),
    "clinc150": Recipe(10, 128, 3e-3, _TEXT),
}


def dropout_for(data: Data) -> float:
    """What the centroid layer would choose."""
    return 0.3 * min(15 * data.num_classes / len(data.train[1]), 1) ** 0.5


def normalising(data: Data) -> list[keras.Layer]:
    """The centroid layer's centring, scaling and dropout, for a peer to use too."""
    scaling = keras.layers.BatchNormalization(-1, 0.9, 1e-5, center=False, scale=False)
    return [scaling, keras.layers.Dropout(dropout_for(data))]


def floor_for(doubt: float, data: Data) -> float:
    """Adding this to a label's probability gives a peer the `doubt` of `CorelLoss`."""
    return doubt / (1 - doubt) / data.num_classes


def keras_model(data: Data, recipe: Recipe, softmax: bool, **settings: Any) -> keras.Model:
    """A compiled model. `settings` are the loss's and the layer's, or `normalised` for softmax."""
    rate, steps = recipe.rate, recipe.steps(data)
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 10, warmup_target=rate, warmup_steps=steps // 10
    )
    if softmax:
        head, smoothing = [keras.layers.Dense(data.num_classes)], settings.pop("smoothing", 0)
        head = normalising(data) + head if settings.pop("normalised", False) else head
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        if smoothing:
            dense = keras.losses.CategoricalCrossentropy(True, smoothing)

            def loss(y: Any, logits: Any) -> Any:
                return dense(keras.ops.one_hot(keras.ops.ravel(y), data.num_classes), logits)

        if doubt := settings.pop("doubt", 0):

            def loss(y: Any, logits: Any) -> Any:
                entropy = keras.losses.sparse_categorical_crossentropy(y, logits, True)
                return -keras.ops.log(keras.ops.exp(-entropy) + floor_for(doubt, data))
    else:
        loss = kc.CorelLoss(**{k: settings.pop(k) for k in ("hardness", "doubt") if k in settings})
        head = [kc.CentroidLayer(data.num_classes, **settings), kc.NearestCentroid()]
    encoder = kc.build_encoder(data.width, keep_input=0, **recipe.encoder)
    model = keras.Sequential([encoder, *head])
    model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"], steps_per_execution=8)
    return model


def train_keras(
    data: Data,
    recipe: Recipe,
    seed: int,
    softmax: bool = False,
    balanced: bool = False,
    **settings: Any,
) -> tuple[Function, Function]:
    """The scorer and the encoder of the best validation epoch."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    model = keras_model(data, recipe, softmax, **settings)
    best = keras.callbacks.EarlyStopping(
        "val_accuracy", patience=recipe.epochs, restore_best_weights=True
    )
    model.fit(
        *data.train,
        sample_weight=compute_sample_weight("balanced", data.train[1]) if balanced else None,
        batch_size=recipe.batch_size,
        epochs=recipe.epochs,
        validation_data=data.val,
        validation_batch_size=4096,
        callbacks=[best] if softmax else [best, kc.CentroidUpdate()],
        verbose=0,
    )
    return lambda x: model.predict(x, 4096, verbose=0), model.layers[0].predict_on_batch


def torch_encoder(width: int, widths: tuple[int, ...], **options: Any) -> Any:
    """`build_encoder`, layer for layer and with Keras's initial weights, in plain PyTorch."""
    import torch
    from torch import nn

    class Noise(nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x + options["noise"] * torch.randn_like(x) if self.training else x

    layers = [nn.Dropout(options.get("input_dropout", 0))]
    layers += [Noise()] if options.get("noise") else []
    for depth, size in enumerate(widths):
        dense, width = nn.Linear(width, size), size
        nn.init.xavier_uniform_(dense.weight)
        nn.init.zeros_(dense.bias)
        layers += [nn.Dropout(options.get("dropout", 0) if depth else 0), dense]
        layers += [nn.BatchNorm1d(size, eps=1e-3)] if options.get("batch_norm") else []
        layers += [nn.LeakyReLU(0.1)]
    return nn.Sequential(*layers)


def train_metric_learning(
    data: Data,
    recipe: Recipe,
    seed: int,
    loss_name: str,
    keep_best: bool = True,
    normalised: bool = False,
    doubt: float = 0.0,
    **settings: Any,
) -> tuple[Function, Function]:
    """The same, with a pytorch-metric-learning loss. It predicts the nearest class weight."""
    import torch
    from pytorch_metric_learning import losses
    from torch import nn

    torch.manual_seed(seed)
    torch.set_flush_denormal(True)  # As TensorFlow and JAX do. Denormals slow a CPU badly.
    encoder = torch_encoder(data.width, **recipe.encoder)
    width = recipe.encoder["widths"][-1]
    if normalised:
        encoder.extend([nn.BatchNorm1d(width, affine=False), nn.Dropout(dropout_for(data))])
    loss = getattr(losses, loss_name)(data.num_classes, width, **settings)
    both = nn.ModuleList([encoder, loss])
    groups = [
        {"params": encoder.parameters()},
        {"params": loss.parameters(), "lr": 10 * recipe.rate},
    ]
    optimizer = torch.optim.Adam(groups, recipe.rate, fused=True)
    steps = recipe.steps(data)

    def factor(step: int) -> float:
        warm = steps // 10
        cooling = (1 + math.cos(math.pi * (step - warm) / (steps - warm))) / 2
        return step / warm if step < warm else cooling

    @torch.no_grad()
    def encode(x: np.ndarray) -> np.ndarray:
        return encoder.eval()(torch.from_numpy(x)).numpy()

    @torch.no_grad()
    def scores(x: np.ndarray) -> np.ndarray:
        return loss.get_logits(torch.from_numpy(encode(x))).numpy()

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    x, y = map(torch.from_numpy, data.train)
    best, weights = -1.0, both.state_dict()
    for _ in range(recipe.epochs):
        encoder.train()
        for rows in torch.randperm(len(y)).split(recipe.batch_size):
            optimizer.zero_grad()
            if doubt:
                entropy = loss.loss_terms(encoder(x[rows]), y[rows])["loss"]["losses"]
                value = -((-entropy).exp() + floor_for(doubt, data)).log().mean()
            else:
                value = loss(encoder(x[rows]), y[rows])
            value.backward()
            optimizer.step()
            schedule.step()
        if keep_best and (found := np.mean(scores(data.val[0]).argmax(1) == data.val[1])) > best:
            best, weights = found, {k: v.clone() for k, v in both.state_dict().items()}
    both.load_state_dict(weights)
    return scores, encode
