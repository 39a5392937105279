"""What it costs in accuracy to compare each row with a sample of the other classes."""

import keras
import numpy as np

from benchmarks.common import Results, macro_f1, parser
from benchmarks.many_classes import EXACT, SAMPLED, trained

CLASSES = 10_000


def with_rivals(method: str, seed: int, rate: float) -> tuple[float, float]:
    """Validation and test macro-F1, on made-up classes of eight training rows.

    Half the columns are only noise.
    """
    rng = np.random.default_rng(seed)
    centres, mixing = rng.normal(size=(CLASSES, 16)), np.linalg.qr(rng.normal(size=(32, 32)))[0]
    y = np.arange(10 * CLASSES) % CLASSES
    signal = centres[y] + 0.45 * rng.normal(size=(len(y), 16))
    x = (np.c_[signal, 2 * rng.normal(size=signal.shape)] @ mixing).astype("float32")
    keras.utils.set_random_seed(seed)
    model = trained(method, (x[2 * CLASSES :], y[2 * CLASSES :]), 400, epochs=3, rate=rate)
    labels = model.predict(x[: 2 * CLASSES], 2000, verbose=0).argmax(axis=1)
    return tuple(macro_f1(y[:CLASSES], part) for part in np.split(labels, 2))


def main() -> None:
    args = parser(__doc__, seeds=3, made_up=True).parse_args()
    results = Results(args.out, "rivals", ["rivals"])
    for method in EXACT + SAMPLED:
        rate = max((3e-3, 1e-2, 3e-2), key=lambda x, m=method: with_rivals(m, 0, x)[0])
        for seed in range(args.seeds):
            score = with_rivals(method, seed, rate)[1]
            results.add(data="rivals", method=method, seed=seed, chosen=rate, f1=score)
    results.show("f1")


if __name__ == "__main__":
    main()
