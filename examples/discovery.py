"""A model that knows the digits 0 to 6 proposes new classes among unlabelled samples."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_corel as kc


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    x, pool, y, true_labels = train_test_split(images, labels, test_size=0.5, random_state=0)
    model = kc.CorelClassifier(random_state=0).fit(x[y < 7], y[y < 7]).model_

    for proposal in kc.discover_classes(model, pool):
        # The true labels of the typical samples substitute for a manual review.
        print(f"{proposal.size} samples; the typical ones show {true_labels[proposal.typical]}")
        name = str(np.bincount(true_labels[proposal.typical]).argmax())
        if name not in model.layers[-2].class_names:
            model = kc.add_classes(model, pool[proposal.rows], class_names=[name])
    print("Classes now:", *model.layers[-2].class_names)


if __name__ == "__main__":
    main()
