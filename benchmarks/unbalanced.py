"""Unbalanced classes with defaults and plain `fit`, beside the same network under softmax."""

from typing import Any

import keras
import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from sklearn.metrics import log_loss
from sklearn.utils.class_weight import compute_sample_weight

import keras_corel as kc
from benchmarks.common import Results, macro_f1, parser
from benchmarks.data import TABLES, Data, load, long_tail, table

EPOCHS = 20
# Softmax is slow to learn rare classes, so the length of training matters most on a long tail.
TAILS = {"banking77-tail-10": 10, "banking77-tail-20": 20}
ENCODERS = {
    "build_encoder": kc.build_encoder,
    "ReLU": lambda width: keras.Sequential(
        [keras.Input((width,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(64, "relu")]
    ),
}


def trained(data: Data, encoder: str, method: str, seed: int, epochs: int) -> keras.Model:
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    options: dict[str, Any] = {}
    if method.startswith("COREL"):
        priors = "uniform" if "uniform" in method else "empirical"
        head = [kc.CentroidLayer(data.num_classes, priors=priors), kc.NearestCentroid()]
        loss, options["callbacks"] = kc.CorelLoss(), [kc.CentroidUpdate()]
    else:
        head = [keras.layers.Dense(data.num_classes)]
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if "class weights" in method:
        options["sample_weight"] = compute_sample_weight("balanced", data.train[1])
    model = keras.Sequential([ENCODERS[encoder](data.width), *head])
    model.compile("adam", loss)
    model.fit(*data.train, epochs=epochs, verbose=0, **options)
    return model


def figures(model: keras.Model, data: Data) -> dict[str, float]:
    """Accuracy and F1 as trained. Log-loss after calibration: for softmax, a temperature."""
    (x, y), classes = data.test, np.arange(data.num_classes)
    scores = model.predict(x, 4096, verbose=0)
    found = {"accuracy": np.mean(scores.argmax(1) == y), "f1": macro_f1(y, scores.argmax(1))}

    def loss(values: np.ndarray, labels: np.ndarray, temperature: float) -> float:
        return log_loss(labels, softmax(values.astype(float) / temperature, 1), labels=classes)

    if isinstance(model.loss, kc.CorelLoss):
        temperature = kc.calibrate(model, *data.val, accept=None).temperature
        scores = model.predict(x, 4096, verbose=0)
    else:
        held = model.predict(data.val[0], 4096, verbose=0)
        temperature = minimize_scalar(lambda t: loss(held, data.val[1], t), bounds=(0.05, 20)).x
    return found | {"log_loss": loss(scores, y, temperature)}


def estimator_figures(data: Data, seed: int) -> dict[str, float]:
    """It holds out rows to calibrate on by itself, so it gets the validation rows too."""
    x, y = data.test
    rows = (
        data.train
        if data.test is data.val
        else map(np.concatenate, zip(data.train, data.val, strict=True))
    )
    probabilities = kc.CorelClassifier(random_state=seed).fit(*rows).predict_proba(x)
    labels = probabilities.argmax(1)
    found = {"accuracy": np.mean(labels == y), "f1": macro_f1(y, labels)}
    return found | {"log_loss": log_loss(y, probabilities, labels=np.arange(data.num_classes))}


def main() -> None:
    args = parser(__doc__, ["96/4", *TABLES, *TAILS], seeds=3).parse_args()
    results = Results(args.out, "unbalanced", args.sets)
    for name in args.sets:
        methods = ["COREL", "Softmax"]
        if name in ("96/4", *TAILS):
            methods += ["COREL, uniform priors", "COREL, class weights", "Softmax, class weights"]
        for seed in range(args.seeds):
            if name in TAILS:
                data = long_tail(load("banking77", args.data_dir), 20, seed)
            else:
                data = table(name, seed, args.data_dir)
            data = Data(data.train, data.val, data.val) if args.validation else data
            if name not in TABLES:  # `tables.py` has it on those.
                found = estimator_figures(data, seed)
                results.add(data=name, method="CorelClassifier", seed=seed, **found)
            for encoder in ENCODERS:
                for method in methods:
                    model = trained(data, encoder, method, seed, TAILS.get(name, EPOCHS))
                    found = figures(model, data)
                    results.add(data=name, method=f"{method} ({encoder})", seed=seed, **found)
    results.show("accuracy", "f1", "log_loss")


if __name__ == "__main__":
    main()
