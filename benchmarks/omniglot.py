"""Omniglot's minimal background set, and its 20 one-shot tasks of new characters."""

import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.data import Data, Rows, fetch
from keras_corel.ops.grouping import rank_within_class

_SIDE = 28


def characters(data_dir: Path | None, validation: bool) -> Data:
    """136 characters, with 15 drawings of each to train on and 5 to test on.

    For `validation`, the 5 are left out altogether, and 3 of the 15 are scored.
    """
    with zipfile.ZipFile(fetch("omniglot/images_background_small1.zip", data_dir)) as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".png"))
        x = _pictures(archive, names)
    y = np.unique([name.rpartition("/")[0] for name in names], return_inverse=True)[1]
    order, ranks = rank_within_class(y, np.random.default_rng(0).random(len(y)))
    cut, end = (12, 15) if validation else (15, 20)
    train, test = order[ranks < cut], order[(cut <= ranks) & (ranks < end)]
    return Data((x[train], y[train]), (x[:0], y[:0]), (x[test], y[test]))


def one_shot_tasks(data_dir: Path | None) -> list[tuple[np.ndarray, Rows]]:
    """For each task, one drawing of each of 20 characters, and 20 drawings to match to them."""
    tasks = []
    with zipfile.ZipFile(fetch("omniglot/all_runs.zip", data_dir)) as archive:
        for run in range(1, 21):
            pairs = archive.read(f"run{run:02}/class_labels.txt").decode().split()
            examples, labels = np.unique(pairs[1::2], return_inverse=True)
            tasks.append((_pictures(archive, examples), (_pictures(archive, pairs[::2]), labels)))
    return tasks


def _pictures(archive: zipfile.ZipFile, names: list[str]) -> np.ndarray:
    """Ink is 1 and paper is 0."""
    grey = (Image.open(archive.open(name)).convert("L") for name in names)
    small = [picture.resize((_SIDE, _SIDE), Image.Resampling.BOX) for picture in grey]
    return 1 - np.array(small, "float32")[..., None] / 255
