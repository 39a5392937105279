"""Rejecting unknown rows, adding classes from five examples, and calibration, beside peers.

CLINC150's unknown rows are its out-of-scope queries, and its last 30 intents by name are added.
On Letter and pen digits the last fifth of the classes are first unknown, and then added.
"""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import logsumexp, softmax
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

import keras_corel as kc
from benchmarks.common import Results, data_for, parser
from benchmarks.data import Data, clinc_text, embed, only_classes, shots
from benchmarks.networks import RECIPES, train_keras, train_metric_learning


def rejection(familiarity: Callable, known: np.ndarray, unknown: np.ndarray) -> dict[str, float]:
    inside, outside = familiarity(known), familiarity(unknown)
    truth = np.arange(len(inside) + len(outside)) < len(inside)
    accepted = (outside >= np.quantile(inside, 0.05)).mean()
    return {"accepted": accepted, "auroc": roc_auc_score(truth, np.r_[inside, outside])}


def calibration_error(probabilities: np.ndarray, y: np.ndarray) -> float:
    """Expected calibration error over 15 equal bins of confidence."""
    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == y
    bins = np.minimum((confidence * 15).astype(int), 14)
    return np.abs(np.bincount(bins, right - confidence)).sum() / len(y)


def means(rows: np.ndarray, y: np.ndarray) -> np.ndarray:
    return normalize(np.stack([rows[y == label].mean(axis=0) for label in np.unique(y)]))


def old_and_new(predicted: np.ndarray, y: np.ndarray, old: int) -> dict[str, float]:
    return {"old": (predicted == y)[y < old].mean(), "new": (predicted == y)[y >= old].mean()}


def one_seed(name: str, data: Data, unknown: np.ndarray | None, seed: int) -> dict[str, dict]:
    count = data.num_classes * 4 // 5
    old = only_classes(data, count)
    known = old if unknown is None else data
    unknown = data.test[0][data.test[1] >= count] if unknown is None else unknown
    few = shots(data.train[1], 5, seed)
    x_new, y_new = (part[few[data.train[1][few] >= count]] for part in data.train)
    x_all, y_all = np.r_[old.train[0], x_new], np.r_[old.train[1], y_new]
    x_test, y_test = data.test
    figures = {}

    def fit_corel(part: Data) -> kc.CorelClassifier:
        return (
            kc.CorelClassifier(random_state=seed, verbose=0).fit(*part.train).calibrate(*part.val)
        )

    corel = fit_corel(known)
    figures["CorelClassifier"] = rejection(corel.score_samples, known.test[0], unknown) | {
        "ece": calibration_error(corel.predict_proba(known.test[0]), known.test[1]),
        "known_accuracy": corel.score(*known.test),
    }
    corel = corel if known is old else fit_corel(old)
    start = time.perf_counter()
    corel.add_classes(x_new, y_new)
    figures["CorelClassifier"]["add_seconds"] = time.perf_counter() - start
    figures["CorelClassifier"] |= old_and_new(corel.predict(x_test), y_test, count)

    recipe = RECIPES.get(name, RECIPES["letter"])
    recipe = replace(recipe, epochs=min(recipe.epochs, 40))

    def by_nearest_row(encode: Callable) -> dict[str, float]:
        rows = normalize(encode(known.train[0]))
        return rejection(lambda x: (normalize(encode(x)) @ rows.T).max(1), known.test[0], unknown)

    for method, settings in {"Softmax": {}, "Softmax, normalised": {"normalised": True}}.items():
        logits, encode = train_keras(known, recipe, seed, True, **settings)
        scores = {
            "probability": lambda z: softmax(z, 1).max(1),
            "energy": lambda z: logsumexp(z, 1),
        }
        for kind, score in scores.items():
            parts = (logits(x).astype("float64") for x in (known.test[0], unknown))
            figures[f"{method}, {kind}"] = rejection(score, *parts)
        figures[f"{method}, nearest row"] = by_nearest_row(encode)
        probabilities, grown = (
            softmax(logits(known.test[0]), 1),
            Data((x_all, y_all), data.val, data.test),
        )
        start = time.perf_counter()
        logits, _ = train_keras(grown, recipe, seed, True, balanced=True, **settings)
        figures[method] = {
            "add_seconds": time.perf_counter() - start,
            "ece": calibration_error(probabilities, known.test[1]),
            "known_accuracy": (probabilities.argmax(axis=1) == known.test[1]).mean(),
            **old_and_new(logits(x_test).argmax(1), y_test, count),
        }

    peers = {
        "NormalizedSoftmax": lambda x: train_metric_learning(
            x, recipe, seed, "NormalizedSoftmaxLoss"
        ),
        "Raw features": lambda part: (lambda x: normalize(x) @ means(*part.train).T, lambda x: x),
    }
    for method, encoder_for in peers.items():
        scores, encode = encoder_for(known)
        inside, outside = scores(known.test[0]), scores(unknown)
        figures[method] = rejection(lambda z: z.max(axis=1), inside, outside)
        figures[method]["known_accuracy"] = (inside.argmax(axis=1) == known.test[1]).mean()
        figures[f"{method}, nearest row"] = by_nearest_row(encode)
        encode = encode if known is old else encoder_for(old)[1]
        predicted = (encode(x_test) @ means(encode(x_all), y_all).T).argmax(axis=1)
        figures[method] |= old_and_new(predicted, y_test, count)
    return figures


def main() -> None:
    args = parser(__doc__, ["clinc150", "letter", "pendigits"], seeds=3).parse_args()
    results = Results(args.out, "open_set", args.sets)
    for name in args.sets:
        data, unknown = data_for(name, args), None
        if name == "clinc150":
            text = clinc_text(args.data_dir)
            pairs = text["oos_train"] + text["oos_val"] if args.validation else text["oos_test"]
            unknown = embed([query for query, _ in pairs])
        for seed in range(args.seeds):
            for method, figures in one_seed(name, data, unknown, seed).items():
                results.add(data=name, method=method, seed=seed, **figures)
    results.show("known_accuracy", "accepted", "auroc")
    results.show("old", "new", "add_seconds", "ece")


if __name__ == "__main__":
    main()
