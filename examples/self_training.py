"""Handwritten digits from three labels per class, with and without the unlabelled samples."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_corel as kc


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images, labels, random_state=0)
    known = np.concatenate([np.flatnonzero(y == digit)[:3] for digit in range(10)])
    given = np.full(len(y), -1)
    given[known] = y[known]

    alone = kc.CorelClassifier(random_state=0).fit(x[known], y[known])
    print(f"30 labelled samples: {alone.score(x_test, y_test):.3f}")
    both = kc.SemiSupervisedCorelClassifier(random_state=0).fit(x, given)
    print(f"With the unlabelled samples too: {both.score(x_test, y_test):.3f}")


if __name__ == "__main__":
    main()
