"""The estimators with their defaults, beside another checkout of this package.

`--baseline DIRECTORY` runs every job again with the package in that directory. Text and image jobs
use the default encoders' embeddings from a cache, so their times exclude encoding.
"""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

import keras_corel as kc
from benchmarks.common import Results, data_for, macro_f1, parser
from benchmarks.data import TABLES, only_classes, shots, table, with_wrong_labels
from benchmarks.embedding_cache import make_image_encoder, make_text_encoder
from benchmarks.raw_data import INTENTS, grocery, intents

type Figures = Iterator[tuple[str, dict[str, float]]]
type Splits = dict[str, pd.DataFrame]


@cache
def load_texts(data_directory: Path | None, validation: bool) -> tuple[dict[str, Splits], Callable]:
    """The intent datasets with the splits to score as "test" and "oos_test", and their encoder."""
    sets = {name: intents(name, data_directory) for name in INTENTS}
    frames = [frame for splits in sets.values() for frame in splits.values()]
    texts = pd.concat([*(f.text for f in frames), *(f.label.str.replace("_", " ") for f in frames)])
    banking, clinc = sets.values()
    if validation:
        banking["test"], clinc["test"] = banking["val"], clinc["val"]
        clinc["oos_test"] = pd.concat([clinc["oos_train"], clinc["oos_val"]])
    else:  # Banking77's validation samples are part of its published training split.
        banking["train"] = pd.concat([banking["train"], banking["val"]])
    return sets, make_text_encoder([*texts, "asdfgh", "other", "card"])


def fit_router(encoder: Callable, train: pd.DataFrame, seed: int) -> kc.CorelTextClassifier:
    router = kc.CorelTextClassifier(encoder, random_state=seed, verbose=0)
    return router.fit(train.text, train.label)


def measure_false_accepts(known: np.ndarray, unknown: np.ndarray) -> float:
    """The fraction of `unknown` scores that reach the fifth percentile of the `known` ones."""
    return float(np.mean(unknown >= np.quantile(known, 0.05)))


def measure_rejection(
    router: kc.CorelTextClassifier, train: pd.DataFrame, known: pd.Series, unknown: pd.Series
) -> dict[str, float]:
    stored = router.encode(train.text)
    nearest = [(router.encode(texts) @ stored.T).max(axis=1) for texts in (known, unknown)]
    return {
        "false_accepts": measure_false_accepts(*map(router.score_samples, (known, unknown))),
        "nearest_neighbor_false_accepts": measure_false_accepts(*nearest),
        "known_accepted": router.is_known(known).mean(),
        "unknown_accepted": router.is_known(unknown).mean(),
    }


def run_all_labels(args: argparse.Namespace, seed: int) -> Figures:
    sets, encoder = load_texts(args.data_dir, args.validation)
    for name, splits in sets.items():
        train, test = splits["train"], splits["test"]
        start = time.process_time()
        router = fit_router(encoder, train, seed)
        figures = {"cpu_seconds": time.process_time() - start}
        figures["accuracy"] = router.score(test.text, test.label)
        with tempfile.TemporaryDirectory() as directory:
            router.save(path := Path(directory, "router.keras"))
            figures["file_mib"] = path.stat().st_size / 2**20
        if name == "clinc150":
            figures |= measure_rejection(router, train, test.text, splits["oos_test"].text)
        else:
            figures |= measure_corrections(router, test, seed)
        yield name, figures


def measure_corrections(
    router: kc.CorelTextClassifier, test: pd.DataFrame, seed: int
) -> dict[str, float]:
    errors = test[router.predict(test.text) != test.label]
    errors = errors.sample(min(60, len(errors)), random_state=seed)
    others = test.drop(errors.index)
    figures = {}
    for method in ("add_examples", "correct_predictions"):
        if not hasattr(router, method):
            continue
        edited = getattr(copy.deepcopy(router), method)(errors.text, errors.label)
        figures[f"{method}_fixed"] = 60 * edited.score(errors.text, errors.label)
        before, after = (model.score(others.text, others.label) for model in (router, edited))
        figures[f"{method}_others_change"] = after - before
    if hasattr(router, "correct_predictions"):
        seconds = []
        for text, label in errors[:20].to_numpy():
            start = time.perf_counter()
            router.correct_predictions([text], [label])
            seconds.append(time.perf_counter() - start)
        figures["correction_ms"] = 1000 * np.median(seconds)
    return figures


def run_skewed(args: argparse.Namespace, seed: int) -> Figures:
    """Six card intents as one class, twelve with 80 down to 1 messages, and a mixed class."""
    sets, encoder = load_texts(args.data_dir, args.validation)
    train, test = sets["banking77"]["train"], sets["banking77"]["test"]
    labels = np.random.default_rng(seed).permutation(np.unique(train.label)).tolist()
    cards = [label for label in labels if "card" in label][:6]
    others = [label for label in labels if label not in cards]
    sizes = dict(zip(others, np.geomspace(80, 1, 12).round().astype(int), strict=False))
    train = train.sample(frac=1, random_state=seed)
    train = pd.concat(
        [
            train[train.label.isin(cards)][:750].assign(label="card"),
            *(train[train.label == label][:size] for label, size in sizes.items()),
            train[train.label.isin(others[12:])][:30].assign(label="other"),
        ]
    )
    test = test.assign(label=test.label.mask(test.label.isin(cards), "card"))
    test = test[test.label.isin(["card", *sizes])]
    weights = test.label.map(train.label.value_counts() / test.label.value_counts())
    test = test.sample(2000, replace=True, weights=weights, random_state=seed)
    router = fit_router(encoder, train, seed)
    figures = measure_rejection(router, train, test.text, sets["clinc150"]["oos_test"].text)
    yield "skewed", figures | {"accuracy": router.score(test.text, test.label)}


def run_added_classes(args: argparse.Namespace, seed: int) -> Figures:
    """A fifth of Banking77's intents are added from five messages each, or from their names."""
    sets, encoder = load_texts(args.data_dir, args.validation)
    train, test = sets["banking77"]["train"], sets["banking77"]["test"]
    added = np.random.default_rng(seed).permutation(np.unique(train.label))[:16].tolist()
    router = fit_router(encoder, train[~train.label.isin(added)], seed)
    examples = train[train.label.isin(added)].groupby("label").sample(5, random_state=seed)
    is_added = test.label.isin(added).to_numpy()
    models = {
        "added": kc.add_classes(router, examples.text, examples.label),
        "described": router.add_classes(descriptions=added),
    }
    for name, model in models.items():
        label, _, known = model.answer(test.text)
        is_correct = (label == test.label).to_numpy()
        figures = {"old": is_correct[~is_added].mean(), "new": is_correct[is_added].mean()}
        figures["known_accepted"] = known[is_added].mean()
        figures["unknown_accepted"] = model.is_known(sets["clinc150"]["oos_test"].text).mean()
        yield f"banking77, {name}", figures


def run_five_shot(args: argparse.Namespace, seed: int) -> Figures:
    sets, encoder = load_texts(args.data_dir, args.validation)
    for name, splits in sets.items():
        label, _, known = fit_router(encoder, splits["five"], seed).answer(splits["test"].text)
        accuracy = np.mean(label == splits["test"].label)
        yield f"{name}, five-shot", {"accuracy": accuracy, "known_accepted": known.mean()}


def run_latency(args: argparse.Namespace, seed: int) -> Figures:
    """One `answer` for a new message, with the real default encoder."""
    splits = intents("banking77", args.data_dir)
    router = kc.CorelTextClassifier(random_state=seed, verbose=0)
    router.fit(splits["five"].text, splits["five"].label)
    seconds = []
    for text in splits["val"].text[300 * seed : 300 * (seed + 1)]:
        start = time.perf_counter()
        router.answer([text])
        seconds.append(time.perf_counter() - start)
    yield "one answer", {"answer_ms": 1000 * np.median(seconds)}


def run_photos(args: argparse.Namespace, seed: int) -> Figures:
    directory = grocery(args.data_dir)
    splits = ("train", "val" if args.validation else "test")
    (paths, labels), (test_paths, test_labels) = (
        kc.CorelImageClassifier.list_folder(directory / split) for split in splits
    )
    encoder, images = make_image_encoder([str(path) for path in (*paths, *test_paths)])
    labels = np.array(labels)
    for name, indices in {"all": np.arange(len(paths)), "five": shots(labels, 5, seed)}.items():
        sorter = kc.CorelImageClassifier(encoder, random_state=seed, verbose=0)
        label, _, known = sorter.fit(images[indices], labels[indices]).answer(images[len(paths) :])
        accuracy = np.mean(label == test_labels)
        yield f"grocery, {name}", {"accuracy": accuracy, "known_accepted": known.mean()}


def run_tables(args: argparse.Namespace, seed: int) -> Figures:
    rows = []
    for name in TABLES:
        data = table(name, seed, args.data_dir)
        both = [np.concatenate(parts) for parts in zip(data.train, data.val, strict=True)]
        train, (x, y) = (data.train, data.val) if args.validation else (both, data.test)
        start = time.process_time()
        model = kc.CorelClassifier(random_state=seed, verbose=0).fit(*train)
        seconds = time.process_time() - start
        label, _, known = model.answer(x)
        rows.append((np.mean(label == y), macro_f1(y, label), known.mean(), seconds))
    names = ("accuracy", "f1", "known_accepted", "cpu_seconds")
    yield "sixteen tables", dict(zip(names, np.mean(rows, axis=0), strict=True))


def run_open_set(args: argparse.Namespace, seed: int) -> Figures:
    """The last fifth of the classes are first unknown, and then added from five samples each."""
    for name in ("pendigits", "letter"):
        data = data_for(name, args)
        count = data.num_classes * 4 // 5
        old = only_classes(data, count)
        model = kc.CorelClassifier(random_state=seed, verbose=0).fit(*old.train)
        x, y = data.test
        scores = model.score_samples(x)
        figures = {"accuracy": model.score(*old.test)}
        figures["false_accepts"] = measure_false_accepts(scores[y < count], scores[y >= count])
        figures["known_accepted"] = model.is_known(old.test[0]).mean()
        indices = shots(data.train[1], 5, seed)[5 * count :]
        is_correct = model.add_classes(*(part[indices] for part in data.train)).predict(x) == y
        figures |= {"old": is_correct[y < count].mean(), "new": is_correct[y >= count].mean()}
        yield name, figures


def run_few_labels(args: argparse.Namespace, seed: int) -> Figures:
    """Five labels per class on Banking77's embeddings, and ten on each table."""
    scores = {}
    for name in ("banking77", "pendigits", "letter", *TABLES):
        data = table(name, seed, args.data_dir) if name in TABLES else data_for(name, args)
        (x, y), (x_test, y_test) = data.train, data.val if args.validation else data.test
        is_labelled = np.isin(np.arange(len(y)), shots(y, 5 if name == "banking77" else 10, seed))
        supervised = kc.CorelClassifier(random_state=seed, verbose=0)
        self_trained = kc.SemiSupervisedCorelClassifier(random_state=seed, verbose=0)
        supervised.fit(x[is_labelled], y[is_labelled])
        self_trained.fit(x, np.where(is_labelled, y, -1))
        scores[name] = [macro_f1(y_test, m.predict(x_test)) for m in (supervised, self_trained)]
    scores["sixteen tables"] = np.mean([scores.pop(name) for name in TABLES], axis=0)
    for name, (f1, self_trained_f1) in scores.items():
        yield f"{name}, few labels", {"f1": f1, "self_trained_f1": self_trained_f1}


def run_label_audit(args: argparse.Namespace, seed: int) -> Figures:
    """A tenth of the training labels are wrong."""
    for name in ("banking77", "letter"):
        data = data_for(name, args)
        x, y = with_wrong_labels(data, 0.1, seed).train
        model = kc.CorelClassifier(random_state=seed, verbose=0).fit(x, y)
        start = time.process_time()
        is_wrong = (y != data.train[1])[model.suspect_rows(x, y, len(y))]
        figures = {"cpu_seconds": time.process_time() - start}
        figures["precision"] = average_precision_score(is_wrong, -np.arange(len(y)))
        yield f"{name}, label audit", figures


JOBS = {name.removeprefix("run_"): job for name, job in globals().items() if name[:4] == "run_"}


def main() -> None:
    arguments = parser(__doc__, list(JOBS), seeds=3)
    arguments.add_argument("--baseline", type=Path, help="another checkout of this package")
    arguments.add_argument("--name", default="current", help="this checkout's name in the results")
    args = arguments.parse_args()
    results = Results(args.out, f"estimators_{args.name}", args.sets)
    for job in args.sets:
        for seed in range(args.seeds):
            for task, figures in JOBS[job](args, seed):
                results.add(data=job, method=task, seed=seed, **figures)
    rows = pd.read_json(results.path, lines=True).drop(columns=["data", "seed"])
    rows = rows.melt("method").dropna().groupby(["method", "variable"], sort=False).value
    print(rows.agg(["mean", "std"]).sort_index().round(4).to_string())
    if args.baseline is not None and args.name != "baseline":
        # `-P` keeps the working directory, and so this package, off the import path.
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "keras_corel").symlink_to(args.baseline.resolve() / "keras_corel")
            search_path = os.pathsep.join([directory, str(Path(__file__).parent.parent)])
            command = [sys.executable, "-P", "-m", "benchmarks.estimators", *sys.argv[1:]]
            environment = os.environ | {"PYTHONPATH": search_path}
            subprocess.run([*command, "--name", "baseline"], env=environment, check=True)


if __name__ == "__main__":
    main()
