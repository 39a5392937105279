"""The batch sampler of Transductive Centroid Projection."""

import math

import keras
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClusterMixin, clone
from sklearn.cluster import MiniBatchKMeans
from sklearn.preprocessing import normalize

from keras_corel.checks import check_count
from keras_corel.data.batch_datasets import PlannedBatches
from keras_corel.data.batches import to_numpy
from keras_corel.data.labels import UNKNOWN_CLASS_COUNT, validate_labels
from keras_corel.models.tcp_model import TcpModel
from keras_corel.ops.graph import reduce_dimensions
from keras_corel.ops.grouping import group_indices

_SAMPLES_PER_CLUSTER = 80
_MAX_CLUSTER_COUNT = 2000


class TcpBatches(PlannedBatches):
    """Batches of labelled samples and clusters of unlabelled samples, for `TcpModel.fit`.

    Args:
        x: The labelled samples, as one array.
        y: Their class indices.
        unlabelled: Unlabelled samples of other classes.
        clusterer: A scikit-learn clusterer. Noise samples (label -1) and clusters smaller than
            `cluster_rows` are excluded. Defaults to k-means with about 80 samples per cluster.
        labelled_rows: The number of labelled samples per batch.
        clusters: The number of clusters per batch.
        cluster_rows: The number of samples per cluster in a batch.
        recluster_every: The interval, in epochs, for reclustering the encoder's representations.
            The initial clustering always uses the input features.
        seed: The random seed of the default clusterer and of batch sampling.

    Returns:
        A dataset for `TcpModel.fit`. `cluster_labels` holds each unlabelled sample's cluster.

    Examples:
        >>> batches = kc.TcpBatches(x[y < 2], y[y < 2], x[y == 2], labelled_rows=16, clusters=1)
        >>> samples, labels = batches[0]
        >>> samples.shape, int((labels < 0).sum())  # Negative labels identify clusters.
        ((24, 6), 8)
    """

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        unlabelled: ArrayLike,
        clusterer: ClusterMixin | None = None,
        *,
        labelled_rows: int = 64,
        clusters: int = 16,
        cluster_rows: int = 8,
        recluster_every: int | None = None,
        seed: int = 0,
    ) -> None:
        x = _validate_samples("x", x)
        unlabelled = _validate_samples("unlabelled", unlabelled)
        if x.shape[1:] != unlabelled.shape[1:]:
            raise ValueError(
                f"`unlabelled` must have the sample shape of `x`, {x.shape[1:]}. Received "
                f"{unlabelled.shape[1:]}."
            )
        self.labels = validate_labels(to_numpy(y), len(x), UNKNOWN_CLASS_COUNT)
        self.labelled_rows = check_count("labelled_rows", labelled_rows)
        self.clusters = check_count("clusters", clusters)
        self.cluster_rows = check_count("cluster_rows", cluster_rows, minimum=2)
        if recluster_every is not None:
            check_count("recluster_every", recluster_every)
        self.recluster_every = recluster_every
        steps = max(len(x) / labelled_rows, len(unlabelled) / (clusters * cluster_rows))
        super().__init__(np.concatenate([x, unlabelled]), math.ceil(steps))
        self.clusterer = clusterer
        self.seed = seed
        self.rng = np.random.default_rng(seed)
        self._fit_clusters(unlabelled.reshape(len(unlabelled), -1))
        self._sample_batches()

    def make_callback(self, model: TcpModel) -> keras.callbacks.Callback:
        """Return the callback with which `TcpModel.fit` samples each epoch's batches."""
        validate_labels(self.labels, len(self.labels), model.num_classes)

        def prepare_epoch(epoch: int, logs: object) -> None:
            if epoch and self.recluster_every and epoch % self.recluster_every == 0:
                unlabelled = self.x[len(self.labels) :]
                self._fit_clusters(normalize(model.encoder.predict(unlabelled, 512, verbose=0)))
            self._sample_batches()

        return keras.callbacks.LambdaCallback(on_epoch_begin=prepare_epoch)

    def _fit_clusters(self, features: np.ndarray) -> None:
        if self.clusterer is None:
            cluster_size = max(_SAMPLES_PER_CLUSTER, 2 * self.cluster_rows)
            cluster_count = min(max(len(features) // cluster_size, 1), _MAX_CLUSTER_COUNT)
            k_means = MiniBatchKMeans(cluster_count, batch_size=4096, random_state=self.seed)
            labels = k_means.fit_predict(reduce_dimensions(features.astype("float32")))
        else:
            labels = np.asarray(clone(self.clusterer).fit_predict(features))
        cluster_indices = [
            indices + len(self.labels)
            for label, indices in group_indices(labels).items()
            if label >= 0 and len(indices) >= self.cluster_rows
        ]
        if not cluster_indices:
            raise ValueError(
                f"Expected a cluster of at least {self.cluster_rows} samples, but found none in "
                f"{len(features)} unlabelled samples. Lower `cluster_rows`, or use fewer clusters."
            )
        self.cluster_labels = labels
        self._cluster_indices = cluster_indices

    def _sample_batches(self) -> None:
        cluster_count = min(self.clusters, len(self._cluster_indices))
        # Labelled samples replace missing clusters, to keep the batch shape constant.
        labelled_count = self.labelled_rows + (self.clusters - cluster_count) * self.cluster_rows
        cluster_labels = np.repeat(-1 - np.arange(cluster_count), self.cluster_rows)
        indices = []
        labels = []
        for _ in range(self.steps):
            labelled_indices = self.rng.integers(len(self.labels), size=labelled_count)
            indices.append(labelled_indices)
            for cluster in self.rng.choice(
                len(self._cluster_indices), cluster_count, replace=False
            ):
                members = self._cluster_indices[cluster]
                indices.append(self.rng.choice(members, self.cluster_rows, replace=False))
            labels += [self.labels[labelled_indices], cluster_labels]
        self.set_epoch_order(np.concatenate(indices), np.concatenate(labels))


def _validate_samples(name: str, values: ArrayLike) -> np.ndarray:
    samples = to_numpy(values)
    if (
        not isinstance(samples, np.ndarray)
        or samples.ndim < 2
        or not len(samples)
        or samples.dtype.kind not in "biuf"
    ):
        raise ValueError(
            f"`{name}` must be one dense numeric array with at least one sample. Received "
            f"{samples.dtype} of shape {samples.shape}."
        )
    if not np.isfinite(samples).all():
        raise ValueError(f"`{name}` must be finite. Received NaN or infinity: impute or drop them.")
    return samples.astype("float32") if samples.dtype == "float64" else samples
