"""Any sequence of edits, saves and loads gives the scores of one fit on the same samples."""

import functools
import pickle
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import keras_corel as kc
from keras_corel.encoders import fitters
from keras_corel.engine.network import find_network
from keras_corel.ops.similarity import ABSENT_SCORE
from tests.discriminant_helpers import (
    FEATURE_COUNT,
    SEEDS,
    fit_discriminant_model,
)
from tests.helpers import compute_outputs, make_blobs, make_model

pytestmark = pytest.mark.many_traces
X, Y = make_blobs(400, 20, spread=0.3)
PROBES = X[:40] + 0.1
CHOICES = st.integers(0, 99)
# The larger size exceeds half of FEATURE_COUNT, so it refactorizes instead of updating.
BATCH_SIZES = st.sampled_from([1, 2, 5, 40])
INITIAL_CLASS_COUNT = 3
# Imbalanced, so that the priors add offsets to the scores.
INITIAL_INDICES = np.r_[
    np.flatnonzero(Y == 0), np.flatnonzero(Y == 1)[:10], np.flatnonzero(Y == 2)[:5]
]


def reload_model(model, use_pickle, load=keras.saving.load_model):
    if use_pickle:
        return pickle.loads(pickle.dumps(model))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.keras")
        model.save(path)
        return load(path)


class EuclideanEdits(RuleBasedStateMachine):
    """The reference stores each column's samples and merge target, and every class name."""

    @initialize()
    def fit_model(self):
        self.names = ["a", "b", "c", "d"]
        self.merge_targets = [0, 1, 2, 3]
        self.column_by_name = {name: column for column, name in enumerate(self.names)}
        self.samples = [list(X[column == Y][:6]) for column in range(4)]
        self.added_examples = []
        self.model = make_model(4, hidden=(), similarity="euclidean", class_names=self.names)
        kc.update_centroids(self.model, np.concatenate(self.samples), np.arange(4).repeat(6))
        self.variance = np.concatenate(self.samples).var(axis=0).sum()

    def get_active_columns(self):
        return [
            column
            for column, target in enumerate(self.merge_targets)
            if self.samples[column] and target == column
        ]

    def choose_column(self, choice):
        columns = self.get_active_columns()
        return columns[choice % len(columns)]

    def get_members(self, target):
        return [column for column, other in enumerate(self.merge_targets) if other == target]

    def assign_new_name(self, column):
        name = f"name {len(self.column_by_name)}"
        self.names[column : column + 1] = [name]
        self.column_by_name[name] = column
        return name

    @rule(size=st.integers(1, 4))
    def add_class(self, size):
        column = len(self.samples)
        x = X[column % 20 == Y][:size] + column // 20
        self.samples.append(list(x))
        self.merge_targets.append(column)
        self.model = kc.add_classes(self.model, x, [self.assign_new_name(column)] * size)

    @rule(name_choice=CHOICES, sample_choice=CHOICES)
    def add_example(self, name_choice, sample_choice):
        """The label may be a former name, or that of a merged or removed class."""
        name = sorted(self.column_by_name)[name_choice % len(self.column_by_name)]
        column = self.column_by_name[name]
        target = self.merge_targets[column]
        sample = X[column % 20 == Y][6 + sample_choice % 14]
        kc.add_examples(self.model, sample[None], [name])
        distances = {
            member: np.linalg.norm(sample - np.mean(self.samples[member], axis=0))
            for member in self.get_members(target)
            if self.samples[member]
        }
        nearest = min(distances, key=distances.get, default=target)
        if self.samples[nearest]:
            self.added_examples.append((nearest, sample, name))
        self.samples[nearest].append(sample)

    @precondition(lambda self: self.added_examples)
    @rule()
    def remove_last_example(self):
        column, sample, name = self.added_examples.pop()
        kc.remove_examples(self.model, sample[None], [name])
        self.samples[column].pop()

    @rule(choice=CHOICES)
    def rename_class(self, choice):
        column = self.choose_column(choice)
        kc.rename_class(self.model, self.names[column], self.assign_new_name(column))

    @precondition(lambda self: len(self.get_active_columns()) > 2)
    @rule(first=CHOICES, second=CHOICES, use_new_name=st.booleans())
    def merge_classes(self, first, second, use_new_name):
        target = self.choose_column(first)
        source = self.choose_column(first + 1 + second % (len(self.get_active_columns()) - 1))
        labels = [self.names[target], self.names[source]]
        into = self.assign_new_name(target) if use_new_name else labels[0]
        kc.merge_classes(self.model, labels, into)
        self.merge_targets = [target if old == source else old for old in self.merge_targets]

    @precondition(lambda self: len(self.get_active_columns()) > 2)
    @rule(choice=CHOICES)
    def remove_class(self, choice):
        target = self.choose_column(choice)
        kc.remove_class(self.model, self.names[target])
        for column in self.get_members(target):
            self.samples[column] = []
        self.added_examples = [entry for entry in self.added_examples if self.samples[entry[0]]]

    @rule(choice=CHOICES, edit_index=st.integers(0, 3))
    def apply_invalid_edit(self, choice, edit_index):
        name = self.names[self.choose_column(choice)]
        other_name = self.names[self.choose_column(choice + 1)]
        edits = [
            lambda: kc.rename_class(self.model, name, other_name),
            lambda: kc.merge_classes(self.model, [name, "no such class"], "new"),
            lambda: kc.add_examples(self.model, X[:2], [name, "no such class"]),
            lambda: kc.remove_examples(self.model, X[:99], [name] * 99),
        ]
        with pytest.raises(ValueError):
            edits[edit_index]()

    @rule(use_pickle=st.booleans())
    def save_and_load(self, use_pickle):
        self.model = reload_model(self.model, use_pickle)

    @invariant()
    def check_scores(self):
        expected = np.full((len(PROBES), len(self.samples)), ABSENT_SCORE)
        for samples, target in zip(self.samples, self.merge_targets, strict=True):
            if samples:
                squared_distances = np.square(PROBES - np.mean(samples, axis=0)).sum(axis=1)
                scores = -squared_distances / 2 / self.variance
                expected[:, target] = np.maximum(expected[:, target], scores)
        np.testing.assert_allclose(
            compute_outputs(self.model, PROBES), expected, rtol=1e-5, atol=1e-5
        )
        assert self.model.layers[-2].class_names == self.names
        labels = np.array(self.names)[expected.argmax(axis=1)]
        np.testing.assert_array_equal(kc.answer(self.model, PROBES).label, labels)


class DiscriminantEdits(RuleBasedStateMachine):
    """The reference stores sample indices. A label is both a class of `Y` and a class index."""

    tolerance = 1e-4

    def __init__(self, fit_model):
        super().__init__()
        self.model = fit_model()
        self.initial_layer = find_network(self.model).layer.copy()
        self.features = kc.representations(self.model, X)
        self.probe_features = kc.representations(self.model, PROBES)
        self.indices = INITIAL_INDICES
        self.class_count = INITIAL_CLASS_COUNT

    def draw_indices(self, seed, size, labels):
        """Draws with replacement, so that a sample may be added several times."""
        return np.random.default_rng(seed).choice(np.flatnonzero(np.isin(Y, labels)), size)

    @rule(seed=SEEDS, size=BATCH_SIZES)
    def add_class(self, seed, size):
        indices = self.draw_indices(seed, size, self.class_count)
        self.model = kc.add_classes(self.model, X[indices], Y[indices])
        self.indices = np.r_[self.indices, indices]
        self.class_count += 1

    @rule(seed=SEEDS, size=BATCH_SIZES)
    def add_examples(self, seed, size):
        indices = self.draw_indices(seed, size, range(self.class_count))
        kc.add_examples(self.model, X[indices], Y[indices])
        self.indices = np.r_[self.indices, indices]

    @precondition(lambda self: len(self.indices) > INITIAL_CLASS_COUNT)
    @rule(seed=SEEDS, size=BATCH_SIZES)
    def remove_examples(self, seed, size):
        """Retains one sample of each initial class, so that at least two classes remain."""
        self.indices = np.random.default_rng(seed).permutation(self.indices)
        retained = np.unique(Y[self.indices], return_index=True)[1][:INITIAL_CLASS_COUNT]
        removed = np.delete(np.arange(len(self.indices)), retained)[:size]
        kc.remove_examples(self.model, X[self.indices[removed]], Y[self.indices[removed]])
        self.indices = np.delete(self.indices, removed)

    @rule()
    def apply_invalid_removal(self):
        count = len(self.indices) + 1
        with pytest.raises(ValueError, match="not among"):
            kc.remove_examples(self.model, X[[0] * count], [0] * count)

    @rule(use_pickle=st.booleans())
    def save_and_load(self, use_pickle):
        load = keras.saving.load_model if isinstance(self.model, keras.Model) else kc.load
        self.model = reload_model(self.model, use_pickle, load)

    @invariant()
    def check_scores(self):
        layer = kc.CentroidLayer(
            self.class_count,
            "discriminant",
            priors="uniform",
            regularization=self.initial_layer.regularization,
        )
        refitted = keras.Sequential([keras.Input((FEATURE_COUNT,)), layer])
        kc.update_centroids(refitted, self.features[self.indices], Y[self.indices])
        assert self.initial_layer.decision_rule.offsets.numpy().any()
        layer.decision_rule.copy_from(self.initial_layer.decision_rule)
        present = np.unique(Y[self.indices])
        expected = compute_outputs(refitted, self.probe_features)
        actual = self.compute_scores(present)
        np.testing.assert_allclose(actual, expected[:, present], rtol=0, atol=self.tolerance)

    def compute_scores(self, present):
        scores = compute_outputs(self.model, PROBES)
        assert (np.delete(scores, present, axis=1) < ABSENT_SCORE / 2).all()
        return scores[:, present]


class EstimatorEdits(DiscriminantEdits):
    # It selects a regularization of 0.01, at which float32 statistics are less accurate.
    tolerance = 5e-4

    @rule(seed=SEEDS, size=BATCH_SIZES, has_new_class=st.booleans())
    def partial_fit(self, seed, size, has_new_class):
        indices = self.draw_indices(seed, size, range(self.class_count))
        if has_new_class:
            indices = np.r_[indices, self.draw_indices(seed, 2, self.class_count)]
            self.class_count += 1
        self.model.partial_fit(X[indices], Y[indices])
        self.indices = np.r_[self.indices, indices]

    def compute_scores(self, present):
        np.testing.assert_array_equal(self.model.classes_, present)
        return self.model.decision_function(PROBES)


def test_euclidean_edits_match_the_class_means():
    run_state_machine_as_test(EuclideanEdits, settings=settings(stateful_step_count=20))


def test_discriminant_edits_match_one_fit():
    fit_model = functools.partial(
        fit_discriminant_model, X[INITIAL_INDICES], Y[INITIAL_INDICES], priors="empirical"
    )
    run_state_machine_as_test(
        lambda: DiscriminantEdits(fit_model),
        settings=settings(max_examples=8, stateful_step_count=12),
    )


def test_estimator_edits_and_partial_fit_match_one_fit(monkeypatch):
    monkeypatch.setattr(fitters, "LEARNED_FEATURE_COUNT", FEATURE_COUNT)
    classifier = kc.CorelClassifier(random_state=0)
    saved = pickle.dumps(classifier.partial_fit(X[INITIAL_INDICES], Y[INITIAL_INDICES]))
    run_state_machine_as_test(
        lambda: EstimatorEdits(functools.partial(pickle.loads, saved)),
        settings=settings(max_examples=8, stateful_step_count=12),
    )
