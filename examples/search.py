"""Searches encoders and class shapes on handwritten digits, with one TensorBoard run per trial."""

import argparse
from pathlib import Path

import keras_tuner
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_corel as kc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output"))
    parser.add_argument("--trials", type=int, default=10)
    args = parser.parse_args()
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)
    x, x_val, y, y_val = train_test_split(x, y, random_state=0)

    hypermodel = kc.CorelHyperModel(64, 10, {"width": [128, 256], "last_width": [64, 256]})
    tuner = keras_tuner.RandomSearch(
        hypermodel, "val_accuracy", args.trials, seed=1, directory=args.out, project_name="search"
    )
    tensorboard = kc.CorelTensorBoard(args.out / "logs", picture_freq=0)
    tuner.search(x, y, validation_data=(x_val, y_val), callbacks=[tensorboard], verbose=0)

    print("Best settings:", tuner.get_best_hyperparameters()[0].values)
    print(f"Test accuracy: {tuner.get_best_models()[0].evaluate(x_test, y_test, verbose=0)[1]:.3f}")
    print(f"Compare the trials with: tensorboard --logdir {args.out / 'logs'}")


if __name__ == "__main__":
    main()
