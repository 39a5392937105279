"""The data and encoders behind the estimator fixtures. Pickles import the encoders by name."""

import keras
import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import HashingVectorizer

import keras_corel as kc


def count_words(texts):
    return HashingVectorizer(n_features=32).transform(texts)


def compute_mean_colours(images):
    return np.array([np.asarray(image).mean(axis=(0, 1)) for image in images])


def build_network(width):
    return kc.build_encoder(width, [4])


def make_edited_cases():
    """Each estimator with its inputs and labels. None depends on a random generator."""
    steps = np.arange(100)
    indices = steps % 5
    y = np.array(["a", "b\tc", "é", "gone", "new"])[indices]
    table = pd.DataFrame(
        {
            "size": np.where(steps % 7, indices + np.sin(steps) / 3, np.nan),
            "kind": pd.Categorical(np.array([*"vwxyz"])[(indices + (steps % 11 == 0)) % 5]),
            "when": pd.Timestamp("2026-01-01", tz="Europe/Paris")
            + pd.to_timedelta(steps // 5, "D"),
            "wait": pd.to_timedelta(indices, "min"),
            "code": (1000 + indices).astype(str),
        }
    )
    topics = np.array(["card", "parcel", "bill", "login", "fee"])[indices]
    texts = np.array([f"{topic} {topic} w{i % 7} v{i % 11}" for i, topic in enumerate(topics)])
    palette = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [0, 1, 1]])
    colours = 150 * palette[indices] + 40 * np.sin(np.outer(steps, [1, 2, 3])) ** 2
    images = np.tile(colours[:, None, None], (1, 4, 4, 1)).astype("uint8")
    limits = np.c_[indices + steps / 200, np.sin(np.outer(steps**2, [2, 3, 5]))]
    notes = pd.DataFrame({"note": texts, "stamp": 1.8e9 + indices + np.sin(steps) / 9})
    pixels = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Rescaling(1 / 255, -0.4)])
    return {
        "table": (kc.CorelClassifier(), table, y),
        "forest": (kc.CorelClassifier(), limits, y),
        "notes": (kc.CorelClassifier(build_network, epochs=2), notes[["note"]], y),
        "float64": (kc.CorelClassifier(similarity="euclidean"), notes[["stamp"]], y),
        "network": (kc.CorelClassifier(kc.build_encoder(3, [4]), epochs=2), colours / 255, y),
        "unlabelled": (kc.SemiSupervisedCorelClassifier(), colours, y),
        "text": (kc.CorelTextClassifier(count_words), texts, y),
        "images": (kc.CorelImageClassifier(compute_mean_colours), images, y),
        "keras_images": (kc.CorelImageClassifier(pixels), images, y),
    }
