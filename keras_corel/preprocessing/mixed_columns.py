"""Infers the types of a DataFrame's non-numeric columns with skrub, and encodes them."""

from collections.abc import Callable
from typing import Self

import numpy as np
import pandas as pd
from pandas.api import types
from sklearn import config_context

from keras_corel.preprocessing.column_encoders import (
    COLUMN_ENCODERS,
    CategoricalEncoder,
    CharacterNgramEncoder,
    ColumnEncoder,
    DatetimeEncoder,
    DurationEncoder,
    NumericEncoder,
)
from keras_corel.type_aliases import Config

MAX_OUTPUT_SIZE = 2**30  # Rows times encoded columns: 8 GiB of float64.


class MixedColumnEncoder:
    """Encodes the non-numeric columns of a DataFrame, preserving the column order.

    Args:
        input_names: The name of each input column.
        numeric_indices: The columns that pass through unchanged.
        encoders: The encoder for each other column index. A column in neither is dropped.
    """

    def __init__(
        self, input_names: list[str], numeric_indices: list[int], encoders: dict[int, ColumnEncoder]
    ) -> None:
        self.input_names = input_names
        self.numeric_indices = numeric_indices
        self.encoders = encoders
        outputs = [(index, "", False) for index in numeric_indices]
        for index, encoder in encoders.items():
            outputs += [(index, suffix, encoder.is_prescaled) for suffix in encoder.suffixes]
        self._output_order = np.argsort([index for index, _, _ in outputs], kind="stable")
        outputs = [outputs[index] for index in self._output_order]
        self.output_names = [input_names[index] + suffix for index, suffix, _ in outputs]
        self.prescaled_mask = np.array([is_prescaled for _, _, is_prescaled in outputs], bool)

    @classmethod
    def fit(cls, frame: pd.DataFrame, needs_encoding: np.ndarray) -> Self:
        # A one-hot column is useful only for a category with several rows.
        max_category_count = int(np.clip(len(frame) // 10, 40, 256))
        encoders = {}
        for index in np.flatnonzero(needs_encoding).tolist():
            if encoder := _fit_column_encoder(_get_column(frame, index), max_category_count):
                encoders[index] = encoder
        names = [str(label) for label in frame.columns]
        return cls(names, np.flatnonzero(~needs_encoding).tolist(), encoders)

    def transform(
        self, frame: pd.DataFrame, convert_numeric: Callable[[pd.DataFrame], np.ndarray]
    ) -> np.ndarray:
        if len(frame) * len(self.output_names) > MAX_OUTPUT_SIZE:
            raise ValueError(
                f"{len(frame):,} rows of {len(self.output_names):,} encoded columns exceed the "
                f"limit of {MAX_OUTPUT_SIZE:,} values. Pass fewer rows at a time, or a sparse "
                "matrix from OneHotEncoder."
            )
        encoded = [
            encoder.transform(_get_column(frame, index)) for index, encoder in self.encoders.items()
        ]
        numeric = convert_numeric(frame.take(self.numeric_indices, axis=1))
        return np.hstack([numeric, *encoded])[:, self._output_order]

    def get_config(self) -> Config:
        return {
            "input_names": self.input_names,
            "numeric_indices": self.numeric_indices,
            "encoders": [
                {"index": index, "type": encoder.type_name, "config": encoder.get_config()}
                for index, encoder in self.encoders.items()
            ],
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        encoders = {
            entry["index"]: COLUMN_ENCODERS[entry["type"]].from_config(entry["config"])
            for entry in config["encoders"]
        }
        return cls(config["input_names"], config["numeric_indices"], encoders)


def _get_column(frame: pd.DataFrame, index: int) -> pd.Series:
    return frame.iloc[:, index].reset_index(drop=True).infer_objects()


def _fit_column_encoder(column: pd.Series, max_category_count: int) -> ColumnEncoder | None:
    """Returns None if all values are missing."""
    import skrub  # The import takes over a second, and numeric tables do not need it.

    values = column.dropna()
    if len(values) and not types.is_scalar(values.iloc[0]):
        raise ValueError(
            f"Column {column.name!r} contains a {type(values.iloc[0]).__name__} in each cell. "
            "Expected scalars: expand it into one column per element."
        )
    if column.dtype.kind == "m":
        return DurationEncoder()
    if types.infer_dtype(values) == "string" and values.str.fullmatch(r"\d{4}").all():
        return NumericEncoder() if len(values) else None  # skrub would parse these as years.
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    elif isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object).map(str, na_action="ignore").astype("category")
    passthrough = dict.fromkeys(("low_cardinality", "high_cardinality", "datetime"), "passthrough")
    vectorizer = skrub.TableVectorizer(cardinality_threshold=max_category_count, **passthrough)
    with config_context(transform_output="default"):
        cleaned = vectorizer.fit_transform(column.to_frame("column")).get("column")
    match vectorizer.column_to_kind_.get("column"):
        case "numeric":
            return NumericEncoder()
        case "low_cardinality":
            return CategoricalEncoder.fit(cleaned)
        case "high_cardinality":
            return CharacterNgramEncoder.fit(column)
        case "datetime":
            steps = vectorizer.all_processing_steps_["column"]
            parser = next(step for step in steps if isinstance(step, skrub.ToDatetime))
            zone = parser.output_time_zone_
            return DatetimeEncoder.fit(cleaned, parser.format_, None if zone is None else str(zone))
    return None
