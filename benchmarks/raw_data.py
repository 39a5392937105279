"""The public sets of raw texts and photos. docs/benchmarks.md has the credits."""

import shutil
from pathlib import Path

import pandas as pd
from sklearn.model_selection import train_test_split

from benchmarks.data import CACHE, clinc_text, fetch

INTENTS = ("banking77", "clinc150")
_FEW_SHOT = "https://github.com/jianguoz/Few-Shot-Intent-Detection/raw/main/Datasets"
_GROCERY = "https://github.com/marcusklasson/GroceryStoreDataset/archive/refs/heads/master.zip"


def intents(name: str, data_dir: Path | None) -> dict[str, pd.DataFrame]:
    """Tables of `text` and `label`: "train", "val", "test", and the published five rows a class."""
    if name == "clinc150":
        parts = {key: pd.DataFrame(rows) for key, rows in clinc_text(data_dir).items()}
    else:
        rest, test = (pd.read_csv(fetch(f"{name}/{n}.csv", data_dir)) for n in ("train", "test"))
        train, val = train_test_split(rest, test_size=0.1, random_state=0, stratify=rest.category)
        parts = {"train": train, "val": val, "test": test}
    parts["five"] = _five(name, data_dir)
    return {key: part.set_axis(["text", "label"], axis=1) for key, part in parts.items()}


def _five(name: str, data_dir: Path | None) -> pd.DataFrame:
    copy = (data_dir or CACHE) / "few-shot" / f"{name}_train_5.csv"
    if copy.exists():
        return pd.read_csv(copy)
    source, columns = f"{_FEW_SHOT}/{name.upper()}/train_5", {}
    for part in ("seq.in", "label"):
        path = fetch(f"few-shot/{name}_{part}", None, f"{source}/{part}")
        columns[part] = path.read_text("utf-8").splitlines()
    return pd.DataFrame(columns)


def grocery(data_dir: Path | None) -> Path:
    """A folder that holds train, val and test, each with a sub-folder a class."""
    folder, unpacked = CACHE / "grocery", CACHE / "grocery.part"
    if not folder.exists():
        shutil.unpack_archive(fetch("grocery.zip", data_dir, _GROCERY), unpacked)
        for photo in list(unpacked.rglob("*.jpg")):  # The source nests classes inside groups.
            for split in {"train", "val", "test"}.intersection(photo.relative_to(unpacked).parts):
                target = unpacked / "flat" / split / photo.parent.name
                target.mkdir(parents=True, exist_ok=True)
                photo.rename(target / photo.name)
        (unpacked / "flat").rename(folder)
        shutil.rmtree(unpacked)
    return folder
