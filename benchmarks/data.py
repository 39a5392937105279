"""The public data sets, split and scaled the same way for every method.

Each is downloaded from its source unless `data_dir` holds a copy. docs/benchmarks.md has the
credits.
"""

import gzip
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlretrieve

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits, make_classification
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

CACHE = Path.home() / ".cache" / "keras_corel"
_PMLB = "https://github.com/EpistasisLab/pmlb/raw/master/datasets"
_BANKING = "https://github.com/PolyAI-LDN/task-specific-datasets/raw/master/banking_data"
_FASHION = "https://storage.googleapis.com/tensorflow/tf-keras-datasets"
_SOURCES = {
    "letter.tsv.gz": f"{_PMLB}/letter/letter.tsv.gz",
    "pendigits.tsv.gz": f"{_PMLB}/pendigits/pendigits.tsv.gz",
    "banking77/train.csv": f"{_BANKING}/train.csv",
    "banking77/test.csv": f"{_BANKING}/test.csv",
    "clinc150.json": "https://github.com/clinc/oos-eval/raw/master/data/data_full.json",
}
TABLES = """adult ann_thyroid car churn dermatology ecoli mfeat_fourier mfeat_zernike
movement_libras page_blocks phoneme segmentation spambase texture wine_quality_white
yeast""".split()  # noqa: SIM905
# Every third table played no part in choosing a default, but for the design of the priors.
HELD_BACK = TABLES[2::3]
_SOURCES |= {f"tables/{name}.tsv.gz": f"{_PMLB}/{name}/{name}.tsv.gz" for name in TABLES}
_SOURCES |= {
    f"omniglot/{name}": f"https://github.com/brendenlake/omniglot/raw/master/python/{name}"
    for name in ("images_background_small1.zip", "all_runs.zip")
}
_DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")

Rows = tuple[np.ndarray, np.ndarray]


@dataclass
class Data:
    """Training, validation and test rows, with labels from 0."""

    train: Rows
    val: Rows
    test: Rows

    @property
    def num_classes(self) -> int:
        return int(self.train[1].max()) + 1

    @property
    def width(self) -> int:
        return self.train[0].shape[1]


def load(name: str, data_dir: Path | None = None) -> Data:
    """One of report, digits, letter, noisy-letter, pendigits, banking77, clinc150, fashion."""
    if name == "report":
        return _report()
    if name == "digits":
        return _tabular(*load_digits(return_X_y=True))
    if name in ("letter", "pendigits"):
        table = pd.read_csv(fetch(f"{name}.tsv.gz", data_dir), sep="\t")
        labels = np.unique(table.pop("target"), return_inverse=True)[1]
        return _tabular(table.to_numpy(), labels)
    if name == "noisy-letter":
        return with_wrong_labels(load("letter", data_dir), share=0.3)
    if name == "banking77":
        return _banking(data_dir)
    if name == "clinc150":
        return _clinc(data_dir)
    if name == "fashion":
        (x, y), test = _fashion("train", data_dir), _fashion("t10k", data_dir)
        return Data(*_split(x, y, 0.1), test)
    raise ValueError(f"Unknown data set {name!r}. Expected: {load.__doc__}")


def table(name: str, seed: int, data_dir: Path | None = None) -> Data:
    """One of TABLES or "96/4", standardised. A quarter is for testing, whatever the seed."""
    if name == "96/4":  # Three of twenty normal columns are shifted by 0.6 in 4% of the rows.
        rng = np.random.default_rng(0)
        y = (rng.random(6000) < 0.04).astype(int)
        x = rng.normal(size=(6000, 20)) + 0.6 * np.outer(y, np.arange(20) < 3)
    else:
        rows, y = raw_table(name, data_dir)
        x = rows.to_numpy()
    rest, test = _split(x, y, 0.25)
    return _scaled(*_split(*rest, 0.2, seed), test)


def raw_table(name: str, data_dir: Path | None) -> tuple[pd.DataFrame, np.ndarray]:
    """At most 6,000 rows of one of TABLES, without its classes of under 8 rows."""
    rows = pd.read_csv(fetch(f"tables/{name}.tsv.gz", data_dir), sep="\t")
    rows = rows[rows.groupby("target")["target"].transform("size") >= 8]
    rows = rows.sample(6000, random_state=0) if len(rows) > 6000 else rows
    labels = np.unique(rows.pop("target"), return_inverse=True)[1]
    return rows, labels


def long_tail(data: Data, ratio: float, seed: int) -> Data:
    """Training classes cut to sizes that fall geometrically from the median to 1 / ratio of it."""
    rng, (x, y) = np.random.default_rng(seed), data.train
    members = [np.flatnonzero(y == label) for label in range(data.num_classes)]
    sizes = rng.permutation(np.geomspace(1, 1 / ratio, len(members))) * np.median(np.bincount(y))
    kept = np.concatenate(
        [rng.permutation(m)[: round(n)] for m, n in zip(members, sizes, strict=True)]
    )
    kept = rng.permutation(kept)
    return Data((x[kept], y[kept]), data.val, data.test)


def clinc_text(data_dir: Path | None) -> dict[str, list[list[str]]]:
    """CLINC150's [text, intent] pairs by split, the out-of-scope splits included."""
    return json.loads(fetch("clinc150.json", data_dir).read_text(encoding="utf-8"))


def embed(texts: list[str]) -> np.ndarray:
    """Unit-length, mean-pooled all-MiniLM-L6-v2 features, cached on disk."""
    cached = CACHE / f"{hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16]}.npy"
    if cached.exists():
        return np.load(cached)
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    repo = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_pretrained(repo)
    tokenizer.padding = None
    encode = tokenizer.compile().encode
    session = onnxruntime.InferenceSession(hf_hub_download(repo, "onnx/model.onnx"))
    tokens = [encode(text).ids for text in texts]
    lengths = np.array([len(ids) for ids in tokens])
    features = np.empty((len(texts), 384), "float32")
    for length in np.unique(lengths):  # Rows of one length need no padding.
        rows = np.flatnonzero(lengths == length)
        ids = np.stack([tokens[row] for row in rows]).astype("int64")
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        features[rows] = session.run(None, feed)[0].mean(axis=1)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    np.save(cached, features)
    return features


def fetch(name: str, data_dir: Path | None, source: str | None = None) -> Path:
    if data_dir is not None and (data_dir / name).exists():
        return data_dir / name
    path = CACHE / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".part")
        urlretrieve(source or _SOURCES.get(name, f"{_FASHION}/{name}"), partial)
        partial.rename(path)
    return path


def _split(
    x: np.ndarray, y: np.ndarray, share: float, seed: int = 0, stratify: bool = True
) -> tuple[Rows, Rows]:
    x_a, x_b, y_a, y_b = train_test_split(
        x.astype("float32"), y, test_size=share, random_state=seed, stratify=y if stratify else None
    )
    return (x_a, y_a), (x_b, y_b)


def _report() -> Data:
    x, y = make_classification(
        n_samples=5000,
        n_features=1000,
        n_informative=50,
        n_redundant=500,
        n_classes=10,
        n_clusters_per_class=2,
        class_sep=1,
        random_state=1848,
    )
    rest, test = _split(x, y, 0.2, stratify=False)
    return Data(*_split(*rest, 0.15, seed=10, stratify=False), test)


def _tabular(x: np.ndarray, y: np.ndarray) -> Data:
    rest, test = _split(x, y, 0.2)
    return _scaled(*_split(*rest, 0.1), test)


def _scaled(train: Rows, val: Rows, test: Rows) -> Data:
    scaler = StandardScaler().fit(train[0])
    return Data(*((scaler.transform(x), y) for x, y in (train, val, test)))


def with_wrong_labels(data: Data, share: float, seed: int = 0) -> Data:
    rng = np.random.default_rng(seed)
    x, y = data.train
    wrong = (y + rng.integers(1, data.num_classes, len(y))) % data.num_classes
    return Data((x, np.where(rng.random(len(y)) < share, wrong, y)), data.val, data.test)


def _banking(data_dir: Path | None) -> Data:
    tables = [pd.read_csv(fetch(f"banking77/{n}.csv", data_dir)) for n in ("train", "test")]
    names = np.unique(tables[0]["category"])
    rest, test = ((embed(list(t["text"])), np.searchsorted(names, t["category"])) for t in tables)
    return Data(*_split(*rest, 0.1), test)


def _clinc(data_dir: Path | None) -> Data:
    text = clinc_text(data_dir)
    names = np.unique([intent for _, intent in text["train"]])
    parts = (zip(*text[split], strict=True) for split in ("train", "val", "test"))
    return Data(*((embed(list(texts)), np.searchsorted(names, y)) for texts, y in parts))


def _fashion(part: str, data_dir: Path | None) -> Rows:
    def read(name: str, header: int) -> np.ndarray:
        path = fetch(name, _DEBIAN_FASHION if _DEBIAN_FASHION.exists() else data_dir)
        return np.frombuffer(gzip.decompress(path.read_bytes()), "uint8", offset=header)

    images = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784)
    return images.astype("float32") / 255, read(f"{part}-labels-idx1-ubyte.gz", 8).astype("int64")


def only_classes(data: Data, count: int) -> Data:
    """The rows of the first `count` classes."""
    return Data(*((x[y < count], y[y < count]) for x, y in (data.train, data.val, data.test)))


def shuffled_classes(data: Data, seed: int) -> Data:
    """The same rows with the classes renumbered, so that "the first" differ from seed to seed."""
    order = np.random.default_rng(seed).permutation(data.num_classes)
    return Data(*((x, order[y]) for x, y in (data.train, data.val, data.test)))


def shots(y: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The indices of `count` random rows of each class, or all that it has."""
    rng = np.random.default_rng(seed)
    return np.concatenate(
        [rng.permutation(np.flatnonzero(y == label))[:count] for label in np.unique(y)]
    )
