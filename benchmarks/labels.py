"""Finding wrong labels beside cleanlab, and choosing rows to label beside margin sampling.

cleanlab gets five-fold probabilities from logistic regression, and from a small network. Labelling
starts from two rows a class and goes on in seven rounds, with a fresh fit before each.
"""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from cleanlab.rank import get_label_quality_scores
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale

import keras_corel as kc
from benchmarks.common import Results, data_for, parser
from benchmarks.data import Data, shots, with_wrong_labels
from benchmarks.upkeep import Figures, fresh, timed

_BUDGET, _ROUNDS = 750, 7


def wrong_labels(data: Data, seed: int) -> Figures:
    (x, truth), y = data.train, with_wrong_labels(data, 0.1, seed).train[1]
    corel, fit_seconds = timed(lambda: fresh((x, y), seed))
    found, seconds = timed(lambda: corel.suspect_rows(x, y, len(y)))
    wrong = (y != truth)[found]
    figures = {"precision": average_precision_score(wrong, -np.arange(len(y))), "seconds": seconds}
    figures |= {"suggested": (found.suggested == truth[found])[wrong].mean()}
    yield "suspect_rows", figures | {"fit_seconds": fit_seconds}
    peers = {
        "logistic regression": LogisticRegression(
            alpha=0.1 if data.width > 100 else 1, max_iter=200
        ),
        "a network": MLPClassifier(256, early_stopping=True, random_state=seed),
    }
    for name, peer in peers.items():
        rows = x if data.width > 100 else scale(x)
        work = partial(cross_val_predict, peer, rows, y, cv=5, method="predict_proba")
        shares, seconds = timed(work)
        qualities = (
            get_label_quality_scores(y, shares, method=method)
            for method in ("self_confidence", "normalized_margin")
        )
        best = max(average_precision_score(y != truth, -quality) for quality in qualities)
        suggested = (shares.argmax(axis=1) == truth)[y != truth].mean()
        yield f"cleanlab, {name}", {"precision": best, "seconds": seconds, "suggested": suggested}


def labelling(data: Data, seed: int) -> Figures:
    (x, y), test, make = data.train, data.test[0], kc.CorelClassifier
    if data.width > 100:  # Sentence vectors, under names that stand for their texts.
        vectors = np.r_[x, test]
        make = partial(kc.CorelTextClassifier, lambda texts: vectors[np.array(texts, int)])
        x, test = np.split(np.arange(len(vectors)).astype(str), [len(y)])

    def fitted(rows: np.ndarray) -> kc.CorelClassifier:
        return make(random_state=seed, verbose=0).fit(x[rows], y[rows])

    def by_margin(model: kc.CorelClassifier, pool: np.ndarray, count: int) -> np.ndarray:
        shares = np.sort(model.predict_proba(pool), axis=1)
        return np.argsort(shares[:, -1] - shares[:, -2])[:count]

    def in_rounds(choose: Callable[..., np.ndarray]) -> np.ndarray:
        rows = first
        for total in np.linspace(len(first), _BUDGET, _ROUNDS + 1).round().astype(int)[1:]:
            pool = np.setdiff1d(np.arange(len(y)), rows)
            rows = np.r_[rows, pool[choose(fitted(rows), x[pool], int(total) - len(rows))]]
        return rows

    first = shots(y, 2, seed)
    others = np.random.default_rng(seed).permutation(np.setdiff1d(np.arange(len(y)), first))
    ways = {
        f"rows_to_label, {_BUDGET} labels": in_rounds(partial(kc.rows_to_label, seed=seed)),
        f"Margin sampling, {_BUDGET} labels": in_rounds(by_margin),
        f"At random, {_BUDGET} labels": np.r_[first, others][:_BUDGET],
        f"At random, {2 * _BUDGET} labels": np.r_[first, others][: 2 * _BUDGET],
    }
    for method, rows in ways.items():
        yield method, {"accuracy": fitted(rows).score(test, data.test[1])}


def main() -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    args = parser(__doc__, ["letter", "banking77", "clinc150"], seeds=3).parse_args()
    results = Results(args.out, "labels", args.sets)
    parts = {"letter": [wrong_labels, labelling], "banking77": [wrong_labels]}
    for name in args.sets:
        for part in parts.get(name, [labelling]):
            for seed in range(args.seeds):
                for method, figures in part(data_for(name, args), seed):
                    results.add(data=name, method=method, seed=seed, **figures)
    results.show("precision", "suggested", "seconds", "accuracy")


if __name__ == "__main__":
    main()
