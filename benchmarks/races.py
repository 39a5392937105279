"""The speed benchmark's races: from the call to the labels, each run in a new process."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

import keras_corel as kc
from benchmarks.data import TABLES, Data, load, table
from benchmarks.networks import RECIPES, keras_model, train_metric_learning
from benchmarks.timing import XLA_CHOICES, Figures, afresh

EPOCHS = {"letter": (5, 15, 40), "banking77": (2, 4, 8), "clinc150": (1, 3, 6)}
_STEPS_THAT_REPAY_XLA = 2000


def _timed(method: Callable[[Data], np.ndarray], data: Data) -> dict[str, float]:
    start = time.perf_counter()
    labels = method(data)
    return {"seconds": time.perf_counter() - start, "accuracy": np.mean(labels == data.test[1])}


def _estimator(model: Any, data: Data) -> np.ndarray:
    return model.fit(*data.train).predict(data.test[0])


def _keras(name: str, softmax: bool, epochs: int, data: Data) -> np.ndarray:
    recipe = replace(RECIPES[name], epochs=epochs)
    model, long = keras_model(data, recipe, softmax), recipe.steps(data) >= _STEPS_THAT_REPAY_XLA
    model.compile(model.optimizer, model.loss, jit_compile=XLA_CHOICES[-long])
    update = [] if softmax else [kc.CentroidUpdate()]
    model.fit(*data.train, recipe.batch_size, epochs, 0, update)
    return model.predict_on_batch(data.test[0]).argmax(axis=1)


def _normalized_softmax(name: str, epochs: int, seed: int, data: Data) -> np.ndarray:
    recipe = replace(RECIPES[name], epochs=epochs)
    scores, _ = train_metric_learning(data, recipe, seed, "NormalizedSoftmaxLoss", keep_best=False)
    return scores(data.test[0]).argmax(axis=1)


def to_accuracy(name: str, args: Any) -> Figures:
    """Each network at three lengths of its schedule. A race picks among them, so it is judged on
    validation rows."""
    data = load(name, args.data_dir)
    methods = {
        "RBF-SVM": partial(_estimator, SVC(C=10, cache_size=2000)),
        "Extra trees": partial(_estimator, ExtraTreesClassifier(n_jobs=-1, random_state=args.seed)),
        "Logistic regression": partial(_estimator, LogisticRegression(alpha=0.01, max_iter=200)),
    }
    del methods["Logistic regression" if name == "letter" else "Extra trees"]
    for epochs in EPOCHS[name]:
        methods |= {
            f"Centroids, {epochs}": partial(_keras, name, False, epochs),
            f"Keras softmax, {epochs}": partial(_keras, name, True, epochs),
            f"NormalizedSoftmax, {epochs}": partial(_normalized_softmax, name, epochs, args.seed),
        }
    data = Data(data.train, data.val, data.val)
    return {key: afresh(args.seed, _timed, method, data) for key, method in methods.items()}


def _fit_alone(model: Any, data: Data) -> dict[str, float]:
    start = time.perf_counter()
    model.fit(*data.train)
    return {"seconds": time.perf_counter() - start, "accuracy": model.score(*data.test)}


def table_fits(most_rows: int | None, args: Any) -> Figures:
    """The median time and the mean test accuracy over the sixteen tables."""
    methods = {
        "CorelClassifier": kc.CorelClassifier(random_state=args.seed),
        "MLPClassifier": MLPClassifier(random_state=args.seed),
        "Boosted trees": HistGradientBoostingClassifier(random_state=args.seed),
    }
    runs: dict[str, list[dict[str, float]]] = {method: [] for method in methods}
    for name in TABLES:
        data = table(name, args.seed, args.data_dir)
        parts = [data.train] if args.validation else [data.train, data.val]
        train = tuple(np.concatenate(x)[:most_rows] for x in zip(*parts, strict=True))
        data = replace(data, train=train, test=data.val if args.validation else data.test)
        for method, model in methods.items():
            runs[method].append(afresh(args.seed, _fit_alone, model, data))
    summary = {"seconds": "median", "accuracy": "mean"}
    return {method: pd.DataFrame(found).agg(summary).to_dict() for method, found in runs.items()}
