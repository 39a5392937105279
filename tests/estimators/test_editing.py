"""Edits of fitted estimators, for tables, texts and images."""

import copy
import functools

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import keras_corel as kc
from tests.helpers import count_words, make_blobs, make_messages

one_backend, many_traces = pytest.mark.one_backend, pytest.mark.many_traces
NAMES = np.array(["card", "parcel", "bill", "login", "fee"])
Y = NAMES[np.arange(300) % 5]


def make_table(seed):
    x = pd.DataFrame(make_blobs(300, 5, seed=seed)[0], columns=list("uvwxyz"))
    return x.assign(kind=np.where(x["u"] > 0, "high", "low"))


def make_texts(seed):
    return np.array(make_messages(300, NAMES, seed)[0])


def make_images(seed):
    colors = (128 + 25 * make_blobs(300, 5, 3, seed, spread=0.1)[0]).clip(0, 255).astype("uint8")
    return np.tile(colors[:, None, None], (1, 4, 4, 1))


def compute_mean_colors(images):
    return [np.mean(image, axis=(0, 1)) - 128 for image in images]


CASES = {
    "kernel": (make_table, kc.CorelClassifier, {}),
    "network": (make_table, kc.CorelClassifier, {"epochs": 10}),
    "text": (make_texts, kc.CorelTextClassifier, {"encoder": count_words}),
    "image": (make_images, kc.CorelImageClassifier, {"encoder": compute_mean_colors}),
}


@functools.cache
def fit_case(name):
    make_samples, estimator_class, parameters = CASES[name]
    model = estimator_class(random_state=0, verbose=0, **parameters)
    return model.fit(make_samples(0)[Y != "fee"], Y[Y != "fee"])


def get_case(name):
    """A copy of a model that lacks the class "fee", its training samples, and test samples."""
    make_samples = CASES[name][0]
    return copy.deepcopy(fit_case(name)), make_samples(0), make_samples(1)


@many_traces
@pytest.mark.xdist_group("edit_cases")
@pytest.mark.parametrize("name", CASES)
class TestEveryInputType:
    def test_remove_examples_undoes_add_examples(self, name):
        model, _, x = get_case(name)
        expected, labels = model.decision_function(x), ["bill"] * 2
        assert model.add_examples(x[:2], labels).remove_examples(x[:2], labels) is model
        np.testing.assert_allclose(model.decision_function(x), expected, atol=1e-4)

    def test_partial_fit_does_not_depend_on_batch_order(self, name):
        (first, _, x), (second, _, _) = get_case(name), get_case(name)
        assert first.partial_fit(x[:20], Y[:20]) is first
        second.partial_fit(x[12:20], Y[12:20]).partial_fit(x[:12], Y[:12])
        assert first.classes_.tolist() == sorted(NAMES)
        assert first.score(x, Y) > 0.95
        np.testing.assert_allclose(
            first.decision_function(x), second.decision_function(x), rtol=1e-4, atol=1e-4
        )

    def test_class_edits_survive_retraining_and_saving(self, name, tmp_path):
        model, x, x_test = get_case(name)
        assert model.rename_class("card", "plastic") is model
        assert model.merge_classes(["parcel", "bill"], "post") is model
        assert model.remove_class("login").classes_.tolist() == ["plastic", "post"]
        mask = Y != "login"
        assert model.retrain(x[mask], Y[mask], validation_data=(x_test[mask], Y[mask])) is model
        model.save(tmp_path / "model.keras")
        model = kc.load(tmp_path / "model.keras", CASES[name][2].get("encoder"))

        aliases = {"card": "plastic", "parcel": "post", "bill": "post"}
        labels = pd.Series(Y).replace(aliases).to_numpy()
        assert model.classes_.tolist() == ["fee", "plastic", "post"]
        assert model.score(x_test[mask], labels[mask]) == model.score(x_test[mask], Y[mask]) > 0.97
        assert model.predict_proba(x_test).shape == (300, 3)
        pairs = zip(labels[mask], model.prediction_sets(x_test[mask]), strict=True)
        assert np.mean([label in prediction_set for label, prediction_set in pairs]) >= 0.95

        assert (model.nearest_rows(x_test[:3], x, Y, 2).labels == labels[:3, None]).all()
        suspects = model.suspect_rows(x, ["fee", *Y[1:]], k=1)
        assert (suspects.tolist(), suspects.suggested.tolist()) == ([0], ["plastic"])
        assert "login" in Y[model.rows_to_label(x_test, 5)]


@many_traces
@pytest.mark.xdist_group("edit_cases")
@pytest.mark.parametrize(
    "edit",
    [
        lambda model, x: model.merge_classes(["parcel", "bill"], "post"),
        lambda model, x: model.add_examples(x[:3], ["bill"] * 3),
    ],
    ids=["merge_classes", "add_examples"],
)
def test_interrupted_edit_changes_nothing(edit, monkeypatch):
    """Interrupts the edit after each of its variable assignments in turn."""
    model, _, x = get_case("image")
    assign, assignment_count = keras.Variable.assign, 0

    def assign_and_interrupt(variable, value):
        nonlocal assignment_count
        result = assign(variable, value)
        assignment_count += 1
        if assignment_count == interrupt_at:
            raise KeyboardInterrupt
        return result

    def get_state():
        return model.classes_, model.decision_function(x), model.answer(x), model.threshold_

    expected = get_state()
    for interrupt_at in range(1, 100):
        assignment_count = 0
        try:
            with monkeypatch.context() as patch:
                patch.setattr(keras.Variable, "assign", assign_and_interrupt)
                edit(model, x)
        except KeyboardInterrupt:
            np.testing.assert_equal(get_state(), expected)
        else:
            assert interrupt_at > 1
            break
    expected_scores = edit(get_case("image")[0], x).decision_function(x)
    np.testing.assert_allclose(model.decision_function(x), expected_scores, atol=1e-4)


@one_backend
def test_first_partial_fit_equals_fit():
    images = make_images(0)[:50]
    model = kc.CorelImageClassifier(compute_mean_colors, random_state=0)
    actual = model.partial_fit(images, Y[:50], classes=NAMES).predict_proba(images)
    np.testing.assert_allclose(actual, model.fit(images, Y[:50]).predict_proba(images), atol=1e-6)


@one_backend
def test_partial_fit_rejects_label_outside_classes():
    with pytest.raises(ValueError, match="among `classes`. Received 'fee'"):
        kc.CorelClassifier().partial_fit(make_table(0), Y, classes=NAMES[:4])


# Overlapping classes. Each text is an index into the embeddings.
LABELS = np.arange(1200) % 20
EMBEDDINGS = np.eye(128)[LABELS] + np.random.default_rng(0).normal(0, 0.28, (1200, 128))
TEXTS = np.arange(1200).astype(str)


def look_up_embeddings(texts):
    return EMBEDDINGS[np.array(texts, int)]


@pytest.fixture(scope="module")
def overlapping_model():
    return kc.CorelTextClassifier(look_up_embeddings, random_state=0).fit(TEXTS[:400], LABELS[:400])


@one_backend
@pytest.mark.xdist_group("corrections")
class TestCorrections:
    @pytest.fixture
    def model(self, overlapping_model):
        return copy.deepcopy(overlapping_model)

    @pytest.fixture
    def errors(self, model):
        indices = 400 + np.flatnonzero(model.predict(TEXTS[400:700]) != LABELS[400:700])[:20]
        assert len(indices) == 20
        return TEXTS[indices], LABELS[indices]

    def test_add_examples_fixes_most_errors(self, model, errors):
        assert model.add_examples(*errors).score(*errors) > 0.5

    def test_correct_predictions_fixes_all_errors_and_keeps_accuracy(self, model, errors):
        accuracy = model.score(TEXTS[700:], LABELS[700:])
        assert model.correct_predictions(*errors) is model
        assert model.score(*errors) == 1
        assert model.score(TEXTS[700:], LABELS[700:]) > accuracy - 0.02

    def test_conflicting_corrections_raise_and_change_nothing(self, model):
        expected = model.decision_function(TEXTS[400:410])
        with pytest.raises(ValueError, match="Samples 0 and 2 conflict"):
            model.correct_predictions(TEXTS[[400, 401, 400]], [3, 4, 5])
        np.testing.assert_array_equal(model.decision_function(TEXTS[400:410]), expected)


@one_backend
def test_retrain_on_seen_samples_keeps_the_calibration_conservative():
    x, y = make_blobs(300, 4, 20, spread=6)
    x_test, _ = make_blobs(500, 4, 20, seed=1, spread=6)
    model = kc.CorelClassifier(epochs=25, random_state=0, verbose=0).fit(x, y)
    before = model.answer(x_test)
    after = model.retrain(x, y, steps=5).answer(x_test)
    assert after.known.mean() > before.known.mean() - 0.05
    assert after.confidence.mean() < before.confidence.mean() + 0.05
    with pytest.raises(ValueError, match="calibrate"):
        model.prediction_sets(x_test)


@many_traces
def test_retrain_on_all_samples_does_not_count_them_twice():
    x, y = make_blobs(120, spread=2)
    model = kc.CorelClassifier(random_state=0, verbose=0).fit(x, y)
    model.add_examples(x[:40], y[:40]).retrain(x, y)
    assert model.classifier_.layers[-2].read_variable("counts").sum() == pytest.approx(120)


@many_traces
def test_retrain_learns_new_categories():
    def make_samples(categories, seed):
        indices = np.arange(120) % len(categories)
        noise = np.random.default_rng(seed).normal(size=120)
        return pd.DataFrame({"category": np.array(categories)[indices], "x": noise}), indices % 2

    model = kc.CorelClassifier(random_state=0).fit(*make_samples([*"ab"], 0))
    model.retrain(*make_samples([*"abcdef"], 1))
    assert model.score(*make_samples([*"abcdef"], 2)) == 1


@many_traces
def test_nearest_rows_searches_table_longer_than_one_chunk():
    model = kc.CorelClassifier(similarity="whitened", epochs=1, random_state=0)
    model.fit(make_table(0)[:50], Y[:50])
    query = make_table(2)[:1]
    table = pd.concat([make_table(1)] * 220 + [query])  # Its index has duplicates.
    assert model.nearest_rows(query, table, k=1).rows.tolist() == [[66_000]]


@many_traces
def test_directory_supplies_samples_and_labels(tmp_path):
    for index, (pixels, label) in enumerate(zip(make_images(0)[:30], Y, strict=False)):
        (tmp_path / label).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / label / f"{index}.png")
    images = make_images(1)[:5]
    model = kc.CorelImageClassifier(compute_mean_colors, verbose=0).fit(images[:3], Y[:3])
    assert model.retrain(tmp_path).score(tmp_path) == 1
    assert model.nearest_rows(images, tmp_path, k=1).labels.ravel().tolist() == list(NAMES)
    assert model.nearest_rows(images, tmp_path / "fee").labels is None
    assert model.suspect_rows(tmp_path).score.max() < 0.5


@pytest.fixture(scope="module")
def renamed_model():
    """Its integer labels were 0, 10 and 20, and 0 was renamed to 99."""
    x, y = make_messages(30)
    labels = 10 * np.unique(y, return_inverse=True)[1]
    return kc.CorelTextClassifier(count_words, verbose=0).fit(x, labels).rename_class(0, 99)


@many_traces
@pytest.mark.xdist_group("renamed")
class TestIntegerLabels:
    def test_former_label_is_not_a_new_class(self, renamed_model):
        model = copy.deepcopy(renamed_model).add_classes(["a bill"], [0])
        assert model.classes_.tolist() == [10, 20, 99]

    def test_new_label_must_have_same_type(self, renamed_model):
        with pytest.raises(ValueError, match="same (kind|type)"):
            renamed_model.rename_class(10, "ten")

    def test_retrain_names_sample_without_label(self, renamed_model):
        with pytest.raises(ValueError, match="Sample 1 has no label"):
            renamed_model.retrain(["a card", "a bill"], [10, None])

    def test_nearest_rows_resolves_former_labels(self, renamed_model):
        x = make_messages(2)[0]
        assert renamed_model.nearest_rows(x, x, [0, 7], k=1).labels.tolist() == [[99], [7]]

    def test_blank_texts_are_never_selected(self, renamed_model):
        pool = ["", "a card", None]
        assert renamed_model.rows_to_label(pool, 3).tolist() == [1]
        assert renamed_model.nearest_rows(["card"], pool).rows.tolist() == [[1]]


@many_traces
def test_described_class_barely_changes_scores_of_merged_classes():
    x, y = make_messages(30)
    model = kc.CorelTextClassifier(count_words, random_state=0).fit(x, y)
    model.merge_classes(["parcel"], "bill")
    expected = model.model_.predict(model.preprocess(x), verbose=0)
    model.add_classes(descriptions={"login": "a forgotten password"})
    actual = model.model_.predict(model.preprocess(x), verbose=0)
    # The name and the description are 2 of 35 samples, and change the scale by half that share.
    np.testing.assert_allclose(actual[:, :3], expected, atol=0.03)
