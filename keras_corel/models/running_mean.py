"""Running class means over an epoch (section 2.6 of the COREL-Net report)."""

import keras
import numpy as np
from keras import ops

from keras_corel.backend import call_stack
from keras_corel.engine.network import find_network
from keras_corel.engine.training_data import TrainingData, check_all_classes_present
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.ops import loss_terms
from keras_corel.ops.similarity import compute_squared_norm
from keras_corel.type_aliases import Tensor


class RunningMean(keras.layers.Layer):
    """Running class means, with the previous epoch's mean imputed for each unseen sample.

    The centroids are therefore stable early in an epoch, and equal its class means at its end.
    """

    def __init__(self, num_classes: int, width: int) -> None:
        super().__init__(dtype="float32", name="running_mean")

        def add_zeros(name: str, *shape: int) -> keras.Variable:
            return self.add_weight(shape, "zeros", trainable=False, autocast=False, name=name)

        # Saved files depend on these names and their order.
        self.sums = add_zeros("sums", num_classes, width)
        self.seen = add_zeros("seen", num_classes)  # Class counts in the current epoch.
        self.last = add_zeros("last", num_classes, width)  # Centroids of the previous epoch.
        self.last_counts = add_zeros("n", num_classes)
        self.squares = add_zeros("squares")
        self.built = True

    def reset_counts(self) -> None:
        self.seen.assign(ops.zeros(self.seen.shape))

    def add_batch(
        self, layer: CentroidLayer, features: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Update the centroids of `layer` with one batch, and return `(centroids, counts)`."""
        weights = ops.divide_no_nan(weights, ops.mean(weights))  # Keeps counts in sample units.
        is_first_batch = ops.all(self.seen == 0)
        last_centroids = ops.where(is_first_batch, layer.state["centroids"].value, self.last.value)
        last_counts = ops.where(is_first_batch, layer.state["counts"].value, self.last_counts.value)
        sums, batch_counts = loss_terms.compute_class_sums(
            features, labels, weights, layer.num_classes
        )
        sums = sums + ops.where(is_first_batch, 0.0, self.sums.value)
        seen_counts = batch_counts + self.seen
        unseen_counts = ops.maximum(last_counts - seen_counts, 0.0)
        counts = seen_counts + unseen_counts
        imputed_sums = unseen_counts[:, None] * last_centroids
        centroids = (sums + imputed_sums) / ops.maximum(counts, 1e-30)[:, None]
        squares = ops.sum(
            weights * layer.similarity_function.compute_squared_norms(layer.state, features)
        )
        squares = squares + ops.where(is_first_batch, 0.0, self.squares.value)
        layer.similarity_function.update_from_running_averages(
            layer.state, sums, seen_counts, squares
        )
        self.squares.assign(squares)
        self.sums.assign(sums)
        self.seen.assign(seen_counts)
        self.last.assign(last_centroids)
        self.last_counts.assign(last_counts)
        layer.state["centroids"].assign(centroids)
        layer.state["counts"].assign(counts)
        batch_impurity = _compute_gini_impurity(batch_counts)
        layer.enable_batch_statistics(batch_impurity >= _compute_gini_impurity(counts) / 2)
        layer.update_kernel()
        return centroids, counts


def _compute_gini_impurity(counts: Tensor) -> Tensor:
    """Return the probability that two random samples have different classes."""
    return 1 - compute_squared_norm(ops.divide_no_nan(counts, ops.sum(counts)))


class RunningPriorUpdate(keras.callbacks.Callback):
    """Sets the priors from the running counts, for a `CorelModel` without `CentroidUpdate`.

    A generator cannot be validated in advance, so the weights are restored if it omits a class.
    """

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        network = find_network(self.model)
        call = call_stack.find_fit_call(self.model)
        self._initial_weights = None
        if call and network.layer.has_centroids and not TrainingData(network, call).is_reiterable:
            self._initial_weights = [np.array(weight) for weight in self.model.get_weights()]
        self._seen_counts = np.zeros(network.classes.count)

    def on_test_begin(self, logs: dict[str, float] | None = None) -> None:
        network = find_network(self.model)
        counts = network.layer.state["counts"]
        class_sizes = np.array(counts.numpy())
        self._seen_counts += self.model.running.seen.numpy()
        counts.assign(class_sizes)  # Assignments in compiled steps do not update host state.
        network.layer.decision_rule.set_sizes(class_sizes)
        network.compute_centroid_distance()  # Called only to validate the weights.

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self.on_test_begin()

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        if self._initial_weights is not None:
            try:
                check_all_classes_present(find_network(self.model), self._seen_counts)
            except ValueError:
                self.model.set_weights(self._initial_weights)
                raise
