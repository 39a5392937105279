"""Every public call at a usual size and at ten times its rows, and memory over repeated calls."""

import gc
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import keras_tuner
import psutil
from sklearn.datasets import make_blobs

import keras_corel as kc
from benchmarks.common import Results, parser
from benchmarks.timing import peak_gib, seconds
from keras_corel import plots


def calls(rows: int, folder: Path) -> dict[str, Callable[[], Any]]:
    """32 columns and 20 classes, of which 15 are known."""
    pool, truth = make_blobs(rows, 32, centers=20, cluster_std=8, random_state=0)
    x, y = pool[truth < 15], truth[truth < 15]
    estimator = kc.CorelClassifier(random_state=0, verbose=0)
    model = keras.Sequential(
        [kc.build_encoder(32, [128]), kc.CentroidLayer(15), kc.NearestCentroid()]
    )
    model.compile("adam", kc.CorelLoss())
    tcp = kc.TcpModel(kc.build_encoder(32, [128]), 15)
    tcp.compile("adam")
    space = {
        "encoder": "mlp",
        "width": 128,
        "depth": 1,
        "similarity": "whitened",
        "centroids": "stored",
    }
    tuner = keras_tuner.GridSearch(
        kc.CorelHyperModel(32, 15, space), "val_accuracy", 1, directory=folder
    )
    new = pool[truth >= 15], truth[truth >= 15]
    tasks = {
        "calibrate": lambda m: kc.calibrate(m, x, y),
        "answer": lambda m: kc.answer(m, pool),
        "top_k": lambda m: kc.top_k(m, pool),
        "prediction_sets": lambda m: kc.prediction_sets(m, pool),
        "nearest_rows": lambda m: kc.nearest_rows(m, pool[:10], x, y),
        "suspect_rows": lambda m: kc.suspect_rows(m, x, y),
        "rows_to_label": lambda m: kc.rows_to_label(m, pool, 100),
        "discover_classes": lambda m: kc.discover_classes(m, pool),
        "serving_model": lambda m: kc.serving_model(m, "answer").predict(pool, 4096, verbose=0),
        "add_classes": lambda m: kc.add_classes(m, *new),
        "retrain": lambda m: kc.retrain(m, pool, truth),
        "add_examples": lambda m: kc.add_examples(m, x, y),
        "remove_examples": lambda m: kc.remove_examples(m, x, y),
    }
    return {
        "fit, Keras": lambda: model.fit(x, y, 128, callbacks=[kc.CentroidUpdate()], verbose=0),
        "fit, estimator": lambda: estimator.fit(x, y),
        **{
            f"{name}, {kind}": partial(task, trained)
            for name, task in tasks.items()
            for kind, trained in {"Keras": model, "estimator": estimator}.items()
        },
        "plots.latent_space": lambda: plots.latent_space(
            kc.representations(model, x), y, model.layers[1].centroids.numpy()
        ),
        "Save and load, estimator": lambda: (
            estimator.save(folder / "e.keras"),
            kc.load(folder / "e.keras"),
        ),
        "Save and load, Keras": lambda: (
            model.save(folder / "m.keras"),
            keras.saving.load_model(folder / "m.keras"),
        ),
        "self_train, 2 epochs": lambda: kc.self_train(
            model, x[:300], y[:300], pool, epochs=2, verbose=0
        ),
        "TCP, 1 epoch": lambda: tcp.fit(kc.TcpBatches(x[:300], y[:300], pool), verbose=0),
        "merge_classes, Keras": lambda: kc.merge_classes(model, [0, 1], 0),
        "merge_classes, estimator": lambda: estimator.merge_classes([0, 1], 0),
        "A tuner trial, 1 epoch": lambda: tuner.search(
            x, y, validation_split=0.1, epochs=1, verbose=0
        ),
    }


def mebibytes() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def growth(folder: Path) -> dict[str, float]:
    """MiB that each repeat adds, once the first ten are done."""
    x, y = make_blobs(2000, 32, centers=5, random_state=0)
    model = keras.Sequential([kc.build_encoder(32), kc.CentroidLayer(5), kc.NearestCentroid()])
    model.compile("adam", kc.CorelLoss())
    hypermodel = kc.CorelHyperModel(32, 5, {"width": 128, "last_width": 64})
    tuner = keras_tuner.RandomSearch(hypermodel, "val_accuracy", 1, seed=1, directory=folder)

    def trial() -> None:
        tuner.oracle.max_trials = len(tuner.oracle.trials) + 1
        tuner.search(x, y, validation_split=0.1, epochs=1, verbose=0)

    found = {}
    for name, call in {
        "fit": lambda: model.fit(x, y, 256, callbacks=[kc.CentroidUpdate()], verbose=0),
        "predict": lambda: kc.top_k(model, x),
        "add_classes": lambda: kc.top_k(kc.add_classes(model, x[:5]), x[:5]),
        "A tuner trial": trial,
    }.items():
        sizes = [(call(), mebibytes())[1] for _ in range(50)]
        found[name] = (sizes[-1] - sizes[9]) / 40
    return found


def main() -> None:
    sizes = {"50,000 rows": 50_000, "500,000 rows": 500_000}
    args = parser(__doc__, [*sizes, "repeats"], made_up=True).parse_args()
    results = Results(args.out, "scale", args.sets)
    for name in args.sets:
        with tempfile.TemporaryDirectory() as folder:
            if name == "repeats":
                for method, added in growth(Path(folder)).items():
                    results.add(data=name, method=method, mib_a_call=added)
                continue
            for method, call in calls(sizes[name], Path(folder)).items():
                results.add(data=name, method=method, seconds=seconds(call), gib=peak_gib())
    results.show("seconds", "gib", "mib_a_call")


if __name__ == "__main__":
    main()
