"""Adding samples with enough weight that the model predicts their labels."""

import numpy as np
from keras import ops

from keras_corel.data.batches import (
    Batch,
    concatenate_batches,
    factorize_keys,
    hash_samples,
    slice_batch,
)
from keras_corel.editing.exact import commit_statistics
from keras_corel.engine.data_adapter import DataAdapter
from keras_corel.engine.locking import with_model_lock
from keras_corel.engine.network import Network, TrainedModel, find_network
from keras_corel.engine.routing import relabel_merged_classes
from keras_corel.engine.solver import SolvedStatistics
from keras_corel.engine.transaction import roll_back_on_error
from keras_corel.ops.discriminant import DiscriminantSolver
from keras_corel.ops.similarity import ABSENT_SCORE, normalize_numpy
from keras_corel.type_aliases import InputData

MAX_CORRECTION_WEIGHT = 256
# The lead over the second class, so that rounding and unrelated edits do not undo a correction.
_MIN_MARGIN = 0.02


@with_model_lock
def correct_predictions(
    model: TrainedModel, x: InputData, y: InputData | None = None, *, layer: str | None = None
) -> None:
    """Makes a model predict the given labels for the given samples, without training.

    It adds the samples as `add_examples` does, and doubles the weight of each one until its label
    is predicted. Similar samples are corrected too. It needs `similarity="discriminant"`, which is
    the estimators' default.

    Args:
        model: A trained model, or a fitted estimator.
        x: The samples, in a format that `update_centroids` accepts.
        y: Their true labels, for arrays. The model must already have these classes.
        layer: The name of the `CentroidLayer`, if the model has several.

    Returns:
        None. The model is updated in place. If a correction conflicts with another one, or would
        need the weight of over 256 samples, it raises a `ValueError` and changes nothing.

    Examples:
        >>> classifier = kc.CorelClassifier(random_state=0).fit(x, names[y])
        >>> sample = [0.6 * x[0] + 0.4 * x[1]]
        >>> kc.correct_predictions(classifier, sample, ["owl"])
        >>> classifier.predict(sample).tolist()
        ['owl']
    """
    network = find_network(model, layer)
    centroid_layer = network.layer
    centroid_layer.require_centroids()
    if not centroid_layer.similarity_function.is_solved:
        raise ValueError(
            "`correct_predictions` needs similarity='discriminant'. Received: "
            f"similarity={centroid_layer.similarity!r}, whose class means cannot fit single "
            "samples. Use `add_examples`, or fit the model again with that similarity."
        )
    encoded = DataAdapter(network, x, y).iterate_encoded()
    samples = concatenate_batches(list(relabel_merged_classes(centroid_layer, encoded)))
    samples = Batch(normalize_numpy(samples.x), samples.labels, np.ones(len(samples.labels)))
    _check_consistency(network, samples)

    with roll_back_on_error(network):
        commit_statistics(centroid_layer, _add_until_predicted(network, samples))


def _add_until_predicted(network: Network, samples: Batch) -> SolvedStatistics:
    """A copy of the layer's statistics with `samples`, each weighted until it is predicted."""
    solved = SolvedStatistics.from_layer(network.layer)
    solved.add(samples)
    weights = samples.weights.copy()
    while len(wrong := _find_wrong_predictions(network, solved.get_solver(), samples)):
        if weights[wrong].max() >= MAX_CORRECTION_WEIGHT:
            raise _make_conflict_error(network, samples, wrong[weights[wrong].argmax()])
        solved.add(slice_batch(samples._replace(weights=weights), wrong))
        weights[wrong] *= 2
    return solved


def _find_wrong_predictions(
    network: Network, solver: DiscriminantSolver, samples: Batch
) -> np.ndarray:
    rule = network.layer.decision_rule
    similarities = solver.solve().compute_similarities(samples.x)
    scores = np.array(
        ops.convert_to_numpy(rule.compute_scores(ops.convert_to_tensor(similarities)))
    )
    targets = np.arange(len(scores)), rule.merges.targets[samples.labels]
    target_scores = scores[targets]
    scores[targets] = ABSENT_SCORE
    return np.flatnonzero(target_scores < scores.max(axis=1) + _MIN_MARGIN)


def _check_consistency(network: Network, samples: Batch) -> None:
    if not (has_content := samples.x.any(axis=1)).all():
        raise ValueError(
            f"Sample {has_content.argmin()} is blank, so no label can be predicted from it. "
            "Remove it from the corrections."
        )
    labels = network.layer.decision_rule.merges.targets[samples.labels]
    if not (is_present := network.layer.has_centroid_mask[labels]).all():
        label = network.classes.decode_labels(labels[~is_present]).tolist()[0]
        raise ValueError(
            f"Sample {is_present.argmin()} has the label {label!r}, whose class was removed or is "
            "empty. Omit that correction, or restore the class with `add_examples` first."
        )
    first_indices, groups = factorize_keys(hash_samples(samples.x))
    for index in np.flatnonzero(labels != labels[first_indices[groups]])[:1]:
        first = first_indices[groups[index]]
        names = network.classes.decode_labels(labels[[first, index]]).tolist()
        raise ValueError(
            f"Samples {first} and {index} conflict: the encoder gives them equal features, but "
            f"they have the labels {names[0]!r} and {names[1]!r}. Remove one of them."
        )


def _make_conflict_error(network: Network, samples: Batch, index: int) -> ValueError:
    targets = network.layer.decision_rule.merges.targets
    label = network.classes.decode_labels(targets[samples.labels[[index]]]).tolist()[0]
    return ValueError(
        f"Sample {index} conflicts with similar samples of other classes: it is not predicted as "
        f"{label!r} even with the weight of {MAX_CORRECTION_WEIGHT} samples. Check its label, and "
        "those of similar corrections. Use `nearest_rows` to find the training samples that "
        "conflict with it, and `remove_examples` to remove any that are mislabelled."
    )
