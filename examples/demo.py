"""Handwritten digits: the same network with centroids and with a softmax layer. No download."""

import argparse
from pathlib import Path

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_corel as kc
from keras_corel import plots


def build_model(*head: keras.layers.Layer) -> keras.Model:
    keras.utils.set_random_seed(0)
    return keras.Sequential([kc.build_encoder(64, keep_input=0), *head])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output"))
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, stratify=labels, random_state=0)

    corel = build_model(kc.CentroidLayer(10), kc.NearestCentroid())
    corel.compile("adam", kc.CorelLoss(), metrics=["accuracy"])
    corel.fit(x, y, epochs=args.epochs, callbacks=[kc.CentroidUpdate()])

    softmax = build_model(keras.layers.Dense(10, activation="softmax"))
    softmax.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    softmax.fit(x, y, epochs=args.epochs, verbose=0)

    print()
    for name, model in (("centroids", corel), ("softmax", softmax)):
        print(f"Test accuracy with {name}: {model.evaluate(x_test, y_test, verbose=0)[1]:.3f}")
    args.out.mkdir(parents=True, exist_ok=True)
    corel.save(args.out / "digits.keras")
    vectors, centroids = kc.representations(corel, x_test), corel.layers[-2].centroids.numpy()
    plots.latent_space(vectors, y_test, centroids).savefig(args.out / "latent_space.png")
    print(f"Saved digits.keras and latent_space.png in {args.out}")


if __name__ == "__main__":
    main()
