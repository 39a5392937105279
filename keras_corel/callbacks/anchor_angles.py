"""Logs the angles between a softmax layer's weight vectors (anchors) and the class centroids."""

import keras
import numpy as np

from keras_corel.callbacks.centroid_update import Logs
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.network import find_network
from keras_corel.engine.refresh import set_centroids
from keras_corel.models.softmax import replace_softmax_head, split_softmax_model
from keras_corel.ops.similarity import normalize_numpy
from keras_corel.type_aliases import InputData


class AnchorAngles(keras.callbacks.Callback):
    """Logs `anchor_angle`: the mean angle, in degrees, between class weights and class centroids.

    An anchor is the softmax layer's weight vector for one class.

    The model must be a softmax classifier or a `TcpModel`. Anchors and centroids are each
    mean-centered, because predictions are invariant to an offset that all classes share.

    Args:
        x: Labelled samples for the centroids, in any format that `update_centroids` accepts.
        y: Their class indices, if `x` is an array.

    Returns:
        A callback for `fit`. `angles` holds one `(num_classes,)` array per epoch, with NaN for a
        class that has no samples.

    Examples:
        >>> softmax = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, "softmax")])
        >>> softmax.compile("adam", "sparse_categorical_crossentropy")
        >>> callback = kc.AnchorAngles(x, y)
        >>> _ = softmax.fit(x, y, epochs=2, callbacks=[callback], verbose=0)
        >>> np.shape(callback.angles)
        (2, 3)
    """

    def __init__(self, x: InputData, y: InputData | None = None) -> None:
        super().__init__()
        self._data = (x, y)
        self.angles: list[np.ndarray] = []

    def on_train_begin(self, logs: Logs = None) -> None:
        network = find_network(replace_softmax_head(self.model, priors="uniform"))
        self._adapter = DataAdapter(network, *self._data)
        self.angles = []

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        kernel = split_softmax_model(self.model)[1].get_weights()[0].T
        set_centroids(self._adapter.network, self._adapter.iterate_encoded())
        state = self._adapter.network.layer.get_state()
        present = state["counts"] > 0
        anchors = np.concatenate([-kernel, kernel]) if len(kernel) == 1 else kernel
        anchors = normalize_numpy(anchors - anchors[present].mean(axis=0))
        centroids = normalize_numpy(state["centroids"] - state["centroids"][present].mean(axis=0))
        angles = np.degrees(np.arccos(np.clip((anchors * centroids).sum(axis=1), -1, 1)))
        self.angles.append(np.where(present, angles, np.nan))
        if logs is not None:
            logs["anchor_angle"] = float(angles[present].mean())
