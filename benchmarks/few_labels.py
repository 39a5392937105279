"""Self-training with a few labels a class, beside scikit-learn's methods. Nothing is tuned.

The pool is the rest of the training rows: as it is, skewed 10 to 1, or with the labels and test
rows of 30% of the classes taken away, so that their rows are foreign.
"""

import argparse
from collections.abc import Callable

import keras
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier

import keras_corel as kc
from benchmarks import defaults
from benchmarks.common import Results, data_for, macro_f1, parser
from benchmarks.data import TABLES, Data, only_classes, shots, shuffled_classes, table

TEXT, PICTURES = ["banking77", "clinc150"], ["fashion", "omniglot"]
POOLS = ["plain", "skewed", "foreign"]
_PICTURE_ROWS = 4000


def rows_for(name: str, seed: int, args: argparse.Namespace) -> Data:
    """Any set as a table. Pictures become rows of pixels."""
    if name in TABLES:
        data = table(name, seed, args.data_dir)
        return Data(data.train, data.val, data.val) if args.validation else data
    if name not in PICTURES:
        return data_for(name, args)
    data = defaults.data_of(name, args)
    parts = (data.train, data.val, data.test)
    return Data(*((x[:_PICTURE_ROWS].reshape(-1, 784), y[:_PICTURE_ROWS]) for x, y in parts))


def encoder_for(name: str) -> Callable[[int], keras.Model] | None:
    """A small CNN for pictures. For the rest, the estimator chooses."""

    def cnn(width: int) -> keras.Model:
        layers = [keras.layers.Reshape((28, 28, 1)), defaults.cnn(defaults.JOBS["fashion"].filters)]
        return keras.Sequential([keras.Input((width,)), *layers])

    return cnn if name in PICTURES else None


def task(data: Data, count: int, pool: str, seed: int) -> Data:
    """Training rows with -1 for each hidden label, and the test rows of the known classes."""
    data = shuffled_classes(data, seed)
    x, y = data.train
    known = round(0.7 * data.num_classes) if pool == "foreign" else data.num_classes
    labelled = np.isin(np.arange(len(y)), shots(y, count, seed)) & (y < known)
    chance = 10.0 ** (-y / (known - 1)) if pool == "skewed" else 1
    kept = labelled | (np.random.default_rng(seed).random(len(y)) < chance)
    rest = only_classes(data, known)
    return Data((x[kept], np.where(labelled, y, -1)[kept]), rest.val, rest.test)


def main() -> None:
    arguments = parser(__doc__, [*TEXT, "pendigits", "letter", *PICTURES, *TABLES], seeds=3)
    arguments.add_argument("--pools", nargs="+", choices=POOLS, default=POOLS[:1])
    args = arguments.parse_args()
    names = [f"{name}, {pool}" for name in args.sets for pool in args.pools]
    results = Results(args.out, "few_labels", names)
    for name in args.sets:
        for pool, seed in ((pool, seed) for pool in args.pools for seed in range(args.seeds)):
            data = task(rows_for(name, seed, args), 5 if name in TEXT else 10, pool, seed)
            (x, y), (x_test, y_test) = data.train, data.test
            options = {"encoder": encoder_for(name), "random_state": seed, "verbose": 0}
            # Embeddings are short, so logistic regression needs a weak penalty to be confident.
            logistic = LogisticRegression(alpha=0.01 if name in TEXT else 1, max_iter=100)
            methods = {
                "Labelled rows only": kc.CorelClassifier(**options),
                "Self-training": kc.SemiSupervisedCorelClassifier(**options),
            }
            if pool == "plain":
                methods |= {
                    "SelfTrainingClassifier": SelfTrainingClassifier(logistic, max_iter=5),
                    "LabelSpreading": LabelSpreading("knn", n_neighbors=10, alpha=0.9),
                }
            for method, model in methods.items():
                rows = y >= 0 if method == "Labelled rows only" else slice(None)
                labels = model.fit(x[rows], y[rows]).predict(x_test)
                found = {"accuracy": np.mean(labels == y_test), "f1": macro_f1(y_test, labels)}
                results.add(data=f"{name}, {pool}", method=method, seed=seed, **found)
    results.show("accuracy", "f1")


if __name__ == "__main__":
    main()
