"""`CorelTextClassifier`, with encoders that need no download. See also test_keras_hub.py."""

import copy
import pickle
import tracemalloc

import keras
import keras_tuner
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import KFold
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_corel as kc
from keras_corel.encoders import fine_tuning, pretrained
from keras_corel.preprocessing.class_descriptions import split_name
from tests.helpers import compute_outputs, count_words, make_messages

one_backend, many_traces = pytest.mark.one_backend, pytest.mark.many_traces


def make_classifier(encoder=count_words, **parameters):
    return kc.CorelTextClassifier(encoder, random_state=0, **parameters)


def make_lookup_classifier(embeddings, **parameters):
    """Returns a classifier, and the texts that its encoder maps to `embeddings`."""
    model = make_classifier(lambda texts: embeddings[np.array(texts, int)], **parameters)
    return model, np.arange(len(embeddings)).astype(str)


class RecordingEncoder:
    def __init__(self):
        self.texts = []

    def __call__(self, texts):
        self.texts += texts
        return count_words(texts)


@pytest.fixture(scope="module")
def model():
    return make_classifier().fit(*make_messages(90))


@pytest.mark.xdist_group("messages")
class TestFittedClassifier:
    def test_known_texts_are_classified_and_accepted(self, model):
        texts, y = make_messages(200, seed=1)
        prediction = model.answer(texts)
        assert (prediction.label == y).all() and prediction.known.mean() > 0.85

    def test_unrelated_text_is_rejected(self, model):
        assert not model.is_known(["quite other words"])[0]

    def test_added_class_is_predicted_served_and_pickled(self, model):
        model = copy.copy(model).add_classes(*make_messages(5, ["login"]))
        texts, y = make_messages(80, ["card", "login"], seed=2)
        assert model.score(texts, y) == 1
        served = compute_outputs(kc.serving_model(model), model.preprocess(texts))
        np.testing.assert_array_equal(served, kc.class_numbers(model, y))
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(texts), y)

    @many_traces
    def test_single_string_is_one_sample(self, model):
        assert model.predict(make_messages(2)[0][1]).tolist() == ["parcel"]

    @many_traces
    def test_discover_classes_finds_new_topic(self, model):
        texts, y = make_messages(200, ["card", "bill", "login"], seed=1)
        assert set(y[kc.discover_classes(model, texts)[0].rows]) == {"login"}

    @many_traces
    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda m: m.fit(["a card", "a bill"]), "no labels"),
            (lambda m: m.fit(["a card", ""], ["card", "bill"]), "'bill' is blank"),
            (lambda m: m.fit(["a card", "a bill"], ["card"]), "inconsistent numbers"),
            (lambda m: m.fit(["a card", "a bill"], ["card", None]), "Sample 1 has no label"),
            (lambda m: m.predict([]), "at least one (row|sample)"),
            (lambda m: m.predict(np.ones((2, 3))), "table of numbers"),
            (lambda m: m.predict(["a", {"text": "b"}]), "index 1. Received a dict"),
            (lambda m: m.add_classes(descriptions={"login": " "}), "describe the class 'login'"),
            (lambda m: m.add_classes(descriptions="login"), "must be a dict"),
            (lambda m: m.add_classes(["login"], [3]), "Mix of label"),
            (lambda m: m.set_params(fine_tune=True).fit(*make_messages(9)), "no weights to train"),
            (lambda m: m.set_params(encoder=len).fit(*make_messages(9)), "one vector per sample"),
            (
                lambda m: m.set_params(encoder=kc.build_encoder(3)).fit(*make_messages(9)),
                "not take text",
            ),
        ],
    )
    def test_invalid_input_raises_and_changes_nothing(self, model, call, message):
        model, texts = copy.copy(model), make_messages(9)[0]
        expected = model.predict_proba(texts)
        with pytest.raises((TypeError, ValueError), match=message):
            call(model)
        np.testing.assert_array_equal(model.predict_proba(texts), expected)


@many_traces
@pytest.mark.usefixtures("few_features")
def test_input_formats_give_equal_probabilities():
    texts, y = make_messages(30)
    expected = make_classifier().fit(texts, y).predict_proba(texts)
    for x in (
        np.array(texts),
        np.array(texts, "S"),
        pd.Series(texts, index=range(30, 0, -1), dtype="category"),
        pd.DataFrame({"text": texts}),
        pd.Series(texts).str.split(n=1, expand=True),
        pl.Series(texts),
        [f"  {text}\n" for text in texts],
    ):
        actual = make_classifier().fit(x, pd.Series(y)).predict_proba(x)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@many_traces
@pytest.mark.usefixtures("few_features")
def test_dataframe_columns_are_selected_by_name():
    texts, y = make_messages(30)
    table = pd.DataFrame({"subject": texts, "body": "hello", "label": y[::-1]})
    model = make_classifier().fit(table[["subject", "body"]], y)
    expected = model.predict_proba([f"{text}\nhello" for text in texts])
    np.testing.assert_allclose(model.predict_proba(table.iloc[:, ::-1]), expected)
    for fitted, x in ((model, table[["body"]]), (make_classifier().fit(texts, y), table)):
        with pytest.raises(ValueError, match="as in training. Received the columns"):
            fitted.predict(x)


@many_traces
def test_small_classes_are_predicted_beside_large_class():
    y = np.r_[[0, 1] * 3, [2] * 20, [0, 1] * 50]
    embeddings = np.eye(100)[y] + np.random.default_rng(0).normal(0, 0.18, (126, 100))
    model, texts = make_lookup_classifier(embeddings)
    assert model.fit(texts[:26], y[:26]).score(texts[26:], y[26:]) > 0.7


@many_traces
@pytest.mark.usefixtures("few_features")
@pytest.mark.parametrize("parameters", [{}, {"epochs": 2}], ids=["kernel", "network"])
def test_blank_texts_are_not_learned_and_are_rejected(parameters):
    (texts, y), blanks = make_messages(90), ["", None, np.nan, " \n", pd.NA]
    expected = make_classifier(**parameters).fit(texts, y).centroids_
    model = make_classifier(**parameters).fit([*blanks, *texts], [*y[:5], *y])
    kc.add_examples(model, blanks, y[:5])
    np.testing.assert_allclose(model.centroids_, expected, atol=1e-5)
    assert not model.answer(blanks).known.any()
    assert not kc.discover_classes(model, blanks * 10)


@many_traces
@pytest.mark.usefixtures("few_features")
def test_each_text_is_encoded_once_in_order_of_length():
    (texts, y), encoder = make_messages(600), RecordingEncoder()
    model = make_classifier(encoder).fit(texts, y)
    model.answer(texts)
    kc.suspect_rows(model, texts, y)
    assert sorted(encoder.texts) == sorted({*texts, *y})
    lengths = [len(text) for text in encoder.texts if text not in y]
    assert lengths == sorted(lengths)


@many_traces
@pytest.mark.usefixtures("few_features")
def test_prediction_memory_does_not_grow_with_text_count(monkeypatch):
    monkeypatch.setattr(pretrained, "_MAX_CACHE_BYTES", 2**20)
    monkeypatch.setattr("keras_corel.encoders.text.TextEncoder.CHUNK_SIZE", 256)
    model = make_classifier().fit(*make_messages(30))
    texts = [f"card {index}" for index in range(20_000)]
    tracemalloc.start()
    try:
        assert np.mean(model.answer(texts).label == "card") > 0.9
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < len(texts) * 256 * 4 / 3


@many_traces
class TestClassNamesAndDescriptions:
    labels = ("card_stolen", "ParcelMissing")

    @pytest.fixture
    def model(self):
        return make_classifier().fit(["card gone", "parcel late"], list(self.labels))

    def test_name_is_split_into_words(self):
        assert split_name("myURL_isWrong") == "myURL is Wrong"

    def test_fit_learns_names(self, model):
        assert tuple(model.predict(["stolen", "missing"])) == self.labels

    @pytest.mark.parametrize("argument", ["y", "class_names"])
    def test_add_classes_learns_name(self, model, argument):
        extended = kc.add_classes(model, ["bill high"], **{argument: ["wrong bill"]})
        prediction = extended.answer("wrong")
        assert prediction.label == ["wrong bill"] and prediction.confidence > 0.6

    def test_add_classes_learns_descriptions(self, model):
        model.add_classes(descriptions={"C1": ["login trouble", "forgot password"]})
        assert model.predict(["password", "card"]).tolist() == ["C1", "card_stolen"]

    def test_fit_needs_only_descriptions(self):
        model = make_classifier().fit(descriptions={7: "a lost card", 3: "late parcel"})
        assert model.predict(["parcel", "card"]).tolist() == [3, 7]

    def test_fit_needs_only_names(self):
        model = make_classifier().fit(descriptions=list(self.labels))
        assert model.predict(["parcel"]).tolist() == ["ParcelMissing"]

    def test_descriptions_alone_set_no_threshold(self):
        descriptions = {label: make_messages(20, [label])[0] for label in ("card", "bill")}
        assert make_classifier().fit(descriptions=descriptions).threshold_ is None

    def test_described_class_is_predicted_beside_large_classes(self):
        descriptions = {"login": "login", "card": "plastic"}
        model = make_classifier().fit(*make_messages(300), descriptions=descriptions)
        texts, y = make_messages(40, ["login", "bill"], seed=1)
        assert model.score([*texts, "plastic"], [*y, "card"]) == 1

    @pytest.mark.usefixtures("few_features")
    @pytest.mark.parametrize(
        "names", [["C17", "C18", "C9"], ["class 1", "class 2", "class 3"], "xyz"]
    )
    def test_uninformative_names_change_nothing(self, names):
        texts, y = make_messages(9)
        indices = np.unique(y, return_inverse=True)[1]
        labels = np.sort([name * 2 for name in names])[indices]
        expected = make_classifier().fit(texts, indices).predict_proba(texts)
        actual = make_classifier().fit(texts, labels).predict_proba(texts)
        np.testing.assert_allclose(actual, expected)


@many_traces
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("class_count", [3, 30])
def test_one_text_per_class_matches_nearest_neighbor(class_count):
    y = np.arange(300) % class_count
    embeddings = np.eye(100)[y] + np.random.default_rng(0).normal(0, 0.1, (300, 100))
    (model, texts), labels = make_lookup_classifier(embeddings), np.char.add("C", y.astype(str))
    model.fit(texts[:class_count], labels[:class_count])
    nearest = (embeddings @ embeddings[:class_count].T).argmax(axis=1)
    assert model.score(texts, labels) > np.mean(nearest == y) - 0.02


@many_traces
def test_added_class_does_not_absorb_small_classes():
    y = np.arange(306) % 3
    embeddings = np.eye(100)[y] + np.random.default_rng(0).normal(0, 0.13, (306, 100))
    model, texts = make_lookup_classifier(embeddings)
    model.fit(texts[[0, 1, 3, 4]], [0, 1] * 2).add_classes(texts[[2, 5]], [2, 2])
    assert model.score(texts[6:], y[6:]) > 0.97


def make_topic_embeddings(topics, rng, noise=0.06):
    """Like sentence embeddings, they share a common direction and vary most along a few others."""
    basis_rng = np.random.default_rng(1)
    common, means = basis_rng.normal(0, 0.05, 128), basis_rng.normal(0, 0.08, (200, 128))
    scales = noise * np.geomspace(2, 0.3, 128)
    return common + means[topics] + scales * rng.normal(size=(len(topics), 128))


@one_backend
def test_skewed_classes_reject_unrelated_texts():
    """One large class of six topics, twelve classes of 80 down to 1 samples, and a mixed class."""
    small_topics = np.arange(6, 18).repeat([80, 60, 40, 30, 20, 15, 10, 7, 5, 3, 2, 1])
    topics = np.r_[np.arange(750) % 6, small_topics, np.arange(18, 48)]
    y = topics.clip(5, 18)
    in_scope, unrelated = topics[:-30:3], np.arange(300) % 100 + 100
    embeddings = make_topic_embeddings(np.r_[topics, in_scope, unrelated], np.random.default_rng(0))
    model, texts = make_lookup_classifier(embeddings)
    is_known = model.fit(texts[: len(y)], y).is_known(texts[len(y) :])
    assert is_known[: len(in_scope)].mean() > 0.9
    assert is_known[len(in_scope) :].mean() < 0.05


@one_backend
def test_described_class_is_accepted():
    rng, y = np.random.default_rng(0), np.arange(300) % 10
    samples = make_topic_embeddings(np.r_[y, np.full(200, 10)], rng)
    description = make_topic_embeddings([10], rng)
    model, texts = make_lookup_classifier(np.r_[samples, description])
    model.fit(texts[:300], y).add_classes(descriptions={10: texts[-1]})
    prediction = model.answer(texts[300:-1])
    assert np.mean(prediction.known & (prediction.label == 10)) > 0.85


@one_backend
@pytest.mark.parametrize("has_groups", [False, True])
def test_texts_from_few_templates_give_expected_acceptance_rate(has_groups):
    rng, groups = np.random.default_rng(0), np.arange(600) % 40
    originals = make_topic_embeddings(np.arange(440) % 4, rng)
    filled_templates = originals[groups] + rng.normal(0, 0.02, (600, 128))
    model, texts = make_lookup_classifier(np.r_[filled_templates, originals[40:]])
    model.fit(texts[:600], groups % 4, groups=groups if has_groups else None)
    assert model.is_known(texts[600:]).mean() > 0.88


@many_traces
@pytest.mark.parametrize("parameters", [{}, {"epochs": 3}], ids=["kernel", "network"])
def test_near_duplicates_do_not_raise_threshold(parameters):
    rng, y = np.random.default_rng(0), np.arange(540) % 3
    originals = np.eye(64)[y] + rng.normal(0, 0.12, (540, 64))
    duplicates = np.tile(originals[:240], (4, 1)) + rng.normal(0, 0.02, (960, 64))
    model, texts = make_lookup_classifier(np.r_[originals, duplicates], **parameters)
    assert model.fit(texts[540:], np.arange(960) % 3).is_known(texts[240:540]).mean() > 0.88


@many_traces
def test_self_train_labels_raw_texts():
    labelled, (texts, y) = make_messages(6), make_messages(150, seed=2)
    model = make_classifier().fit(*labelled)
    result = kc.self_train(model, *labelled, [*texts, ""], epochs=1, verbose=0)
    assert (result.labels[:-1] == y).all() and result.history["assigned"] == [150]
    assert model.score(*make_messages(60, seed=3)) == 1 and model.threshold_ is None


@many_traces
@pytest.mark.usefixtures("few_features")
def test_keras_tuner_searches_raw_texts(tmp_path):
    def build_model(hp):
        return make_classifier(priors=hp.Choice("priors", ["empirical", "uniform"]))

    oracle = keras_tuner.oracles.GridSearchOracle(keras_tuner.Objective("score", "max"))
    tuner = keras_tuner.SklearnTuner(oracle, build_model, cv=KFold(2), directory=tmp_path)
    texts, y = make_messages(30)
    tuner.search(np.array(texts), y)
    assert tuner.get_best_models()[0].score(texts, y) > 0.9


@many_traces
def test_other_similarity_trains_network():
    model = make_classifier(similarity="cosine", epochs=2).fit(*make_messages(30))
    assert model.n_iter_ == 2 and model.score(*make_messages(30, seed=1)) > 0.9


def build_string_model(texts):
    vectorizer = keras.layers.TextVectorization(output_mode="count")
    vectorizer.adapt(texts)
    return keras.Sequential([keras.Input((), dtype="string"), vectorizer, keras.layers.Dense(16)])


@one_backend
@pytest.mark.usefixtures("few_features")
def test_fine_tuning_trains_a_copy_that_is_logged_and_saved(tmp_path):
    texts, y = make_messages(200)
    encoder = build_string_model(texts)
    initial_weights = encoder.get_weights()
    model = make_classifier(encoder, fine_tune=True, epochs=3)
    model.fit(texts, y, callbacks=[kc.CorelTensorBoard(tmp_path)])
    np.testing.assert_array_equal(encoder.get_weights()[0], initial_weights[0])
    assert np.abs(model.encode(texts) - make_classifier(encoder).encode(texts)).max() > 0.01
    assert model.n_iter_ == 3 and model.threshold_ is not None
    tags = EventAccumulator(str(tmp_path / "validation")).Reload().Tags()
    assert "corel/own_distance" in tags["scalars"] + tags["tensors"]
    tuned_encoder = model.model_.layers[1]
    model.add_classes(["w1 w2"], ["other"]).save(tmp_path / "model.keras")
    assert model.model_.layers[1] is tuned_encoder
    loaded = kc.load(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict_proba(texts), model.predict_proba(texts), atol=1e-6)


@one_backend
@pytest.mark.usefixtures("few_features")
def test_pretrained_encoder_gets_higher_inverse_temperature_and_weight_interpolation(monkeypatch):
    monkeypatch.setattr(fine_tuning, "_MIN_PRETRAINED_PARAMETERS", 100)
    texts, y = make_messages(60)
    encoder = build_string_model(texts)

    class FinalStateRecorder(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            self.kernel = self.model.get_weights()[0].copy()
            self.inverse_temperature = self.model.loss.hardness

    recorder = FinalStateRecorder()
    model = make_classifier(encoder, fine_tune=True, epochs=2).fit(texts, y, callbacks=[recorder])
    initial, actual = encoder.get_weights()[0], model.model_.layers[1].get_weights()[0]
    assert np.abs(recorder.kernel - initial).max() > 1e-4
    np.testing.assert_allclose(actual, 0.4 * initial + 0.6 * recorder.kernel, atol=1e-6)
    assert recorder.inverse_temperature == pytest.approx(1.7 * (8 + 1.5 * np.log2(3 / 2)))
