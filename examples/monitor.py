"""Logs the training of a digit classifier to TensorBoard."""

import argparse
from pathlib import Path

import keras
from sklearn.datasets import load_digits

import keras_corel as kc

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output"))
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()
    x, y = load_digits(return_X_y=True)
    x = x / 16

    encoder = kc.build_encoder(64, keep_input=0)
    model = keras.Sequential(
        [encoder, kc.CentroidLayer(10, class_names=NAMES), kc.NearestCentroid()]
    )
    model.compile("adam", kc.CorelLoss(), metrics=["accuracy"])
    tensorboard = kc.CorelTensorBoard(args.out / "logs" / "digits", picture_freq=5)
    callbacks = [kc.CentroidUpdate(), tensorboard]
    model.fit(x, y, 128, args.epochs, validation_split=0.2, callbacks=callbacks, verbose=2)
    print(f"Look with: tensorboard --logdir {args.out / 'logs'}")


if __name__ == "__main__":
    main()
