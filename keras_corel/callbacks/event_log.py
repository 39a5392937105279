"""Writes one TensorBoard run with TensorBoard's backend-independent event writer."""

import io
import itertools
import posixpath
import re
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from tensorboard.compat import tf
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins import projector
from tensorboard.summary.writer.event_file_writer import EventFileWriter


def find_unused_directory(path: str) -> str:
    """Return the first of `path`, `path_1`, `path_2`, ... that does not exist."""
    paths = (f"{path}_{number}" if number else path for number in itertools.count())
    return next(path for path in paths if not tf.io.gfile.exists(path))


class EventLog:
    """The writer of one run. `directory` is created on the first write, and may be remote."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._writer: EventFileWriter | None = None

    def close(self) -> None:
        if self._writer is not None:
            self._finalizer()
        self._writer = None

    def write_scalars(self, values: Mapping[str, float], step: int) -> None:
        self._write_event(
            [Summary.Value(tag=tag, simple_value=x) for tag, x in values.items()], step
        )

    def write_figures(self, figures: Mapping[str, Figure], step: int) -> None:
        values = []
        for tag, figure in figures.items():
            png = io.BytesIO()
            figure.savefig(png, format="png", dpi=100, pil_kwargs={"compress_level": 1})
            width, height = (int(side * 100) for side in figure.get_size_inches())
            image = Summary.Image(height=height, width=width, encoded_image_string=png.getvalue())
            values.append(Summary.Value(tag=tag, image=image))
        self._write_event(values, step)

    def write_hyperparameters(
        self, values: Mapping[str, bool | float | str], trial_id: str
    ) -> None:
        """Runs with the same `trial_id` share a row of the HParams table."""
        from tensorboard.plugins.hparams import api

        summary = api.hparams_pb(dict(values), trial_id=trial_id)
        self._write_event(Summary.FromString(summary.SerializeToString()).value, 0)

    def write_embedding(
        self, points: np.ndarray, names: Sequence[str], kinds: Sequence[str]
    ) -> None:
        """Write `points` for the projector, with relative paths so that the directory can move."""
        tf.io.gfile.makedirs(self.directory)
        table = io.StringIO()
        np.savetxt(table, points, "%.4g", "\t")
        lines = [
            f"{_escape_tsv_field(name)}\t{kind}\n" for name, kind in zip(names, kinds, strict=True)
        ]
        contents = {
            "points.tsv": table.getvalue(),
            "labels.tsv": "".join(["class\tkind\n", *lines]),
        }
        for name, text in contents.items():
            with tf.io.gfile.GFile(posixpath.join(self.directory, name), "wb") as file:
                file.write(text.encode())
        config = projector.ProjectorConfig()
        config.embeddings.add(
            tensor_name=f"latent space ({posixpath.basename(self.directory)})",
            tensor_path="points.tsv",
            tensor_shape=points.shape,
            metadata_path="labels.tsv",
        )
        projector.visualize_embeddings(self.directory, config)

    def _write_event(self, values: Iterable[Summary.Value], step: int) -> None:
        if self._writer is None:
            self._writer = EventFileWriter(self.directory)
            # The writer owns a thread, and a failed `fit` never calls `on_train_end`.
            self._finalizer = weakref.finalize(self, self._writer.close)
        event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
        self._writer.add_event(event)
        self._writer.flush()


def _escape_tsv_field(text: str) -> str:
    """Escape tabs and line breaks, because the projector's TSV format has no quoting."""
    return re.sub(r"[\x00-\x1f\x85\u2028\u2029]", lambda match: repr(match[0])[1:-1], text)
