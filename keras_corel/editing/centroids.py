"""Setting the centroids once, outside `fit`."""

from numpy.typing import ArrayLike

from keras_corel.engine import value_checks
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import TrainedModel, find_network
from keras_corel.engine.refresh import ClassTotals, fit_sub_centroids, set_centroids
from keras_corel.engine.transaction import roll_back_on_error
from keras_corel.type_aliases import InputData


@with_model_lock
def update_centroids(
    model: TrainedModel,
    x: InputData,
    y: InputData | None = None,
    sample_weight: ArrayLike | None = None,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
    layer: str | None = None,
) -> None:
    """Sets each centroid to the mean representation of its class, in inference mode.

    The priors are set from the weighted class sizes in `y`. If a class has no samples, it keeps
    its centroid and the priors are unchanged.

    Args:
        model: A model with a `CentroidLayer`, or a fitted estimator.
        x: An array, a dict or list of arrays, or a `tf.data.Dataset`, `PyDataset` or torch
            `DataLoader` of `(x, y)` or `(x, y, weights)` batches.
        y: Class indices, one-hot vectors or class names, for arrays.
        sample_weight: One weight per sample, for arrays. Only their ratios matter.
        batch_size: Samples per forward pass, for arrays. By default 16 to 8,192, by the model's
            size.
        steps: The number of batches to read from a dataset. Required for an infinite one.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        None. The model is updated in place, or left unchanged if an error is raised.

    Examples:
        >>> kc.update_centroids(model, x[:30], names[y[:30]])
        >>> model.layers[-2].counts.numpy().tolist()
        [10.0, 10.0, 10.0]
    """
    network = find_network(model, layer)
    adapter = DataAdapter(network, x, y, sample_weight, batch_size, steps)
    is_first_update = not network.layer.has_centroids
    if adapter.arrays is not None:
        value_checks.check_scale(network, adapter.arrays.x, value_checks.MIN_SCORING_MAGNITUDE)
    totals = ClassTotals(adapter.compute_class_sizes())
    with roll_back_on_error(network):
        fit_sub_centroids(network.layer, set_centroids(network, adapter.iterate_encoded(), totals))
    if is_first_update:
        adapter.copy_names_to_layer()
