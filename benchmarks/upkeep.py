"""Merging, retraining and prediction sets beside softmax, and ten rounds of changes.

Each seed trains on another four fifths of the classes. A random half of the validation rows
calibrates the prediction sets of each method, and the softmax network picks its epoch on the rest.
"""

import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from mapie.classification import SplitConformalClassifier
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin

import keras_corel as kc
from benchmarks.common import Results, data_for, parser
from benchmarks.data import Data, Rows, only_classes, shots, shuffled_classes
from benchmarks.networks import RECIPES, Function, train_keras
from benchmarks.open_set import old_and_new
from keras_corel.data.augmentation import augment_classes
from keras_corel.data.batches import Batch
from keras_corel.encoders.dense import WIDE_INPUT_WIDTH

Figures = Iterator[tuple[str, dict[str, float]]]
# On validation rows, these traded old classes against new ones about as `retrain` does.
_STEPS, _SHARE_OF_RATE, _MARGIN = 600, 0.25, 0.4


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def fresh(rows: Rows, seed: int, **settings: Any) -> kc.CorelClassifier:
    return kc.CorelClassifier(random_state=seed, verbose=0, **settings).fit(*rows)


def copy_of(estimator: kc.CorelClassifier) -> kc.CorelClassifier:
    return pickle.loads(pickle.dumps(estimator))


def merging(corel: kc.CorelClassifier, old: Data) -> Figures:
    """Classes 0 and 1 become one, and so do 2 and 3, and so on. Accuracy is on their rows."""
    x, y = (part[old.test[1] < 10] for part in old.test)
    merged = copy_of(corel)
    for first in range(0, 10, 2):
        merged.merge_classes([first, first + 1], into=first)
    yield "The two names, mapped", {"merged": (corel.predict(x) // 2 == y // 2).mean()}
    yield "merge_classes", {"merged": (merged.predict(x) == y // 2 * 2).mean()}


class _Softmax(ClassifierMixin, BaseEstimator):
    """A trained network, as MAPIE takes one."""

    def __init__(self, logits: Function, count: int) -> None:
        self.logits, self.count, self.classes_ = logits, count, np.arange(count)

    def fit(self, x: np.ndarray, y: np.ndarray) -> _Softmax:
        return self

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return softmax(self.logits(x).astype("float64"), axis=1)

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.logits(x).argmax(axis=1)


def sets(corel: kc.CorelClassifier, logits: Function, old: Data) -> Figures:
    held, (x, y) = [part[1::2] for part in old.val], old.test
    corel = copy_of(corel).calibrate(*held)
    for coverage in (0.95, 0.99):
        found = corel.prediction_sets(x, coverage)
        inside = np.mean([label in labels for label, labels in zip(y, found, strict=True)])
        size = np.mean(list(map(len, found)))
        yield f"prediction_sets at {coverage}", {"coverage": inside, "size": size}
        peer = SplitConformalClassifier(_Softmax(logits, old.num_classes), coverage, "lac")
        member = peer.conformalize(*held).predict_set(x)[1][..., 0]
        inside, size = member[np.arange(len(y)), y].mean(), member.sum(axis=1).mean()
        yield f"MAPIE on softmax at {coverage}", {"coverage": inside, "size": size}


def retraining(corel: kc.CorelClassifier, encode: Any, data: Data, name: str, seed: int) -> Figures:
    (x, y), count = data.train, len(corel.classes_)
    new, kept = shots(y, 5, seed), shots(y, 100, seed)
    new, kept = new[y[new] >= count], kept[y[kept] < count]
    same, every = np.r_[kept, new], np.r_[np.flatnonzero(y < count), new]
    ours, other = copy_of(corel), copy_of(corel)
    ways = {
        "add_classes": lambda: other.add_classes(x[new], y[new]).predict,
        "retrain": lambda: ours.retrain(x[same], y[same], seed=seed).predict,
        "A fresh fit on all old rows": lambda: (
            fresh((x[every], y[every]), seed, priors="uniform").predict
        ),
        "Class-weighted softmax, trained on": lambda: _softmax_trained_on(
            encode.__self__, Data((x[same], y[same]), data.val, data.test), name
        ),
    }
    for method, way in ways.items():
        predict, seconds = timed(way)
        yield method, old_and_new(predict(data.test[0]), data.test[1], count) | {"seconds": seconds}


def _softmax_trained_on(encoder: keras.Model, data: Data, name: str) -> Function:
    """From its present weights, with a new output layer that starts as the class means.

    It gets the variants of rows and the margin that `retrain` gives a class of few rows.
    """
    x, y = data.train
    head = keras.layers.Dense(data.num_classes)
    model, rows = keras.Sequential([encoder, head]), encoder.predict_on_batch(x)
    means = np.stack([rows[y == label].mean(axis=0) for label in range(data.num_classes)], axis=1)
    means = means - rows.mean(axis=0)[:, None]
    means *= 10 / np.linalg.norm(means, axis=0) / np.linalg.norm(means, axis=0).mean()
    head.set_weights([means, -rows.mean(axis=0) @ means])
    counts, rng = np.bincount(y), np.random.default_rng(0)
    if x.shape[1] < WIDE_INPUT_WIDTH:
        x, y, _ = augment_classes(Batch(x, y, np.ones(len(y))), np.flatnonzero(counts < 30), rng)
    chances = 1 / np.bincount(y)[y]
    drawn = rng.choice(len(y), 128 * _STEPS, p=chances / chances.sum())
    margins = (_MARGIN * np.log(counts / counts.max())).astype("float32")
    rate = keras.optimizers.schedules.CosineDecay(RECIPES[name].rate * _SHARE_OF_RATE, _STEPS)
    entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), lambda y, logits: entropy(y, logits + margins))
    model.fit(x[drawn], y[drawn], 128, verbose=0)
    return lambda rows: model.predict_on_batch(rows).argmax(axis=1)


def ten_rounds(data: Data, seed: int) -> Figures:
    start = fresh(only_classes(data, data.num_classes - 10 * (data.num_classes // 26)).train, seed)
    most = np.bincount(data.train[1]).max()
    sizes = {"all rows": most} | ({"100 rows a class": 100} if most > 100 else {})
    models = {f"Ten rounds on {name}": copy_of(start) for name in sizes}
    for model, size in zip(models.values(), sizes.values(), strict=True):
        labels = _change_ten_times(model, data, size, seed)
    train, held, test = (
        (x[labels[y] >= 0], labels[y][labels[y] >= 0]) for x, y in (data.train, data.val, data.test)
    )
    for method, model in (models | {"A fresh fit": fresh(train, seed)}).items():
        figures = {"accuracy": model.score(*test), "accepted": model.is_known(test[0]).mean()}
        found = model.calibrate(*held).prediction_sets(test[0])
        covered = np.mean([label in x for label, x in zip(test[1], found, strict=True)])
        yield method, figures | {"covered": covered}


def _change_ten_times(corel: kc.CorelClassifier, data: Data, size: int, seed: int) -> np.ndarray:
    """Each round adds classes, merges or removes one, and retrains on `size` rows of each old one.

    Returns what each class has become, with -1 for none.
    """
    (x, y), step, rng = data.train, data.num_classes // 26, np.random.default_rng(seed)
    labels = np.arange(data.num_classes)
    for turn, count in enumerate(range(len(corel.classes_), data.num_classes, step)):
        new = (y >= count) & (y < count + step)
        corel.add_classes(x[new], y[new])
        first, second = rng.choice(corel.classes_[corel.classes_ < count], 2, replace=False)
        if turn % 2:
            corel.remove_class(first)
        else:
            corel.merge_classes([first], into=second)
        labels[labels == first] = -1 if turn % 2 else second
        rows = shots(y, size, seed + turn)
        rows = np.r_[rows[(y[rows] < count) & (labels[y[rows]] >= 0)], np.flatnonzero(new)]
        corel.retrain(x[rows], y[rows], seed=turn)
    return labels


def one_seed(name: str, data: Data, seed: int, parts: list[str]) -> Figures:
    if "edits" in parts:
        old = only_classes(data, data.num_classes * 4 // 5)
        order = np.random.default_rng(seed).permutation(len(old.val[1]))
        old = replace(old, val=tuple(part[order] for part in old.val))
        corel, halved = fresh(old.train, seed), replace(old, val=tuple(x[::2] for x in old.val))
        logits, encode = train_keras(halved, RECIPES[name], seed, softmax=True)
        yield from merging(corel, old)
        yield from sets(corel, logits, old)
        yield from retraining(corel, encode, data, name, seed)
    if "rounds" in parts:
        yield from ten_rounds(data, seed)


def main() -> None:
    arguments = parser(__doc__, ["letter", "clinc150"], seeds=3)
    arguments.add_argument("--parts", nargs="+", choices=("edits", "rounds"))
    args = arguments.parse_args()
    for part in args.parts or ("edits", "rounds"):
        results = Results(args.out, f"upkeep_{part}", args.sets)
        for name in args.sets:
            for seed in range(args.seeds):
                data = shuffled_classes(data_for(name, args), seed)
                for method, figures in one_seed(name, data, seed, [part]):
                    results.add(data=name, method=method, seed=seed, **figures)
        results.show("merged", "coverage", "size", "old", "new", "seconds")
        results.show("accuracy", "accepted", "covered")


if __name__ == "__main__":
    main()
