"""Tests that need the `hub` extra."""

import keras
import numpy as np
import pytest
from sklearn.preprocessing import normalize

import keras_corel as kc
from keras_corel.encoders import text
from tests.helpers import compute_outputs, fit_model, make_blobs, make_messages, run_python

pytestmark = pytest.mark.hub
QUERIES = ["my purse was taken", "the courier lost it", "show my balance " * 500]


def make_vocabulary(texts):
    return ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(texts).split()))]


def test_backbone_is_trained_extended_and_served(tmp_path):
    import keras_hub

    backbone = keras_hub.models.ResNetBackbone(
        [64], [3], [64], [1], [1], "basic_block", image_shape=(8, 8, 3)
    )
    layers = [backbone, keras.layers.Flatten(), kc.CentroidLayer(3), kc.NearestCentroid()]
    model = keras.Sequential([keras.Input((8, 8, 3)), *layers])
    model.compile("adam", kc.CorelLoss())
    x, y = make_blobs(120, 4, 192)
    x = x.reshape(-1, 8, 8, 3)
    fit_model(model, x[y < 3], y[y < 3])
    kc.serving_model(kc.add_classes(model, x[y == 3])).save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        compute_outputs(keras.saving.load_model(tmp_path / "model.keras"), x), y
    )


@pytest.fixture(scope="module")
def model():
    texts = ["I lost my card", "someone stole my wallet", "what is my balance", "how much have I"]
    model = kc.CorelTextClassifier().fit(texts, ["theft", "theft", "balance", "balance"])
    return model.add_classes(["the box never came", "where is my package"], ["lost parcel"] * 2)


@pytest.mark.xdist_group("default_text")
class TestDefaultTextEncoder:
    def test_default_text_encoder_classifies_queries(self, model):
        assert model.predict(QUERIES).tolist() == ["theft", "lost parcel", "balance"]

    def test_default_text_embeddings_match_keras_hub(self, model):
        import keras_hub

        # KerasHub pads every text to full length, and does not strip accents.
        reference = keras_hub.models.TextEmbedder.from_preset(text.DEFAULT_PRESET)
        expected = reference(reference.preprocessor([*QUERIES, "a cafe"]))
        final, intermediate = np.split(model.encode([*QUERIES, "a café"]), 2, axis=1)
        np.testing.assert_allclose(normalize(final), expected, atol=1e-5)
        tokens, backbone = reference.preprocessor(QUERIES), reference.backbone
        hidden = keras.Model(backbone.input, backbone.transformer_layers[3].output)(tokens)
        expected = np.einsum("itv,it->iv", hidden, np.array(tokens["padding_mask"], "float32"))
        np.testing.assert_allclose(normalize(intermediate[:3]), normalize(expected), atol=1e-5)

    def test_default_text_intermediate_layer_has_quarter_of_variance(self, model):
        final, intermediate = np.split(model.encode(text._PROBE_TEXTS), 2, axis=1)
        ratio = intermediate.var(axis=0).sum() / final.var(axis=0).sum()
        assert ratio == pytest.approx(0.25, abs=1e-3)

    def test_default_text_encoder_maps_blank_to_zeros(self, model):
        assert not model.encode([""]).any()

    def test_default_text_model_loads_offline(self, model, tmp_path):
        model.save(tmp_path / "model.keras")
        code = "import keras_corel as kc; print(kc.load('model.keras').predict('café robbed')[0])"
        environment = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
        assert run_python("-c", code, cwd=tmp_path, **environment).strip() == "theft"


def test_backbone_without_intermediate_outputs_is_saved(tmp_path):
    from keras_hub import models

    texts, y = make_messages(9)
    vocabulary = make_vocabulary(texts)
    preprocessor = models.BertTextClassifierPreprocessor(models.BertTokenizer(vocabulary), 16)
    task = models.DebertaV3TextClassifier(
        models.DebertaV3Backbone(len(vocabulary), 3, 1, 8, 8), 2, preprocessor
    )
    model = kc.CorelTextClassifier(task).fit(texts, y)
    model.save(tmp_path / "model.keras")
    np.testing.assert_allclose(kc.load(tmp_path / "model.keras").encode(texts), model.encode(texts))


@pytest.mark.one_backend
def test_fine_tuned_local_preset_matches_its_onnx_export(tmp_path):
    import keras_hub
    import onnxruntime

    texts, y = make_messages(150)
    vocabulary, preset_directory = make_vocabulary(texts), tmp_path / "preset"
    keras_hub.models.BertTokenizer(vocabulary).save_to_preset(preset_directory)
    keras_hub.models.BertBackbone(len(vocabulary), 3, 2, 32, 32).save_to_preset(preset_directory)
    model = kc.CorelTextClassifier(preset_directory, fine_tune=True, epochs=2).fit(texts, y)
    texts, y = make_messages(30, seed=1)
    assert model.score(texts, y) > 0.9
    kc.serving_model(model, "answer").export(str(tmp_path / "model.onnx"), "onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    texts = [*texts, "", "w1 " * 40]
    actual = session.run(["label", "confidence", "known"], model.preprocess(texts))
    labels, confidence, known = model.answer(texts)
    expected = [kc.class_numbers(model, labels), confidence, known]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert not actual[2][-2]
