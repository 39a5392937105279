"""Transductive Centroid Projection on CLINC150.

30 intents are labelled, 90 are present without labels, and 30 are never seen. Each group is
scored by the nearest mean of five examples a class.
"""

from collections.abc import Callable

import keras
import numpy as np

import keras_corel as kc
from benchmarks.common import Results, data_for, parser
from benchmarks.data import Data, shots, shuffled_classes
from benchmarks.networks import Function
from benchmarks.open_set import means


def five_shot(encode: Function, data: Data, classes: range, seed: int) -> float:
    (x, y), (x_test, y_test) = (
        (encode(x[np.isin(y, classes)]), y[np.isin(y, classes)] - classes.start)
        for x, y in (data.train, data.test)
    )
    draws = [shots(y, 5, 10 * seed + i) for i in range(10)]
    return np.mean([((x_test @ means(x[i], y[i]).T).argmax(1) == y_test).mean() for i in draws])


def tcp(data: Data, seed: int) -> dict[str, dict[str, float]]:
    x, y = data.train
    labelled = x[y < 30], y[y < 30]

    def trained(fit: Callable[[keras.Model], object]) -> Function:
        keras.utils.set_random_seed(seed)
        encoder = kc.build_encoder(data.width, [1024], input_dropout=0.2)
        model = kc.TcpModel(encoder, 30)
        model.compile("adam")
        fit(model)
        return encoder.predict_on_batch

    batches = kc.TcpBatches(*labelled, x[(y >= 30) & (y < 120)], recluster_every=3, seed=seed)
    encoders = {
        "Raw features, no training": lambda x: x,
        "Untrained encoder": trained(lambda model: None),
        "Labelled rows only": trained(lambda m: m.fit(*labelled, 64, epochs=12, verbose=0)),
        "TCP": trained(lambda model: model.fit(batches, epochs=12, verbose=0)),
    }
    groups = {"unlabelled": range(30, 120), "unseen": range(120, 150)}
    return {
        method: {group: five_shot(encode, data, classes, seed) for group, classes in groups.items()}
        for method, encode in encoders.items()
    }


def main() -> None:
    args = parser(__doc__, seeds=3).parse_args()
    results, data = Results(args.out, "tcp", ["tcp"]), data_for("clinc150", args)
    for seed in range(args.seeds):
        for method, figures in tcp(shuffled_classes(data, seed), seed).items():
            results.add(data="tcp", method=method, seed=seed, **figures)
    results.show("unlabelled", "unseen")


if __name__ == "__main__":
    main()
