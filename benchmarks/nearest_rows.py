"""The time and the extra memory of `nearest_rows`, for ten queries among ever more rows."""

import tracemalloc
from functools import partial

import numpy as np
import pandas as pd

import keras_corel as kc
from benchmarks.common import Results, data_for, parser
from benchmarks.upkeep import fresh, timed


def main() -> None:
    args = parser(__doc__).parse_args()
    data, rng = data_for("letter", args), np.random.default_rng(0)
    corel = fresh(data.val, 0, epochs=5)
    results = Results(args.out, "nearest_rows", ["100,000", "1,000,000"])
    for count in (100_000, 1_000_000):
        drawn = rng.integers(len(data.train[1]), size=count)
        x, y = (part[drawn] for part in data.train)
        ways = {"Keras model": (corel.model_, x), "Estimator": (corel, x)}
        ways["Estimator, a DataFrame"] = corel, pd.DataFrame(x)
        for method, (model, rows) in ways.items():
            search = partial(kc.nearest_rows, model, data.test[0][:10], rows, y)
            seconds = timed(search)[1]
            tracemalloc.start()
            search()
            mebibytes = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            results.add(data=f"{count:,}", method=method, seconds=seconds, mebibytes=mebibytes)
    results.show("seconds", "mebibytes")


if __name__ == "__main__":
    main()
