"""The base class of the estimators that put a pretrained encoder before the classifier."""

import copy
from collections.abc import Callable
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.validation import check_consistent_length

from keras_corel.backend.seeding import seed_layer_creation
from keras_corel.callbacks.fit_monitor import FitMonitor
from keras_corel.checks import check_choice
from keras_corel.data.batches import Batch, as_labels, concatenate_batches, slice_batch
from keras_corel.data.near_duplicates import infer_groups
from keras_corel.data.splitting import make_holdouts
from keras_corel.encoders.default_network import build_embedding_network
from keras_corel.encoders.fine_tuning import FineTuner
from keras_corel.encoders.fitters import EmbeddingFitter, EncoderFitter
from keras_corel.estimators.base import BaseCorelClassifier, read_weights
from keras_corel.estimators.fitting import TrainingSet, encode_groups
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.layers.decision_rule import Priors
from keras_corel.ops.similarity import normalize_numpy
from keras_corel.preprocessing.pretrained import PretrainedPreprocessor
from keras_corel.type_aliases import InputData


class PretrainedClassifier(BaseCorelClassifier):
    """Its `classifier_` takes embeddings, so edits never change the pretrained encoder."""

    _PREPROCESSOR: ClassVar[type[PretrainedPreprocessor]]
    _USES_KERNEL: ClassVar[bool]
    _NEAR_DUPLICATE_RADIUS: ClassVar[float]
    preprocessor_: PretrainedPreprocessor

    def __init__(
        self,
        encoder: object = None,
        *,
        fine_tune: bool = False,
        similarity: str | None = None,
        centroids_per_class: int = 1,
        priors: Priors = "empirical",
        hardness: float | None = None,
        epochs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int | str = "auto",
    ) -> None:
        self.encoder = encoder
        self.fine_tune = fine_tune
        self.similarity = similarity
        self.centroids_per_class = centroids_per_class
        self.priors = priors
        self.hardness = hardness
        self.epochs = epochs
        self.random_state = random_state
        self.verbose = verbose

    def encode(self, X: InputData) -> np.ndarray:
        """The embedding of each sample. It needs no `fit`, so it can feed any model."""
        preprocessor = getattr(self, "preprocessor_", None) or self._make_preprocessor()
        return preprocessor.transform(X)

    def set_params(self, **params: object) -> Self:
        super().set_params(**params)
        if "verbose" in params and hasattr(self, "preprocessor_"):
            self.preprocessor_ = copy.copy(self.preprocessor_)
            self.preprocessor_.verbose = bool(self.verbose)
        return self

    def _make_preprocessor(self) -> PretrainedPreprocessor:
        return self._PREPROCESSOR(self.encoder, verbose=bool(self.verbose))

    def _fit_raw_samples(
        self,
        X: InputData,
        y: InputData | None,
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None,
        validation_data: object,
        monitor: FitMonitor,
        seed: int,
        make_auxiliary_samples: Callable[[Batch], Batch] | None = None,
    ) -> None:
        """`make_auxiliary_samples` derives more samples from the encoded ones."""
        check_choice("fine_tune", self.fine_tune, (False, True))
        raw = self._read_raw_samples(X, y, sample_weight)
        # These checks precede the slow encoding.
        layer = self._build_head()
        is_used = raw.weights > 0
        if groups is not None:
            groups = encode_groups(groups, len(is_used))[is_used]
        raw_validation = self._read_validation_data(validation_data, self.preprocessor_.to_samples)
        raw = raw if is_used.all() else slice_batch(raw, is_used)
        tuner = None
        if self.fine_tune:
            tuner = FineTuner(self.preprocessor_.encoder, self.hardness, self.epochs, monitor, seed)

        data = self._make_training_set(self._embed(raw), groups)
        if tuner is not None:
            self._fine_tune(tuner, layer, data, raw, raw_validation, seed)
        data.validation = self._read_validation_data(validation_data, self.preprocessor_.transform)
        if make_auxiliary_samples is not None:
            data.samples = concatenate_batches([data.samples, make_auxiliary_samples(data.samples)])
        self._fit_classifier(self._make_fitter(data, layer, monitor, seed), layer, data, seed)
        if tuner is not None:
            self.n_iter_ = tuner.epoch_count

    def _read_raw_samples(
        self, X: InputData, y: InputData | None, sample_weight: ArrayLike | None
    ) -> Batch:
        """Blank samples get no weight."""
        X, y = self.preprocessor_.require_labels(X, y)
        raw = self.preprocessor_.to_samples(X)
        labels = column_or_1d(as_labels(y))
        check_consistent_length(raw, labels)
        weights = read_weights(sample_weight, len(labels))
        is_nonblank = self.preprocessor_.is_nonblank(raw)
        if blank := set(labels.tolist()) - set(labels[is_nonblank].tolist()):
            raise ValueError(
                f"Every sample of the class {blank.pop()!r} is blank. Expected at least one with "
                "content: check the column, or remove the class."
            )
        return self._encode_labels(raw, labels, weights * is_nonblank)

    def _embed(self, raw: Batch) -> Batch:
        return raw._replace(x=self.preprocessor_.transform_samples(raw.x))

    def _fine_tune(
        self,
        tuner: FineTuner,
        layer: CentroidLayer,
        data: TrainingSet,
        raw: Batch,
        validation: Batch | None,
        seed: int,
    ) -> None:
        """Replaces the encoder, and updates `data` to its embeddings and its unseen samples."""
        training = raw
        if validation is None:
            data.candidates = np.empty(0, int)
            for holdout in make_holdouts(raw.labels, data.groups, seed)[:1]:
                data.candidates = holdout
                validation = slice_batch(raw, holdout)
                training = slice_batch(raw, np.delete(np.arange(len(raw.labels)), holdout))
        self.preprocessor_ = self.preprocessor_.with_encoder(tuner.fit(layer, training, validation))
        data.samples = self._embed(raw)

    def _make_fitter(
        self, data: TrainingSet, layer: CentroidLayer, monitor: FitMonitor, seed: int
    ) -> EncoderFitter:
        if self.fine_tune or not self._requests_network(layer, monitor):
            use_kernel = self._USES_KERNEL and layer.similarity_function.is_solved
            return EmbeddingFitter([], seed, use_kernel)
        with seed_layer_creation(seed):
            network = build_embedding_network(data.samples)
        return self._make_network_fitter([network], data, layer, monitor, seed)

    def _infer_groups(self, samples: Batch) -> np.ndarray:
        return infer_groups(normalize_numpy(samples.x), samples.labels, self._NEAR_DUPLICATE_RADIUS)

    def _is_wide(self, width: int) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        return tags
