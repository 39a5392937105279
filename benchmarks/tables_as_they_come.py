"""`CorelClassifier` on mixed DataFrames and sparse rows, beside scikit-learn. Nothing is tuned."""

import time
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import train_test_split
from sklearn.svm import LinearSVC

import keras_corel as kc
from benchmarks.common import Results, macro_f1, parser
from benchmarks.data import clinc_text, raw_table

# The copies in PMLB hold these columns as codes.
CATEGORIES = {
    "adult": """workclass education marital-status occupation relationship race sex
    native-country""".split(),  # noqa: SIM905
    "car": ["buying", "maint", "doors", "persons", "lug_boot", "safety"],
    "churn": ["state", "area code"],
}
SETS = [*CATEGORIES, "adult with gaps", "clinc150 tf-idf"]


def split(name: str, args: Any) -> list[Any]:
    """Training rows, rows to score, and the labels of each."""
    if name == "clinc150 tf-idf":
        text = clinc_text(args.data_dir)
        (x, y), (x_test, y_test) = (
            np.array(text[part]).T for part in ("train", "val" if args.validation else "test")
        )
        words = TfidfVectorizer(ngram_range=(1, 2))
        return [words.fit_transform(x), words.transform(x_test), y, y_test]
    x, y = raw_table(name.split()[0], args.data_dir)
    x = x.astype(dict.fromkeys(CATEGORIES[name.split()[0]], "category"))
    if name.endswith("gaps"):
        x = x.mask(np.random.default_rng(0).random(x.shape) < 0.15)
    parts = train_test_split(x, y, stratify=y, random_state=0)
    return train_test_split(*parts[::2], random_state=0) if args.validation else parts


def main() -> None:
    args = parser(__doc__, SETS, seeds=3).parse_args()
    results = Results(args.out, "tables_as_they_come", args.sets)
    for name in args.sets:
        x, x_test, y, y_test = split(name, args)
        peer = LinearSVC if "tf-idf" in name else HistGradientBoostingClassifier
        for kind, seed in ((k, s) for k in (kc.CorelClassifier, peer) for s in range(args.seeds)):
            start = time.perf_counter()
            model = kind(random_state=seed).fit(x, y)
            seconds, predicted = time.perf_counter() - start, model.predict(x_test)
            scores = {"accuracy": np.mean(predicted == y_test), "f1": macro_f1(y_test, predicted)}
            results.add(data=name, method=kind.__name__, seed=seed, seconds=seconds, **scores)
    results.show("accuracy", "f1", "seconds")


if __name__ == "__main__":
    main()
