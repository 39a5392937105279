"""TCP: labels for the digits 0 to 4, none for 5 to 9, which are then added from five samples."""

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_corel as kc


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)
    labelled = x[y < 5], y[y < 5]
    few = np.concatenate([np.flatnonzero(y == digit)[:5] for digit in range(5, 10)])

    for name, data in (
        ("Labelled samples only", labelled),
        ("TCP", [kc.TcpBatches(*labelled, x[y >= 5])]),
    ):
        keras.utils.set_random_seed(0)
        model = kc.TcpModel(kc.build_encoder(64), num_classes=5)
        model.compile("adam")
        history = model.fit(*data, epochs=15, callbacks=[kc.AnchorAngles(*labelled)], verbose=0)
        grown = kc.add_classes(kc.from_softmax(model, *labelled), x[few], y[few])
        accuracy = grown.evaluate(x_test[y_test >= 5], y_test[y_test >= 5], verbose=0)[1]
        first, *_, last = history.history["anchor_angle"]
        print(
            f"{name}: {accuracy:.3f} on the added digits. Anchor angle {first:.0f}° to {last:.0f}°."
        )


if __name__ == "__main__":
    main()
