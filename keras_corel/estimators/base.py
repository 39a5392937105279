"""The steps of `fit`, `partial_fit` and `retrain` that all estimators share."""

import abc
import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import keras
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length

from keras_corel.backend import execution
from keras_corel.backend.seeding import seed_training_steps
from keras_corel.calibration.held_out import calibrate_held_out
from keras_corel.callbacks.fit_monitor import Callbacks, FitMonitor
from keras_corel.checks import check_count
from keras_corel.data.batches import Batch, as_labels, slice_batch
from keras_corel.data.classes import ClassIndex, LabelIndex
from keras_corel.data.labels import validate_weights
from keras_corel.editing.retraining_data import read_training_data, resolve_merges
from keras_corel.encoders import network_training
from keras_corel.encoders.fitters import EncoderFitter
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import find_network
from keras_corel.estimators import retraining
from keras_corel.estimators.editing import EditableClassifier
from keras_corel.estimators.fitting import TrainingSet, encode_groups, fit_classifier
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.layers.decision_rule import Priors, validate_priors
from keras_corel.models.copying import copy_model
from keras_corel.ops.likelihood import ScoredSamples
from keras_corel.preprocessing.base import Matrix
from keras_corel.type_aliases import InputData

type ValidationData = Sequence[InputData] | None


class BaseCorelClassifier(EditableClassifier, abc.ABC):
    """A preprocessor, an encoder and a `CentroidLayer`. Subclasses choose the first two."""

    encoder: object
    similarity: str | None
    centroids_per_class: int
    priors: Priors
    hardness: float | None
    epochs: int | None
    random_state: int | np.random.RandomState | None
    verbose: int | str

    @abc.abstractmethod
    def _make_fitter(
        self, data: TrainingSet, layer: CentroidLayer, monitor: FitMonitor, seed: int
    ) -> EncoderFitter:
        """Chooses the encoder."""

    @abc.abstractmethod
    def _infer_groups(self, samples: Batch) -> np.ndarray:
        """Groups of near-duplicates among preprocessed samples."""

    @abc.abstractmethod
    def _is_wide(self, width: int) -> bool:
        """Whether a network for preprocessed input of this width is wide and shallow."""

    @with_model_lock
    def partial_fit(
        self, X: InputData, y: InputData | None = None, classes: ArrayLike | None = None
    ) -> Self:
        """Incremental learning. The first call is `fit`, and later ones add to the statistics.

        The first batch determines the encoder, the priors and the calibration, so it should be a
        random sample. Later batches may have new labels, unless `classes` lists the allowed ones.
        """
        if classes is not None and y is not None:
            labels = as_labels(y).ravel()
            is_allowed = np.isin(labels, classes) | (self._HAS_UNLABELLED & (labels == -1))
            if not is_allowed.all():
                label = labels[~is_allowed].tolist()[0]
                raise ValueError(f"Expected labels among `classes`. Received {label!r}.")
        if not hasattr(self, "classifier_"):
            return self.fit(X, y)
        return self.add_classes(X, y)

    @with_model_lock
    def retrain(
        self,
        X: InputData,
        y: InputData | None = None,
        *,
        validation_data: ValidationData = None,
        steps: int | None = None,
        seed: int = 0,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fits again on new samples and some old ones of each class, and keeps the class indices.

        A network trains briefly from its current weights. Without one, if the samples are under
        half of those in the model, and it classifies them better than a fit on them alone, they are
        added to it instead.
        """
        network = find_network(self)
        check_count("seed", seed, minimum=0)
        retraining.check_steps(self.classifier_, steps)
        X, labels = self.preprocessor_.require_labels(X, y)
        X = self.preprocessor_.to_indexable(X)
        classes, samples = read_training_data(network, X, labels)
        new = self.with_classifier(
            self.classifier_, classes.decode_labels(np.arange(classes.count))
        )
        has_new_features = steps is None and new._refit_preprocessor(X)
        data = new._make_training_set(samples._replace(x=new.preprocessor_.transform(X)), groups)
        data = retraining.apply_current_priors(network, classes, data)
        validation = new._read_validation_data(
            validation_data, new.preprocessor_.transform, classes
        )
        data.validation = validation and resolve_merges(network, validation)
        warm_start = retraining.has_network(self.classifier_) and not has_new_features
        with seed_training_steps(seed):
            scores = new._refit(data, new._build_next_head(classes), seed, warm_start, steps)
        if validation is None and (warm_start or self.get_params(False).get("fine_tune")):
            retraining.relax_calibration(self.classifier_, new.classifier_, data.samples)
        is_required = warm_start or has_new_features
        if not is_required and retraining.is_current_model_better(
            self.classifier_, samples, scores
        ):
            # Both ways give new labels the same class indices, in sorted order.
            new = self.with_classifier(copy_model(self.classifier_), self.labels_)
            new.add_classes(X, labels)
            if validation is not None:
                adapter = DataAdapter(find_network(new.classifier_), *validation)
                rule = adapter.network.layer.decision_rule
                calibrate_held_out(adapter, rule.get_feasible_acceptance(validation.weights))
        new.__dict__.pop("let_through_", None)
        return self._replace_state(new)

    def _refit_preprocessor(self, X: InputData) -> bool:
        """Replaces `preprocessor_` if `X` has features that it ignores, and says if it did."""
        return False

    @contextlib.contextmanager
    def _start_fit(self, callbacks: Callbacks) -> Iterator[tuple[Self, FitMonitor, int]]:
        """Yields a copy to fit, a monitor and a seed. Only a finished copy replaces this one."""
        if execution.get_process_count() > 1:
            raise ValueError(
                f"An estimator trains in one process. Received {execution.get_process_count()}, "
                "which would each scale and calibrate differently. Across processes, train a Keras "
                "model."
            )
        new = copy.copy(self)
        new.__dict__.pop("let_through_", None)
        monitor = FitMonitor(callbacks, self.verbose)
        # `random_state=None` would otherwise advance NumPy's global generator.
        source = np.random.RandomState() if self.random_state is None else self.random_state
        seed = int(check_random_state(source).randint(2**31 - 1))
        with monitor.progress_bar, seed_training_steps(seed):
            yield new, monitor, seed
        self._replace_state(new)

    def _encode_labels(self, x: Matrix, labels: np.ndarray, weights: np.ndarray) -> Batch:
        """Sets `labels_` from the samples that have weight, and converts labels to indices."""
        if pd.isna(labels).any():
            raise ValueError(
                f"Sample {pd.isna(labels).argmax()} has no label. Remove such samples. To learn "
                "from them, use `self_train`, or SemiSupervisedCorelClassifier with the label -1."
            )
        # For names, it would only warn that one sample per class looks like a regression.
        if pd.api.types.infer_dtype(labels, skipna=False) != "string":
            check_classification_targets(labels)
        if not weights.any():
            raise ValueError("Every sample weight is zero. Expected at least one above zero.")
        self.labels_ = np.unique(labels[weights > 0])
        if len(self.labels_) < 2:
            raise ValueError(
                f"Expected samples of at least two classes. Received one class: {self.labels_}"
            )
        return Batch(x, np.searchsorted(self.labels_, labels), weights)

    def _make_training_set(self, samples: Batch, groups: ArrayLike | None) -> TrainingSet:
        """Drops the samples that have no weight."""
        is_used = samples.weights > 0
        group_indices = None if groups is None else encode_groups(groups, len(is_used))[is_used]
        if not is_used.all():
            samples = slice_batch(samples, is_used)
        if group_indices is None:
            group_indices = self._infer_groups(samples)
        return TrainingSet(samples, group_indices)

    def _build_head(self) -> CentroidLayer:
        classes = LabelIndex(self.labels_)
        return CentroidLayer(
            classes.count,
            self._get_similarity(),
            self.centroids_per_class,
            class_names=classes.names,
            priors=validate_priors(self.priors, classes),
        )

    def _build_next_head(self, classes: ClassIndex) -> CentroidLayer:
        """An empty layer with the current one's names, merges and priors, for `classes`."""
        current = find_network(self.classifier_).layer.copy(classes, built=False)
        config = current.get_config()
        if not retraining.has_network(self.classifier_):  # Its format may predate the default.
            config["similarity"] = self._get_similarity()
        if config["similarity"] != current.similarity:
            config["regularization"] = None
        layer = CentroidLayer.from_config(config)
        layer.decision_rule.copy_from(current.decision_rule)
        layer.decision_rule.invalidate()
        return layer

    def _get_similarity(self) -> str:
        if self.similarity is not None:
            return self.similarity
        return "discriminant" if self.centroids_per_class == 1 else "whitened"

    def _requests_network(self, layer: CentroidLayer, monitor: FitMonitor) -> bool:
        """Whether a setting applies only to gradient descent."""
        has_settings = self.hardness is not None or self.epochs is not None
        return has_settings or bool(monitor.callbacks) or not layer.similarity_function.is_solved

    def _make_network_fitter(
        self,
        layers: list[keras.Layer],
        data: TrainingSet,
        head: CentroidLayer,
        monitor: FitMonitor,
        seed: int,
        schedule: network_training.Schedule | None = None,
    ) -> EncoderFitter:
        sample_count, width = data.samples.x.shape
        if schedule is None:
            epochs = None if self.epochs is None else check_count("epochs", self.epochs)
            schedule = network_training.choose_schedule(sample_count, self._is_wide(width), epochs)
        return network_training.NetworkFitter(
            layers,
            head,
            schedule,
            monitor,
            seed,
            input_width=width,
            hardness=self.hardness,
            supports_xla=self.encoder is None,
        )

    def _fit_classifier(
        self, fitter: EncoderFitter, layer: CentroidLayer, data: TrainingSet, seed: int
    ) -> ScoredSamples | None:
        self.classifier_, scores = fit_classifier(fitter, layer, data, seed)
        self.n_iter_ = fitter.iteration_count
        layer.column_names = getattr(self.preprocessor_, "output_names", None)
        return scores

    def _refit(
        self,
        data: TrainingSet,
        layer: CentroidLayer,
        seed: int,
        warm_start: bool,
        steps: int | None = None,
    ) -> ScoredSamples | None:
        """Replaces `classifier_`. With `warm_start`, its network keeps its weights."""
        monitor = FitMonitor(None, self.verbose)
        with monitor.progress_bar:
            if warm_start:
                sample_count, width = data.samples.x.shape
                schedule = network_training.choose_warm_start_schedule(
                    sample_count, self._is_wide(width), steps
                )
                layers = retraining.copy_network_layers(self.classifier_)
                fitter = self._make_network_fitter(layers, data, layer, monitor, seed, schedule)
            else:
                fitter = self._make_fitter(data, layer, monitor, seed)
            return self._fit_classifier(fitter, layer, data, seed)

    def _unpack_validation_data(self, data: object) -> Sequence[InputData]:
        if not isinstance(data, list | tuple):
            X, y = self.preprocessor_.resolve_labels(data, None)  # type: ignore[arg-type]
            data = data if y is None else (X, y)
        if not isinstance(data, list | tuple) or len(data) not in (2, 3):
            raise ValueError(
                "`validation_data` must be `(X, y)` or `(X, y, sample_weight)`. Received: "
                f"{data!r:.100}"
            )
        return data

    def _read_validation_data(
        self,
        data: object,
        read_samples: Callable[[InputData], Matrix],
        classes: ClassIndex | None = None,
    ) -> Batch | None:
        if data is None:
            return None
        X, y, *sample_weight = self._unpack_validation_data(data)
        classes = classes or LabelIndex(self.labels_, self._HAS_UNLABELLED)
        labels = as_labels(y).ravel()
        unknown = [
            label for label in classes.find_names(labels) or () if not classes.has_label(label)
        ]
        if unknown:
            raise ValueError(
                f"`validation_data` has the labels {unknown[:5]}, and the training data has none "
                "of them. Remove those samples, or split with `stratify=y`."
            )
        x = read_samples(X)
        check_consistent_length(x, labels)
        weights = read_weights(sample_weight[0] if sample_weight else None, len(labels))
        is_used = classes.is_labelled(labels) & (weights > 0)
        if x.dtype.kind == "f":
            is_used &= self.preprocessor_.has_content(x)
        if not is_used.any():
            raise ValueError("Expected labelled samples as `validation_data`. Received none.")
        return Batch(x[is_used], classes.encode_labels(labels[is_used]), weights[is_used])

    def __sklearn_clone__(self) -> Self:
        """scikit-learn would copy the encoder through its config, which loses its weights."""
        template = copy.copy(self)
        template.encoder = None
        clone = BaseEstimator.__sklearn_clone__(template)
        clone.encoder = self.encoder  # `fit` copies it and never changes it.
        return clone


def read_weights(sample_weight: object, sample_count: int) -> np.ndarray:
    weights = None if sample_weight is None else np.asarray(sample_weight)
    return validate_weights(weights, sample_count)
