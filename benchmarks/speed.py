"""Speed beside the peers on the active backend. It needs an idle Linux machine."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.neural_network import MLPClassifier

import keras_corel as kc
from benchmarks import many_classes, races, training_speed
from benchmarks.common import Results, parser
from benchmarks.timing import BACKEND, XLA_CHOICES, Figures, fastest, in_turns, peak_gib


def ready_model(method: str, width: int) -> keras.Model:
    encoder = kc.build_encoder(width, (512, 256), keep_input=0)
    if method == "Keras softmax":
        return keras.Sequential([encoder, keras.layers.Dense(10, "softmax")])
    model = keras.Sequential([encoder, kc.CentroidLayer(10), kc.NearestCentroid()])
    kc.update_centroids(model, np.random.random((10, width)), np.arange(10))
    return model


def predict(rows: int, args: Any) -> Figures:
    """The Fashion-MNIST network."""
    x, calls = np.random.random((rows, 784)).astype("float32"), {}
    for xla in XLA_CHOICES:
        for method in ("Keras softmax", "Centroids"):
            model = ready_model(method, 784)
            model.compile(jit_compile=xla)
            one, many = partial(model.predict_on_batch, x), partial(model.predict, x, 2048, 0)
            calls[method, xla] = one if rows == 1 else many
    return fastest(in_turns(calls, 10 if rows > 1 else 1000))


def refresh(args: Any) -> Figures:
    """A million rows. The bare pass keeps no output, so it is the least that a refresh can cost."""
    model = ready_model("Centroids", 64)
    x, y = np.random.default_rng(0).random((10**6, 64), "float32"), np.arange(10**6) % 10

    def bare(size: int) -> None:
        for start in range(0, len(x), size):
            model.layers[0].predict_on_batch(x[start : start + size])

    def extra_memory(rows: int) -> float:
        peak_gib()
        before = peak_gib()
        kc.update_centroids(model, x[:rows], y[:rows])
        return 1024 * (peak_gib() - before)

    memory = {"mib_100k_rows": extra_memory(10**5), "mib_1m_rows": extra_memory(10**6)}
    calls = {("Bare forward pass", size): partial(bare, size) for size in (2048, 8192)}
    calls["Centroids", None] = partial(kc.update_centroids, model, x, y)
    figures = fastest(in_turns(calls, 3))
    return figures | {"Centroids": figures["Centroids"] | memory}


def one_row(args: Any) -> Figures:
    """An estimator's whole answer for one of the digits, beside the peers' probabilities."""
    x, y = load_digits(return_X_y=True)
    table, calls = pd.DataFrame(x).add_prefix("p"), {}
    mixed = table.iloc[:, 20:32].astype(dict.fromkeys(["p20", "p21", "p26", "p27"], "category"))
    for form, rows in {"an array": x, "a DataFrame": table, "categories": mixed}.items():
        asked = {
            "CorelClassifier": kc.CorelClassifier(random_state=args.seed).fit(rows, y).answer,
            "MLPClassifier": MLPClassifier().fit(rows, y).predict_proba,
            "Boosted trees": HistGradientBoostingClassifier().fit(rows, y).predict_proba,
        }
        if rows is mixed:  # It would take the categories for numbers.
            del asked["MLPClassifier"]
        calls |= {f"{name}, {form}": partial(ask, rows[:1]) for name, ask in asked.items()}
    # Not in turns: one method's idle threads would slow the next one's single row.
    return {name: in_turns({name: call}, 500)[name] for name, call in calls.items()}


def importing(args: Any) -> Figures:
    program = "import keras, timeit; print(timeit.timeit('import keras_corel', number=1))"
    taken = subprocess.check_output([sys.executable, "-c", program])
    return {"After keras": {"seconds": float(taken)}}


JOBS: dict[str, Callable[[Any], Figures]] = {
    "fit-600-rows": partial(races.table_fits, 600),
    "fit-tables": partial(races.table_fits, None),
    **{f"race-{name}": partial(races.to_accuracy, name) for name in races.EPOCHS},
    **{f"cnn-{x}": partial(training_speed.cnn_epoch, x) for x in ("tf.data", "folder")},
    "monitoring": training_speed.monitoring,
    "70k-classes": partial(many_classes.epoch, 70_000, many_classes.EXACT + many_classes.SAMPLED),
    "700k-classes": partial(many_classes.epoch, 700_000, ["Sampled rivals"]),
    "answer-1": one_row,
    "predict-1": partial(predict, 1),
    "predict-100k": partial(predict, 100_000),
    "refresh-1m": refresh,
    "import": importing,
}


def main() -> None:
    args = parser(__doc__, list(JOBS), seeds=3).parse_args()
    results = Results(args.out, f"speed_{BACKEND}", args.sets)
    for name in args.sets:
        for seed in range(args.seeds):
            args.seed = seed
            keras.backend.clear_session()
            keras.utils.set_random_seed(args.seed)
            for method, figures in JOBS[name](args).items():
                results.add(data=name, method=method, seed=args.seed, **figures)
    results.show("seconds", "fit_seconds", "accuracy", "gib")


if __name__ == "__main__":
    main()
