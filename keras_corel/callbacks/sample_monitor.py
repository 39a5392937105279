"""Computes metrics and figures on a bounded subset of one split, for CorelTensorBoard."""

import keras
import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import f1_score
from sklearn.preprocessing import normalize

from keras_corel import plots
from keras_corel.backend import execution
from keras_corel.class_statistics import ClassStatistics
from keras_corel.data.batches import Batch, concatenate_batches, slice_batch
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.network import Network
from keras_corel.losses import CorelLoss
from keras_corel.models.corel_model import CorelModel
from keras_corel.ops import loss_terms
from keras_corel.type_aliases import ArrayTree, Tensor

_GRADIENT_BATCH_SIZE = 128
_PLOTTED_SAMPLE_COUNT = 300


class SampleMonitor:
    """A fixed set of samples, with their latest representations and predictions."""

    def __init__(self, adapter: DataAdapter, compute_gradients: execution.BatchFunction) -> None:
        self._network = adapter.network
        self._compute_gradients = compute_gradients
        self._adapter = adapter
        self._samples = concatenate_batches(list(adapter))

    def compute_metrics(self, centroids: np.ndarray, present: np.ndarray) -> dict[str, float]:
        self.encoded = concatenate_batches(list(self._adapter.iterate_encoded()))
        self._predictions = self._network.compute_top_k([self.encoded], 1, encoded=True)[1][:, 0]
        labels = self.encoded.labels
        has_centroid = present[labels]
        features = normalize(self._network.layer.project(self.encoded.x))
        directions = normalize(self._network.layer.project(centroids))
        target_cosines = np.einsum("nd,nd->n", features, directions[labels])[has_centroid]
        negative_sums = (features @ directions[present].sum(axis=0))[has_centroid] - target_cosines
        model = self._network.model
        # Batch centroids are noisy in a small batch, so that mode uses all samples.
        uses_batch_centroids = isinstance(model, CorelModel) and model.centroids == "batch"
        batch_size = None if uses_batch_centroids else _GRADIENT_BATCH_SIZE
        batch = slice_batch(self._samples, slice(batch_size))
        gradients = self._compute_gradients((batch.x, batch.labels.astype("int32")))
        return {
            "own_distance": (1 - target_cosines.mean()) / 2,
            "rival_distance": (1 - negative_sums.mean() / (present.sum() - 1)) / 2,
            "centroid_distance": _compute_class_mean_distance(self.encoded),
            "macro_f1": f1_score(labels, self._predictions, average="macro"),
            "gradient_norm": float(np.sqrt(sum(np.vdot(g, g) for g in gradients))),
        }

    def make_figures(
        self, classes: np.ndarray, centroids: np.ndarray, names: list[str]
    ) -> dict[str, Figure]:
        """Plot the samples of the sorted `classes`, as of the last `compute_metrics` call."""
        indices = np.flatnonzero(np.isin(self.encoded.labels, classes))
        if not len(indices):
            return {}
        labels = np.searchsorted(classes, self.encoded.labels[indices])
        predictions = self._predictions[indices]
        is_other = ~np.isin(predictions, classes)
        predictions = np.where(is_other, len(classes), np.searchsorted(classes, predictions))
        confusion_names = [*names, "(other)"] if is_other.any() else names
        count = max(_PLOTTED_SAMPLE_COUNT, 5 * len(classes))
        points = self.encoded.x[indices[:count]]
        return {
            "latent_space": plots.latent_space(points, labels[:count], centroids, "tsne", names),
            "confusion": plots.confusion(labels, predictions, confusion_names),
        }


def make_loss_gradient(network: Network) -> execution.BatchFunction:
    """Return a function from `(x, labels)` to the training gradients of the centroid loss."""
    model = network.model
    losses = [loss for loss in keras.tree.flatten(model.loss) if isinstance(loss, CorelLoss)]
    corel_loss = losses[0] if losses else CorelLoss()

    def compute_loss(batch: tuple[ArrayTree, Tensor]) -> Tensor:
        x, labels = batch
        if isinstance(model, CorelModel):
            return model.compute_loss(x, labels, model(x, training=True))
        similarities = network.layer.compute_similarities(
            network.forward(x, training=True), training=True
        )
        return keras.ops.mean(
            corel_loss.compute_from_similarities(labels, similarities, network.layer.decision_rule)
        )

    return execution.make_gradient_function(compute_loss, model, model.trainable_variables)


def _compute_class_mean_distance(encoded: Batch) -> float:
    """Return the centroid distance (Eq. 5) between the class means of `encoded`."""
    classes, class_indices = np.unique(encoded.labels, return_inverse=True)
    if len(classes) < 2:
        return np.nan
    statistics = ClassStatistics(len(classes), encoded.x.shape[1])
    statistics.add(encoded.x, class_indices, np.ones(len(class_indices)))
    means = keras.ops.convert_to_tensor(statistics.compute_class_means(), "float32")
    return float(loss_terms.compute_centroid_distance(means, statistics.counts > 0))
