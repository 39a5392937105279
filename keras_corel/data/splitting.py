"""Cross-validation folds that keep groups of related samples together."""

import numpy as np
from sklearn.model_selection import GroupKFold

# Up to this many samples, a tenth is too few to calibrate on and too many to exclude from training.
SMALL_DATASET_SIZE = 2000


def make_folds(
    labels: np.ndarray,
    groups: np.ndarray,
    fold_count: int,
    seed: int,
    candidates: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Splits the `candidates` indices, by default all, into up to `fold_count` random folds.

    A fold never holds every sample of a class, since those samples could not be classified.
    """
    if candidates is None:
        candidates = np.arange(len(labels))
    fold_count = min(fold_count, len(np.unique(groups[candidates])))
    folds = [candidates]
    if fold_count > 1:
        splitter = GroupKFold(fold_count, shuffle=True, random_state=seed)
        splits = splitter.split(candidates, groups=groups[candidates])
        folds = [candidates[indices] for _, indices in splits]
    class_sizes = np.bincount(labels)
    usable = []
    for fold in folds:
        is_whole_class = np.bincount(labels[fold], minlength=len(class_sizes)) == class_sizes
        # A group may span several classes, and stays on one side as a whole.
        excluded_groups = groups[fold[is_whole_class[labels[fold]]]]
        usable.append(fold[~np.isin(groups[fold], excluded_groups)])
    return [fold for fold in usable if len(fold)]


def make_holdouts(labels: np.ndarray, groups: np.ndarray, seed: int) -> list[np.ndarray]:
    """Alternative index sets to exclude from training an encoder: quarters, or else tenths."""
    is_small = len(np.unique(groups)) <= SMALL_DATASET_SIZE
    return make_folds(labels, groups, 4 if is_small else 10, seed)
