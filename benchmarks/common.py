"""What every benchmark shares: its command line, its scoring and its tables."""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

from benchmarks.data import Data, load

RESULTS = Path(__file__).parent / "results"


def parser(
    doc: str | None, sets: Sequence[str] = (), seeds: int = 0, made_up: bool = False
) -> argparse.ArgumentParser:
    """With no `seeds` it runs once. Data that is `made_up` has no folder and no choice of rows."""
    arguments = argparse.ArgumentParser(description=doc)
    arguments.add_argument("--out", type=Path, default=RESULTS, help="where raw results go")
    if seeds:
        arguments.add_argument("--seeds", type=int, default=seeds)
    if not made_up:
        arguments.add_argument("--data-dir", type=Path, help="a folder with copies of the data")
        arguments.add_argument(
            "--validation", action="store_true", help="score validation rows, to choose settings"
        )
    if sets:
        arguments.add_argument("--sets", nargs="+", choices=sets, default=sets)
    return arguments


def data_for(name: str, args: argparse.Namespace) -> Data:
    data = load(name, args.data_dir)
    return Data(data.train, data.val, data.val) if args.validation else data


def macro_f1(y: np.ndarray, predicted: np.ndarray) -> float:
    return float(f1_score(y, predicted, average="macro"))


class Results:
    """Rows of figures, written as JSON lines as they come. A run replaces its data sets' rows."""

    def __init__(self, folder: Path, name: str, sets: Iterable[str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{name}.jsonl"
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        kept = [line for line in lines if json.loads(line)["data"] not in sets]
        self.path.write_text("".join(f"{line}\n" for line in kept))

    def add(self, **row: Any) -> None:
        row = {
            k: float(f"{v:.5g}") if isinstance(v, float | np.floating) else v
            for k, v in row.items()
        }
        print(row, flush=True)
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def show(self, *values: str) -> None:
        for value in values:
            if value in pd.read_json(self.path, lines=True):
                print(f"\n{value}\n\n{table(self.path, value)}")


def table(path: Path, value: str, rows: str = "method", columns: str = "data") -> str:
    """A Markdown table of means and standard deviations over seeds."""
    frame = pd.read_json(path, lines=True).dropna(subset=[value])
    heads = list(frame[columns].unique())
    lines = ["| | " + " | ".join(heads) + " |", "|---" * (len(heads) + 1) + "|"]
    for name, group in frame.groupby(rows, sort=False):
        cells = [_cell(group.loc[group[columns] == head, value]) for head in heads]
        lines.append(f"| {name} | " + " | ".join(cells) + " |")
    return "\n".join(lines)


def _cell(values: pd.Series) -> str:
    if values.empty:
        return ""
    return f"{values.mean():.3f}" + (f" ± {values.std():.3f}" if len(values) > 1 else "")
