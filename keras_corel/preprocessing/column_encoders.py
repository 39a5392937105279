"""Encoders for one column of categories, strings, dates or durations.

Their configs contain only plain values and arrays, so saving needs no pickle. Each also accepts the
dtypes that its column has when it is read from a CSV file or from a single row.
"""

import abc
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from pandas.api import types
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from keras_corel.type_aliases import Config

NGRAM_COMPONENT_COUNT = 64
_MAX_NGRAM_COUNT = 2**15


class ColumnEncoder(abc.ABC):
    """Maps one column to one or more numeric columns."""

    type_name: ClassVar[str]  # Identifies the class in saved files.
    is_prescaled: ClassVar[bool] = False  # Whether standardizing would distort the outputs.

    @property
    def suffixes(self) -> list[str]:
        """For each output column, the suffix of its name."""
        return [""]

    @abc.abstractmethod
    def transform(self, column: pd.Series) -> np.ndarray:
        """Returns an array of shape (len(column), len(suffixes))."""

    def get_config(self) -> Config:
        """Returns the constructor's arguments. Their names are part of the file format."""
        return {}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**config)


class NumericEncoder(ColumnEncoder):
    """Parses numbers that are stored as strings or objects."""

    type_name = "numeric"

    def transform(self, column: pd.Series) -> np.ndarray:
        numbers = pd.to_numeric(column.astype(object), errors="coerce")
        _check_all_parsed(column, numbers, "a number", "to_numeric")
        return numbers.to_numpy("float64", na_value=np.nan)[:, None]


class DurationEncoder(ColumnEncoder):
    """Converts durations to seconds."""

    type_name = "duration"

    def transform(self, column: pd.Series) -> np.ndarray:
        _check_not_numeric(column, "durations", "to_timedelta")
        return pd.to_timedelta(column.astype(object)).dt.total_seconds().to_numpy()[:, None]


class DatetimeEncoder(ColumnEncoder):
    """Outputs the year, the Unix time, and a sine and a cosine for each field in `periods`."""

    type_name = "datetime"

    def __init__(
        self,
        date_format: str | None,
        time_zone: str | None,
        periods: dict[str, int],
        trend_limits: np.ndarray,
    ) -> None:
        self.date_format = date_format
        self.time_zone = time_zone
        self.periods = periods
        self.trend_limits = trend_limits

    @classmethod
    def fit(cls, dates: pd.Series, date_format: str | None, time_zone: str | None) -> Self:
        periods = {"month": 12, "day": 30, "day_of_week": 7}
        if (dates.dropna() != dates.dropna().dt.normalize()).any():
            periods["hour"] = 24
        trends = _compute_trends(pd.DatetimeIndex(dates))
        limits = np.stack([np.nanmin(trends, axis=0), np.nanmax(trends, axis=0)])
        return cls(date_format, time_zone, periods, limits)

    @property
    def suffixes(self) -> list[str]:
        cyclic = [f"_{field}_{function}" for field in self.periods for function in ("sin", "cos")]
        return ["_year", "_total_seconds", *cyclic]

    def transform(self, column: pd.Series) -> np.ndarray:
        dates = self._parse_dates(column)
        angles = [
            getattr(dates, field).to_numpy() * (2 * np.pi / period)
            for field, period in self.periods.items()
        ]
        cyclic = [function(angle) for angle in angles for function in (np.sin, np.cos)]
        # Unclipped, a date far outside the training range would dominate the other columns.
        return np.column_stack([_compute_trends(dates).clip(*self.trend_limits), *cyclic])

    def get_config(self) -> Config:
        return {
            "date_format": self.date_format,
            "time_zone": self.time_zone,
            "periods": self.periods,
            "trend_limits": self.trend_limits,
        }

    def _parse_dates(self, column: pd.Series) -> pd.DatetimeIndex:
        if isinstance(column.dtype, pd.PeriodDtype):
            column = column.dt.to_timestamp()
        _check_not_numeric(column, "dates", "to_datetime")
        dates = column
        if column.dtype.kind != "M":
            column = column.astype(object)
            # The fitted format takes precedence, since 01/02 is ambiguous.
            dates, iso_dates = (
                pd.to_datetime(column, errors="coerce", format=date_format, utc=True)
                for date_format in (self.date_format or "ISO8601", "ISO8601")
            )
            dates = dates.fillna(iso_dates)
            expected = "dates, or text in the order year, month, day"
            _check_all_parsed(column, dates, expected, "to_datetime")
        present = column[dates.notna()]
        if len(present) and self._has_time_zone(present.iloc[0]) != (self.time_zone is not None):
            expected = f"times {'with' if self.time_zone else 'without'} a time zone"
            raise _make_value_error(present, expected, "Series.dt.tz_localize")
        index = pd.DatetimeIndex(dates)
        return (index if index.tz else index.tz_localize("UTC")).tz_convert(self.time_zone)

    def _has_time_zone(self, value: object) -> bool:
        date = pd.to_datetime(value, errors="coerce", format=self.date_format or "ISO8601")
        return (pd.Timestamp(value) if pd.isna(date) else date).tz is not None


class CategoricalEncoder(ColumnEncoder):
    """One-hot encoding, with an extra column if `has_missing`. An unseen value gives all zeros."""

    type_name = "categorical"
    is_prescaled = True

    def __init__(self, categories: list[str], has_missing: bool) -> None:
        self.categories = categories
        self.has_missing = has_missing

    @classmethod
    def fit(cls, column: pd.Series) -> Self:
        return cls(sorted(set(column.dropna().astype(object).map(str))), bool(column.isna().any()))

    @property
    def suffixes(self) -> list[str]:
        return [f"_{category}" for category in self.categories] + ["_nan"] * self.has_missing

    def transform(self, column: pd.Series) -> np.ndarray:
        # Uses arrays and a dict, since pandas's overhead dominates for a single row.
        codes, values = pd.factorize(column.array.astype(object))
        category_indices = {category: index for index, category in enumerate(self.categories)}
        indices = np.array([category_indices.get(str(value), -1) for value in values], int)
        if (unseen := indices < 0).any():
            indices[unseen] = self._match_unseen_values(pd.Series(values[unseen], dtype=object))
        count = len(self.categories)
        return np.r_[indices, count][codes, None] == np.arange(count + self.has_missing)

    def get_config(self) -> Config:
        return {"categories": self.categories, "has_missing": self.has_missing}

    def _match_unseen_values(self, values: pd.Series) -> np.ndarray:
        """Matches the number 7 to the category "007", and "N/A" to the missing-value column."""
        numbers = pd.to_numeric(pd.Series(self.categories, dtype=object), errors="coerce")
        unambiguous = numbers[numbers.notna() & ~numbers.duplicated(keep=False)]
        number_indices = {number: index for index, number in unambiguous.items()}
        indices = pd.to_numeric(values, errors="coerce").map(number_indices)
        if self.has_missing:
            indices = indices.mask(_is_missing_marker(values), len(self.categories))
        return indices.fillna(-1).to_numpy(int)


class CharacterNgramEncoder(ColumnEncoder):
    """Truncated SVD of the TF-IDF of character 3-grams and 4-grams."""

    type_name = "character_ngram"
    is_prescaled = True

    def __init__(self, ngram_indices: np.ndarray, idf: np.ndarray, components: np.ndarray) -> None:
        self.ngram_indices = ngram_indices
        self.idf = idf
        self.components = components

    @classmethod
    def fit(cls, column: pd.Series) -> Self:
        counts = _count_ngrams(column)
        document_counts = np.bincount(counts.indices)
        indices = np.sort(np.argsort(-document_counts, kind="stable")[:_MAX_NGRAM_COUNT])
        indices = indices[document_counts[indices] > 0]
        idf = 1 + np.log((1 + len(column)) / (1 + document_counts[indices]))
        tfidf = _compute_tfidf(counts[:, indices], idf)
        components = randomized_svd(tfidf, NGRAM_COMPONENT_COUNT, n_iter=5, random_state=0)[2].T
        scale = np.sqrt((tfidf @ components).var(axis=0).sum()) or 1
        return cls(indices, idf, (components / scale).astype("float32"))

    @property
    def suffixes(self) -> list[str]:
        return [f"_{index:02}" for index in range(self.components.shape[1])]

    def transform(self, column: pd.Series) -> np.ndarray:
        counts = _count_ngrams(column)[:, self.ngram_indices]
        return _compute_tfidf(counts, self.idf) @ self.components

    def get_config(self) -> Config:
        return {"ngram_indices": self.ngram_indices, "idf": self.idf, "components": self.components}


COLUMN_ENCODERS: dict[str, type[ColumnEncoder]] = {
    NumericEncoder.type_name: NumericEncoder,
    DurationEncoder.type_name: DurationEncoder,
    DatetimeEncoder.type_name: DatetimeEncoder,
    CategoricalEncoder.type_name: CategoricalEncoder,
    CharacterNgramEncoder.type_name: CharacterNgramEncoder,
}


def _count_ngrams(column: pd.Series) -> sparse.csr_matrix:
    """Uses hashing, so that no fragment of the user's text is stored."""
    vectorizer = HashingVectorizer(
        analyzer="char_wb", ngram_range=(3, 4), n_features=2**18, alternate_sign=False, norm=None
    )
    return vectorizer.transform(column.astype(object).where(column.notna(), "").map(str))


def _compute_tfidf(counts: sparse.csr_matrix, idf: np.ndarray) -> sparse.csr_matrix:
    return normalize(counts @ sparse.diags_array(idf))


def _compute_trends(dates: pd.DatetimeIndex) -> np.ndarray:
    utc_dates = dates.tz_convert(None) if dates.tz else dates
    seconds = (utc_dates.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return np.column_stack([dates.year.to_numpy(), seconds])


def _is_missing_marker(values: pd.Series) -> np.ndarray:
    """Returns a mask of the strings that denote a missing value, such as "N/A"."""
    from skrub import Cleaner

    texts = pd.DataFrame({"texts": values.astype(object).map(str)})
    return Cleaner(drop_null_fraction=None).fit_transform(texts)["texts"].isna().to_numpy()


def _check_all_parsed(column: pd.Series, parsed: pd.Series, expected: str, converter: str) -> None:
    failed = column[parsed.isna() & column.notna()]
    if len(failed) and len(failed := failed[~_is_missing_marker(failed)]):
        raise _make_value_error(failed, expected, converter)


def _check_not_numeric(column: pd.Series, expected: str, converter: str) -> None:
    if column.count() and types.is_numeric_dtype(column):  # Their time unit is unknown.
        raise _make_value_error(column.dropna(), expected, converter)


def _make_value_error(values: pd.Series, expected: str, converter: str) -> ValueError:
    return ValueError(
        f"Row {values.index[0]} of column {values.name!r} holds {values.tolist()[0]!r}. Expected "
        f"{expected}, as in training. Convert the column with `pandas.{converter}`."
    )
