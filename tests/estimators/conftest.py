import pytest

from keras_corel.encoders import fitters, network_training


@pytest.fixture
def few_features(monkeypatch):
    """Speeds up a test that does not measure accuracy. The solver is cubic in the feature count."""
    monkeypatch.setattr(fitters, "_EMBEDDING_FEATURE_COUNT", 512)
    for module in (fitters, network_training):
        monkeypatch.setattr(module, "LEARNED_FEATURE_COUNT", 256)
