"""Converts arrays, sparse matrices and DataFrames to numeric columns."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Self, cast

import keras
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.utils import Tags, TargetTags, check_array
from sklearn.utils.extmath import row_norms
from sklearn.utils.validation import validate_data

from keras_corel.data.batches import to_dense_array
from keras_corel.encoders.pretrained import PretrainedEncoder
from keras_corel.layers.table_columns import Shift
from keras_corel.preprocessing.base import InputStage, Matrix, Preprocessor
from keras_corel.preprocessing.mixed_columns import MixedColumnEncoder
from keras_corel.type_aliases import Config, InputData

if TYPE_CHECKING:
    import polars as pl

type Table = pd.DataFrame | Matrix

MAX_SPARSE_COLUMNS = 2**25
_CHUNK_SIZE = 2**16
# Wide sparse input keeps this many columns and hashes the rest into as many buckets. On TF-IDF that
# was more accurate than 512 principal components, and than hashing everything into 4,096 buckets.
_UNHASHED_COLUMN_COUNT = 1024
_MAX_FAST_PATH_SIZE = 2**16
_MIN_RELATIVE_STD = 1e-6  # Below this std / |mean|, float32 rounding exceeds 3% of the std.


class TablePreprocessor(Preprocessor):
    """Encodes non-numeric columns. Numbers and NaN pass through, for the Keras model to scale."""

    type_name = "table"
    # Named as in scikit-learn, whose `validate_data` sets and checks them.
    n_features_in_: int
    feature_names_in_: np.ndarray  # Present only if the column labels are strings.

    def __init__(self) -> None:
        self.column_labels: list[Hashable] | None = None
        self.column_encoder: MixedColumnEncoder | None = None
        self.hashing_matrix: sparse.csr_array | None = None
        self.offset: np.ndarray | None = None  # Subtracted where float32 would lose precision.

    def fit_transform(self, X: InputData, *, for_default_encoder: bool = True) -> Matrix:
        """Fits a new instance and returns `transform(X)`.

        Only with `for_default_encoder` does it hash wide sparse input and subtract offsets. A
        user's encoder expects the original columns.
        """
        table = self.to_indexable(X)
        validate_data(self, table, skip_check_array=True)
        if isinstance(table, pd.DataFrame):
            self.column_labels = list(table.columns)
            frame = table.infer_objects()
            is_numeric = np.array([pd.api.types.is_numeric_dtype(x) for x in frame.dtypes], bool)
            if not is_numeric.all():
                self.column_encoder = MixedColumnEncoder.fit(frame, ~is_numeric)
        elif for_default_encoder and sparse.issparse(table):
            self.hashing_matrix = _build_hashing_matrix(table)
        x = self._encode_columns(table)
        if for_default_encoder and x.dtype == "float64" and not sparse.issparse(x):
            self.offset = _compute_offset(x)
        return self._cast_to_float32(x)

    def transform(self, X: InputData) -> Matrix:
        return self._cast_to_float32(self.to_numeric(X))

    def to_numeric(self, X: InputData) -> Matrix:
        """Returns the encoded columns, before the offset is subtracted and the float32 cast."""
        table = self.to_indexable(X)
        self._check_columns(table)
        return self._encode_columns(table)

    def to_model_input(self, X: InputData) -> np.ndarray:
        dtype = keras.config.floatx() if self.offset is None else "float64"
        return to_dense_array(self.to_numeric(X)).astype(dtype)

    def build_input_stage(self) -> InputStage | None:
        if self.offset is None:
            return None
        return keras.Input(self.offset.shape, dtype="float64"), Shift(self.offset.tolist())

    def iterate_chunks(self, X: InputData) -> Iterable[InputData]:
        is_dense_table = hasattr(X, "columns") or (isinstance(X, np.ndarray) and X.ndim == 2)
        table: Table = X
        if not is_dense_table or len(table) <= _CHUNK_SIZE:
            return [X]
        rows = getattr(table, "iloc", table)
        return (rows[start : start + _CHUNK_SIZE] for start in range(0, len(table), _CHUNK_SIZE))

    def to_indexable(self, X: InputData) -> Table:
        """Returns a pandas DataFrame in the fitted column order, an array or a CSR matrix."""
        if isinstance(X, dict) and not sparse.issparse(X):  # A DOK matrix is a dict too.
            raise ValueError(
                "Expected a table. Received a dict. For one row pass `[row]`, and for columns "
                "pass `pandas.DataFrame(columns)`."
            )
        if hasattr(X, "columns") and not isinstance(X, pd.DataFrame):
            X = _convert_to_pandas(cast("pl.DataFrame", X))
        elif isinstance(X, list) and X and isinstance(X[0], dict):
            X = pd.DataFrame(X)
        labels = self.column_labels
        if isinstance(X, pd.DataFrame):
            if labels is None or labels == X.columns.tolist() or set(labels) != set(X.columns):
                return X
            return X[labels]
        if not sparse.issparse(X):
            array = np.asarray(X)
            has_text = array.dtype.kind in "OU" and any(isinstance(v, str) for v in array.flat)
            if array.ndim == 1 and has_text:
                raise ValueError(
                    "Expected a table with one row per sample. Received a list of texts, or one "
                    "row. For texts, use CorelTextClassifier, or put `TfidfVectorizer()` first in "
                    "a pipeline. For one row, pass `table.iloc[[i]]`."
                )
            if array.ndim == 2 and (has_text or self.column_encoder is not None):
                frame = pd.DataFrame(np.asarray(X, object))
                if labels is not None and len(labels) == frame.shape[1]:
                    return frame.set_axis(labels, axis=1)
                return frame
        return _validate_matrix(X)

    @property
    def output_names(self) -> list[str] | None:
        """The names of the transformed columns, or None unless all column labels are strings."""
        if self.column_labels is None or not all(isinstance(x, str) for x in self.column_labels):
            return None
        if self.column_encoder is None:
            return [str(label) for label in self.column_labels]
        return self.column_encoder.output_names

    @property
    def prescaled_mask(self) -> np.ndarray | None:
        """Which transformed columns must not be standardized, or None for numeric input."""
        return None if self.column_encoder is None else self.column_encoder.prescaled_mask

    def get_config(self) -> Config:
        return {
            "feature_count": self.n_features_in_,
            "feature_names": getattr(self, "feature_names_in_", None),
            "column_labels": self.column_labels,
            "column_encoder": self.column_encoder and self.column_encoder.get_config(),
            "hashing_matrix": self.hashing_matrix,
            "offset": self.offset,
        }

    @classmethod
    def from_config(cls, config: Config, encoder: PretrainedEncoder | None = None) -> Self:
        preprocessor = cls()
        preprocessor.n_features_in_ = config["feature_count"]
        if config["feature_names"] is not None:
            preprocessor.feature_names_in_ = config["feature_names"]
        preprocessor.column_labels = config["column_labels"]
        if config["column_encoder"] is not None:
            preprocessor.column_encoder = MixedColumnEncoder.from_config(config["column_encoder"])
        preprocessor.hashing_matrix = config["hashing_matrix"]
        preprocessor.offset = config["offset"]
        return preprocessor

    def __sklearn_tags__(self) -> Tags:
        """Required by `validate_data`."""
        return Tags(estimator_type=None, target_tags=TargetTags(required=False))

    def _check_columns(self, table: Table) -> None:
        labels = table.columns.tolist() if isinstance(table, pd.DataFrame) else None
        if table.shape[1] == self.n_features_in_ and labels == self.column_labels:
            return  # `validate_data` would double the latency of a one-row prediction.
        validate_data(self, table, reset=False, skip_check_array=True)
        # scikit-learn compares only string labels.
        if labels is not None and self.column_labels is not None:
            raise ValueError(
                f"Expected the training columns {self.column_labels[:10]}. Received {labels[:10]}. "
                "Rename them, or pass `table.to_numpy()` to match them by position."
            )

    def _encode_columns(self, table: Table) -> Matrix:
        if isinstance(table, pd.DataFrame):
            if self.column_encoder is None:
                table = _validate_matrix(_convert_to_float64(table))
            else:
                table = _validate_matrix(self.column_encoder.transform(table, _convert_to_float64))
        if self.hashing_matrix is None:
            return table
        rows = sparse.csr_array(table, copy=True)
        rows.data[np.isnan(rows.data)] = 0
        # Hash collisions change a row's norm, which TF-IDF fixes at 1, so restore it.
        return sparse.diags_array(row_norms(rows)) @ normalize(rows @ self.hashing_matrix)

    def _cast_to_float32(self, x: Matrix) -> Matrix:
        if self.offset is not None:
            x = (sparse.csr_array(x).toarray() if sparse.issparse(x) else x) - self.offset
        with np.errstate(over="ignore"):
            result = x.astype("float32", copy=False)
        if result is not x and np.isinf(result.data if sparse.issparse(x) else result).any():
            raise ValueError(
                "Expected absolute values of at most 3e38. Received larger ones: scale them."
            )
        return result


def _convert_to_pandas(frame: pl.DataFrame) -> pd.DataFrame:
    """Converts column by column, since a NumPy array would lose categories and time zones."""
    columns = {}
    for name in frame.columns:
        column = frame[name]
        if str(column.dtype).startswith(("Categorical", "Enum")):
            columns[name] = pd.Categorical(column.to_numpy())
        elif getattr(column.dtype, "time_zone", None):
            columns[name] = column.to_list()
        else:
            columns[name] = column.to_numpy()
    return pd.DataFrame(columns)


def _validate_matrix(x: InputData) -> Matrix:
    dtypes = ["float64", "float32"]
    # `check_array` would double the latency of a one-row prediction.
    if (
        type(x) is np.ndarray
        and x.ndim == 2
        and x.dtype in dtypes
        and 0 < x.size < _MAX_FAST_PATH_SIZE
        and not np.isinf(x).any()
    ):
        return x
    return check_array(x, "csr", dtype=dtypes, ensure_all_finite="allow-nan", input_name="X")


def _convert_to_float64(frame: pd.DataFrame) -> np.ndarray:
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes):
        return frame.to_numpy("float64")
    columns = []
    for label, column in frame.items():
        try:
            if column.dtype.kind in "Mmc" and column.notna().any():
                raise TypeError(f"its dtype is {column.dtype}")
            columns.append(np.where(column.isna(), np.nan, column.astype(object)).astype("float64"))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Expected numbers in column {label!r}, as in training, but {error}. Convert "
                "them, or mark them as missing with NaN."
            ) from None
    return np.stack(columns, axis=1)


def _compute_offset(x: np.ndarray) -> np.ndarray | None:
    """Returns the mean of each column whose variation float32 cannot represent, and 0 elsewhere."""
    with np.errstate(invalid="ignore", over="ignore"):  # A column may be all NaN.
        scaler = StandardScaler().fit(x)
        std = np.sqrt(scaler.var_)
    magnitude = np.abs(scaler.mean_)
    # A relative std below 1e-14 is float64 rounding error.
    needs_offset = (1e-14 * magnitude < std) & (std < _MIN_RELATIVE_STD * magnitude)
    return np.where(needs_offset, scaler.mean_, 0.0) if needs_offset.any() else None


def _build_hashing_matrix(x: sparse.csr_array) -> sparse.csr_array | None:
    """Keeps the columns of largest norm and applies signed feature hashing to the others.

    Columns that are zero in training get a bucket too, so that classes added later can use them.
    Returns None if `x` is no wider than the result would be.
    """
    width = x.shape[1]
    kept_count = _UNHASHED_COLUMN_COUNT
    if width <= 2 * kept_count:
        return None
    if width > MAX_SPARSE_COLUMNS:
        raise ValueError(
            f"Expected at most {MAX_SPARSE_COLUMNS:,} sparse columns. Received {width:,}. Hash "
            "them into fewer."
        )
    squared_norms = np.bincount(x.indices, np.nan_to_num(x.data) ** 2, width)
    ranks = np.argsort(np.argsort(-squared_norms, kind="stable"))
    is_kept = ranks < kept_count
    signs = np.where(is_kept, 1, np.random.default_rng(0).choice([-1, 1], width)).astype("float32")
    indices = np.where(is_kept, ranks, kept_count + ranks % kept_count)
    return sparse.csr_array((signs, indices, np.arange(width + 1)), (width, 2 * kept_count))
