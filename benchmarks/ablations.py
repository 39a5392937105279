"""Ablates the heuristics for added classes and rejection, on tables not used to design them.

A fifth of the classes are held out of training. Use `--validation` to decide whether one stays.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import keras
import numpy as np
import pandas as pd
from sklearn.metrics import recall_score

import keras_corel as kc
from benchmarks.common import Results, parser
from benchmarks.data import Rows, table
from keras_corel.editing import retraining
from keras_corel.similarities import few_shot, scale_search, sub_centroids, whitened

SETS = ["mfeat_fourier", "mfeat_zernike", "segmentation", "texture", "movement_libras", "yeast"]
_DRAWS = 2  # Random choices of the added samples per trained model.
_PATCHES = {
    "noise scale": patch.object(few_shot, "compute_logit_scale", lambda *_: 1.0),
    "scale search": patch.object(scale_search, "search_scales", lambda *_: 1.0),
    "overlap penalty": patch.object(whitened, "_OVERLAP_PENALTY", 0.0),
    "augmentation": patch.object(retraining, "_is_numeric_table", lambda *_: False),
    "sub-centroids": patch.object(sub_centroids, "get_samples_per_class", lambda *_: 0),
}

type Figures = dict[str, str | float]


@contextmanager
def disable(task: str, heuristics: list[str]) -> Iterator[str]:
    """Yields the name of the method."""
    with ExitStack() as stack:
        for name in heuristics:
            stack.enter_context(_PATCHES[name])
        yield ", no ".join([task, *heuristics])


def measure_recalls(method: str, model: keras.Model, test: Rows, old_count: int) -> Figures:
    x, y = test
    labels = np.unique(y)
    recalls = recall_score(y, kc.answer(model, x).label, labels=labels, average=None)
    return {
        "method": method,
        "balanced_accuracy": recalls.mean(),
        "old": recalls[labels < old_count].mean(),
        "new": recalls[labels >= old_count].mean(),
    }


def ablate_edits(
    model: keras.Model, train: Rows, test: Rows, old_count: int, rng: np.random.Generator
) -> Iterator[Figures]:
    x, y = train
    groups = [rng.permutation(np.flatnonzero(y == label)) for label in np.unique(y)[old_count:]]
    for count in (5, 30):
        added = np.concatenate([group[:count] for group in groups])
        for names in ([], ["noise scale"], ["scale search"], ["noise scale", "scale search"]):
            with disable(f"add {count}", names) as method:
                extended = kc.add_classes(model, x[added], y[added])
                yield measure_recalls(method, extended, test, old_count)

    # Add each class with some samples of a random old class, and then remove those.
    sources = [np.flatnonzero(y == rng.integers(old_count))[:10] for _ in groups]
    x_noise = x[np.concatenate(sources)]
    y_noise = np.repeat(np.unique(y[added]), [*map(len, sources)])
    for names in ([], ["overlap penalty"]):
        with disable("add 30, remove mislabeled", names) as method:
            extended = kc.add_classes(model, np.r_[x[added], x_noise], np.r_[y[added], y_noise])
            kc.remove_examples(extended, x_noise, y_noise)
            yield measure_recalls(method, extended, test, old_count)

    used = np.concatenate([np.flatnonzero(y < old_count), *(group[:5] for group in groups)])
    for names in ([], ["augmentation"]):
        with disable("retrain 5", names) as method:
            yield measure_recalls(method, kc.retrain(model, x[used], y[used]), test, old_count)


def ablate_rejection(task: str, model: keras.Model, train: Rows, test: Rows) -> Iterator[Figures]:
    """The false accept rate of the held-out classes, at 95% acceptance of the known ones."""
    x, y = test
    is_known = np.isin(y, train[1])
    for names in (["sub-centroids"], []):
        with disable(task, names) as method:
            with warnings.catch_warnings(action="ignore"):  # It clears the last calibration.
                kc.update_centroids(model, *train)
            kc.calibrate(model, x[is_known], y[is_known], accept=0.95)
            yield {"method": method, "false_accepts": kc.answer(model, x[~is_known]).known.mean()}


def run_seed(train: Rows, test: Rows, seed: int) -> Iterator[Figures]:
    keras.utils.set_random_seed(seed)
    rng = np.random.default_rng(seed)
    order = rng.permutation(train[1].max() + 1)
    train, test = ((x, order[y]) for x, y in (train, test))
    old_count = len(order) - round(len(order) / 5)
    x, y = (array[train[1] < old_count] for array in train)
    model, no_encoder = (
        keras.Sequential([encoder, kc.CentroidLayer(old_count), kc.NearestCentroid()])
        for encoder in (kc.build_encoder(x.shape[1]), keras.Input(x.shape[1:]))
    )
    model.compile("adam", kc.CorelLoss())
    model.fit(x, y, batch_size=128, epochs=15, callbacks=[kc.CentroidUpdate()], verbose=0)
    for _ in range(_DRAWS):
        yield from ablate_edits(model, train, test, old_count, rng)
    yield from ablate_rejection("trained encoder", model, (x, y), test)
    yield from ablate_rejection("raw features", no_encoder, (x, y), test)


def main() -> None:
    args = parser(__doc__, SETS, seeds=3).parse_args()
    results = Results(args.out, "ablations", args.sets)
    for name in args.sets:
        for seed in range(args.seeds):
            data = table(name, seed, args.data_dir)
            figures = run_seed(data.train, data.val if args.validation else data.test, seed)
            for method, means in pd.DataFrame(figures).groupby("method").mean().iterrows():
                results.add(data=name, method=method, seed=seed, **means.dropna())
    results.show("balanced_accuracy", "old", "new", "false_accepts")


if __name__ == "__main__":
    main()
