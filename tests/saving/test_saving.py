import copy
import json
import pickle
import pickletools
import zipfile

import keras
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import keras_corel as kc
from tests.estimators.test_tables import make_logs_table, make_orders_table
from tests.helpers import count_words, make_blobs, make_messages
from tests.saved_models.cases import build_network, make_edited_cases

pytestmark = pytest.mark.many_traces
X, Y = make_blobs()
CASES = {
    "every column type": lambda: (kc.CorelClassifier(), *make_orders_table(200)),
    "zones and durations": lambda: (
        kc.CorelClassifier(),
        make_logs_table(),
        np.arange(60) % 3 == 0,
    ),
    "float64": lambda: (kc.CorelClassifier(), X.astype(float) + 1.8e9, Y),
    "numbered columns": lambda: (
        kc.CorelClassifier(priors={0: 1, 1: 2, 2: 3}, random_state=np.random.RandomState(1)),
        pd.DataFrame(X),
        Y,
    ),
    "wide and sparse": lambda: (
        kc.CorelClassifier(epochs=1),
        sparse.csr_array(np.pad(X, [(0, 0), (0, 3000)])),
        Y,
    ),
    "custom encoder": lambda: (kc.CorelClassifier(kc.build_encoder(6, [8]), epochs=1), X, Y),
    "unlabelled": lambda: (
        kc.SemiSupervisedCorelClassifier(),
        X,
        [name if index < 30 else -1 for index, name in enumerate(np.array([*"abc"])[Y])],
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.keras"


@pytest.mark.parametrize("case", CASES)
def test_table_estimator_round_trips_without_pickle(case, path, monkeypatch):
    model, x, y = CASES[case]()
    model.fit(x, y).save(path)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    loaded = kc.load(path)
    assert type(loaded) is type(model) and vars(loaded).keys() == vars(model).keys()
    assert loaded.classes_.dtype == model.classes_.dtype
    for actual, expected in zip(loaded.answer(x), model.answer(x), strict=True):
        np.testing.assert_array_equal(actual, expected)
    outputs = keras.saving.load_model(path).predict_on_batch(model.preprocess(x))
    np.testing.assert_array_equal(outputs.argmax(1), kc.class_numbers(model, model.predict(x)))
    assert clone(loaded).fit(x, y).classes_.tolist() == model.classes_.tolist()


def test_function_encoder_is_required_and_verified_on_load(path):
    texts, y = make_messages(60)
    model = kc.CorelTextClassifier(count_words).fit(texts, y).add_classes(descriptions=["a login"])
    model.save(path)
    with pytest.raises(ValueError, match=r"load\(path, encoder=function\)"):
        kc.load(path)
    for wrong_encoder in (lambda x: count_words(x)[:, ::-1], lambda x: count_words(x)[:, :9]):
        with pytest.raises(ValueError, match="not the encoder"):
            kc.load(path, wrong_encoder)
    loaded = kc.load(path, lambda x: count_words(x).toarray().astype("float16"))
    np.testing.assert_allclose(loaded.predict_proba(texts), model.predict_proba(texts), atol=1e-2)
    assert loaded.threshold_ == model.threshold_
    assert not any(
        b"card0" in zipfile.ZipFile(path).read(x) for x in zipfile.ZipFile(path).filelist
    )


def test_failed_save_keeps_existing_file(path):
    kc.CorelClassifier().fit(X, Y).save(path)
    original = path.read_bytes()
    encoder = keras.Sequential([keras.layers.Lambda(lambda x: x + 1)])
    model = kc.CorelClassifier(encoder, epochs=1).fit(X, Y)
    with pytest.raises(ValueError, match="Python lambda"):
        model.save(path)
    assert path.read_bytes() == original and list(path.parent.iterdir()) == [path]


def test_load_reports_invalid_input(path):
    kc.CorelClassifier().fit(X, Y).save(path)
    original = path.read_bytes()
    with pytest.raises(ValueError, match="Leave `encoder` out"):
        kc.load(path, len)
    for change, message in [
        ({"parameters": {"kind": "os.system", "parts": {}}}, "unknown type 'os.system'"),
        ({"class_name": "load"}, "unknown estimator 'load'"),
        ({"format": 99}, "format 99.*Upgrade"),
    ]:
        path.write_bytes(original)
        with zipfile.ZipFile(path, "a") as archive, pytest.warns(match="Duplicate"):
            state = json.loads(archive.read("keras_corel/estimator.json"))
            archive.writestr("keras_corel/estimator.json", json.dumps(state | change))
        with pytest.raises(ValueError, match=message):
            kc.load(path)
    path.write_bytes(original[:100])
    with pytest.raises(ValueError, match="damaged"):
        kc.load(path)
    kc.build_encoder(6).save(path)
    with pytest.raises(ValueError, match="plain model"):
        kc.load(path)


def test_best_estimator_with_metadata_request_can_be_saved(path):
    with config_context(enable_metadata_routing=True):
        model = kc.CorelClassifier(random_state=0).set_fit_request(sample_weight=True)
        model.set_score_request(sample_weight=False)
        search = GridSearchCV(model, {"priors": ["empirical"]}, cv=2)
        best = search.fit(X, Y, sample_weight=np.ones(len(Y))).best_estimator_
        best.save(path)
        unpickled = pickle.loads(pickle.dumps(best))
        assert unpickled.get_metadata_routing().fit.requests["sample_weight"] is True
    np.testing.assert_array_equal(kc.load(path).predict_proba(X), best.predict_proba(X))


class CustomClassifier(kc.CorelClassifier):
    def __init__(self, note=None):
        super().__init__(random_state=3)
        self.note = note


def test_only_pickle_keeps_subclass_and_output_config(path):
    model = CustomClassifier(note={1, 2}).set_output(transform="pandas")
    assert vars(pickle.loads(pickle.dumps(model))) == vars(model)
    unpickled = pickle.loads(pickle.dumps(model.fit(X, Y)))
    assert type(unpickled) is CustomClassifier and vars(unpickled).keys() == vars(model).keys()
    pd.testing.assert_frame_equal(unpickled.transform(X), model.transform(X))
    model.save(path)
    loaded = kc.load(path)
    assert type(loaded) is kc.CorelClassifier and loaded.random_state == 3
    assert not hasattr(loaded, "note")


@pytest.mark.parametrize("name", ["table", "notes", "keras_images"])
def test_pickle_imports_only_estimator_class(name, path):
    model, x, y = make_edited_cases()[name]
    model.fit(x, y).save(path)
    data = pickle.dumps(kc.load(path))
    strings = {value for _, value, _ in pickletools.genops(data) if isinstance(value, str)}
    assert {value for value in strings if "keras_corel" in value} == {type(model).__module__}
    unpickled = pickle.loads(data)
    np.testing.assert_array_equal(unpickled.predict(x), model.predict(x))
    if model.encoder is build_network:
        with pytest.raises(ValueError, match="was not saved"):
            unpickled.fit(x, y)
    else:
        unpickled.fit(x, y)


def test_copies_share_pretrained_encoder():
    model = kc.CorelTextClassifier(count_words).fit(*make_messages(30))
    shallow = copy.copy(model)
    assert all(getattr(shallow, name) is value for name, value in vars(model).items())
    deep = copy.deepcopy(model)
    assert deep.classifier_ is not model.classifier_
    assert deep.preprocessor_.encoder is model.preprocessor_.encoder
    assert not shallow.set_params(verbose=0).preprocessor_.verbose
    assert model.preprocessor_.verbose
