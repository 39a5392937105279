"""The estimator for tables."""

from collections.abc import Callable
from typing import Self

import keras
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import Tags, check_X_y

from keras_corel.backend.seeding import seed_layer_creation
from keras_corel.callbacks.fit_monitor import Callbacks, FitMonitor
from keras_corel.data.batches import Batch, split_batch
from keras_corel.data.near_duplicates import EMBEDDING_RADIUS, TABLE_RADIUS, infer_groups
from keras_corel.encoders.default_network import build_table_network
from keras_corel.encoders.dense import WIDE_INPUT_WIDTH
from keras_corel.encoders.fitters import (
    EmbeddingFitter,
    EncoderFitter,
    MetricFitter,
    select_probes,
)
from keras_corel.estimators.base import BaseCorelClassifier, ValidationData, read_weights
from keras_corel.estimators.fitting import TrainingSet, stack_samples
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.layers.decision_rule import Priors
from keras_corel.layers.table_columns import TableColumns
from keras_corel.models.copying import copy_model
from keras_corel.preprocessing.base import Matrix
from keras_corel.preprocessing.scaling import (
    build_imputation_layer,
    build_scaling_layer,
    has_unit_norm,
)
from keras_corel.preprocessing.table import TablePreprocessor
from keras_corel.type_aliases import InputData

# Above these sizes, a trained network is more accurate than kernel features.
_MAX_KERNEL_SAMPLES = 8000
_MAX_KERNEL_COLUMNS = 1024
_MAX_GROUPING_WIDTH = 1024  # Wider tables are randomly projected before groups are inferred.


class CorelClassifier(BaseCorelClassifier):
    """A nearest-centroid classifier that scales its input, learns and calibrates by itself.

    It takes arrays, sparse matrices, and pandas or polars DataFrames with categories, strings,
    dates and missing values. For most tables and for embeddings it needs no gradient steps. It
    trains a network as its encoder for wide or large tables, and if given `encoder`, `hardness`,
    `epochs`, callbacks or another `similarity`.

    Args:
        encoder: A Keras model that takes the columns of `preprocess`, or a function from their
            number to one. It is copied, weights included. By default one is built for the data.
        similarity: As in `CentroidLayer`. The default is `"discriminant"`, or `"whitened"` with
            several centroids per class.
        centroids_per_class: As in `CentroidLayer`.
        priors: As in `CentroidLayer`. A list follows the sorted labels, and a dict goes by label.
        hardness: The inverse temperature for training a network, as in `CorelLoss`.
        epochs: The maximum number of passes that train a network.
        random_state: Makes `fit` repeatable.
        verbose: `"auto"` shows a progress bar once `fit` has run for several seconds. 0 is
            silent, and 1 and 2 print each epoch as Keras does.

    Returns:
        A scikit-learn classifier and transformer. Once fitted, it can also be given to every
        function of this package that takes a trained model.

    Attributes:
        classes_: The labels, sorted. Every method's columns are in this order.
        centroids_: The mean features of each class.
        model_: The Keras model, scaling included, which takes what `preprocess` gives. Its layer's
            `class_names` give its own order.
        threshold_: The lowest `score_samples` that counts as known. It accepts 95% of known
            samples, or is None if too few could be held out.
        n_iter_: The number of epochs run, or 1 if no network was trained.

    Examples:
        >>> classifier = kc.CorelClassifier(random_state=0).fit(x, names[y])
        >>> classifier.answer(x[:2]).label.tolist()
        ['cat', 'dog']
    """

    encoder: keras.Model | Callable[[int], keras.Model] | None
    preprocessor_: TablePreprocessor

    def __init__(
        self,
        encoder: keras.Model | Callable[[int], keras.Model] | None = None,
        *,
        similarity: str | None = None,
        centroids_per_class: int = 1,
        priors: Priors = "empirical",
        hardness: float | None = None,
        epochs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int | str = "auto",
    ) -> None:
        self.encoder = encoder
        self.similarity = similarity
        self.centroids_per_class = centroids_per_class
        self.priors = priors
        self.hardness = hardness
        self.epochs = epochs
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: InputData,
        y: InputData,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        validation_data: ValidationData = None,
        callbacks: Callbacks = None,
    ) -> Self:
        """Fits from scratch. Until it has succeeded, an earlier fit stays as it was.

        Samples with the same entry of `groups`, such as a patient ID, are held out together for
        calibration. By default, near-duplicates are. `validation_data` is `(X, y)` or
        `(X, y, sample_weight)` to calibrate and stop early on instead. `callbacks` are Keras
        callbacks, such as `CorelTensorBoard`.
        """
        with self._start_fit(callbacks) as (new, monitor, seed):
            x, labels = new._fit_preprocessor(X, y)
            samples = new._encode_labels(x, labels, read_weights(sample_weight, len(labels)))
            new._fit_samples(samples, groups, validation_data, monitor, seed)
        return self

    def _fit_samples(
        self,
        samples: Batch,
        groups: ArrayLike | None,
        validation_data: ValidationData,
        monitor: FitMonitor,
        seed: int,
        unlabelled: Matrix | None = None,
    ) -> TrainingSet:
        layer = self._build_head()
        data = self._make_training_set(samples, groups)
        data.unlabelled = unlabelled
        data.validation = self._read_validation_data(validation_data, self.preprocessor_.transform)
        self._fit_classifier(self._make_fitter(data, layer, monitor, seed), layer, data, seed)
        return data

    def _fit_preprocessor(self, X: InputData, y: InputData | None) -> tuple[Matrix, np.ndarray]:
        self.preprocessor_ = TablePreprocessor()
        x = self.preprocessor_.fit_transform(X, for_default_encoder=self.encoder is None)
        self.n_features_in_ = self.preprocessor_.n_features_in_
        self.__dict__.pop("feature_names_in_", None)
        if hasattr(self.preprocessor_, "feature_names_in_"):
            self.feature_names_in_ = self.preprocessor_.feature_names_in_
        return check_X_y(x, y, "csr", ensure_all_finite=False, estimator=self)

    def _refit_preprocessor(self, X: InputData) -> bool:
        current = self.preprocessor_
        if current.column_encoder is None or self.encoder is not None:
            return False
        candidate = TablePreprocessor()
        candidate.fit_transform(current.to_indexable(X))
        encoder = candidate.column_encoder
        if encoder is None or set(encoder.output_names) <= set(current.column_encoder.output_names):
            return False
        self.preprocessor_ = candidate
        return True

    def _make_fitter(
        self, data: TrainingSet, layer: CentroidLayer, monitor: FitMonitor, seed: int
    ) -> EncoderFitter:
        x = data.samples.x
        if self.encoder is not None:
            if not callable(self.encoder):
                raise TypeError(
                    f"`encoder` must be a Keras model or a function. Received: {self.encoder!r}"
                )
            with seed_layer_creation(seed):
                is_layer = isinstance(self.encoder, keras.Layer)
                network = copy_model(self.encoder if is_layer else self.encoder(x.shape[1]))
            layers = [build_imputation_layer(x), network]
            return self._make_network_fitter(layers, data, layer, monitor, seed)

        columns = self._build_scaling_layer(data.samples, data.unlabelled)
        is_wide = self._is_wide(len(columns.kept))
        if not self._requests_network(layer, monitor) and not sparse.issparse(x):
            if is_wide and has_unit_norm(select_probes(x)):
                return EmbeddingFitter([columns], seed, use_kernel=True)
            is_small = len(data.groups) <= _MAX_KERNEL_SAMPLES
            if is_small and not is_wide and len(columns.kept) <= _MAX_KERNEL_COLUMNS:
                return MetricFitter(columns, seed)
        with seed_layer_creation(seed):
            network = build_table_network(columns, data.samples, is_wide)
        return self._make_network_fitter([columns, network], data, layer, monitor, seed)

    def _build_scaling_layer(
        self, samples: Batch, unlabelled: Matrix | None = None
    ) -> TableColumns:
        """A few labelled samples alone would give each column an arbitrary scale."""
        x = samples.x if unlabelled is None else stack_samples(samples.x, unlabelled)
        return build_scaling_layer(x, samples.labels, self.preprocessor_.prescaled_mask)

    def _is_wide(self, width: int) -> bool:
        """A categorical column counts once, however many columns encode it."""
        return min(width, self.n_features_in_) >= WIDE_INPUT_WIDTH

    def _infer_groups(self, samples: Batch) -> np.ndarray:
        columns = self._build_scaling_layer(samples)
        chunks = (columns.transform_numpy(chunk.x) for chunk in split_batch(samples, 4096))
        width = len(columns.kept) + len(columns.flagged)
        if width > _MAX_GROUPING_WIDTH:
            projection = np.random.default_rng(0).standard_normal((width, 256), "float32")
            chunks = (chunk @ projection for chunk in chunks)
        is_embedding = self._is_wide(width) and has_unit_norm(select_probes(samples.x))
        radius = EMBEDDING_RADIUS if is_embedding else TABLE_RADIUS
        return infer_groups(np.concatenate(list(chunks)), samples.labels, radius)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags
