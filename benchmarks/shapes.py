"""Each class shape on each data set, scored on validation rows: the ground for the defaults."""

import time

from benchmarks.common import Results, data_for, macro_f1, parser
from benchmarks.networks import RECIPES, train_keras

SHAPES = {
    "Default": {},
    "Plain cosine": {"similarity": "cosine"},
    "Hardness 5": {"hardness": 5},
    "Euclidean": {"similarity": "euclidean"},
    "Mahalanobis, shared": {"similarity": "mahalanobis", "covariance": "shared"},
    "3 centroids a class": {"centroids_per_class": 3},
    "Density weights": {"weighting": "density"},
}


def main() -> None:
    args = parser(__doc__, ["banking77", "clinc150", "report"], seeds=1).parse_args()
    results = Results(args.out, "shapes", args.sets)
    for name in args.sets:
        data = data_for(name, args)
        for method, settings in SHAPES.items():
            for seed in range(args.seeds):
                start = time.perf_counter()
                scores, _ = train_keras(data, RECIPES[name], seed, **settings)
                score, seconds = (
                    macro_f1(data.val[1], scores(data.val[0]).argmax(1)),
                    time.perf_counter() - start,
                )
                results.add(data=name, method=method, seed=seed, f1=score, seconds=seconds)
    results.show("f1", "seconds")


if __name__ == "__main__":
    main()
