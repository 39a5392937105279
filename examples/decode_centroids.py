"""Trains a decoder on Fashion-MNIST representations, and draws what each centroid looks like.

In the checkout, run `pip install ".[text]"` and `python -m examples.decode_centroids`.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_corel as kc
from benchmarks.data import load

NAMES = [
    "T-shirt",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Boot",
]


def decode_centroids(x: np.ndarray, y: np.ndarray, epochs: int) -> Figure:
    """`x` holds square images, flattened, with values from 0 to 1."""
    pixels = x.shape[1]
    layer = kc.CentroidLayer(len(NAMES))
    model = keras.Sequential([kc.build_encoder(pixels, keep_input=0), layer, kc.NearestCentroid()])
    model.compile("adam", kc.CorelLoss())
    model.fit(x, y, 256, epochs, callbacks=[kc.CentroidUpdate()], verbose=2)

    # Only the direction of a representation has meaning, so the decoder sees nothing else.
    hidden = [keras.layers.UnitNormalization(), keras.layers.Dense(512, "relu")]
    decoder = keras.Sequential([*hidden, keras.layers.Dense(pixels, "sigmoid")])
    decoder.compile(keras.optimizers.Adam(3e-3), "binary_crossentropy")
    decoder.fit(kc.representations(model, x), x, 256, epochs, verbose=2)

    decoded = decoder.predict(layer.centroids.numpy(), verbose=0)
    typical = [x[kc.typical_rows(model, x, y, label, k=1)[0]] for label in range(len(NAMES))]
    figure, side = Figure(figsize=(11, 2.7), layout="constrained"), round(pixels**0.5)
    grid = figure.subplots(2, len(NAMES), subplot_kw={"xticks": [], "yticks": []})
    for column, name, *images in zip(grid.T, NAMES, decoded, typical, strict=True):
        column[0].set_title(name)
        for axes, image in zip(column, images, strict=True):
            axes.imshow(image.reshape(side, side), cmap="gray_r", vmin=0, vmax=1)
    grid[0, 0].set_ylabel("Centroid")
    grid[1, 0].set_ylabel("Typical sample")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output"))
    parser.add_argument("--data-dir", type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    figure = decode_centroids(*load("fashion", args.data_dir).train, epochs=4)
    figure.savefig(args.out / "decoded_centroids.png")


if __name__ == "__main__":
    main()
