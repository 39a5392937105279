"""Test macro-F1 and clustering quality of centroids and their peers, under one tuning budget.

Every method tries four settings on validation rows with seed 0, and keeps the best for all seeds.
"""

from functools import partial
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import normalized_mutual_info_score, silhouette_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize
from sklearn.svm import SVC

from benchmarks.common import Results, data_for, macro_f1, parser
from benchmarks.data import Data
from benchmarks.networks import RECIPES, Function, train_keras, train_metric_learning

DOUBT, MILD_ARC = {"doubt": 0.6}, {"scale": 16, "margin": 14.3}


def metric_learning(name: str) -> Any:
    return partial(train_metric_learning, loss_name=name)


def choices(last: dict[str, float] = DOUBT, **milder: float) -> list[dict[str, Any]]:
    """A peer's defaults, a milder loss, and that with the centroid layer's normalisation.

    The `last` choice is normalised too. A loss that is a cross-entropy doubts its labels there.
    """
    return [{}, milder, milder | {"normalised": True}, last | {"normalised": True}]


NETWORKS = {
    "COREL": (train_keras, [{}, {"hardness": 5}, {"hardness": 24}, DOUBT | {"hardness": 24}]),
    "Keras softmax": (partial(train_keras, softmax=True), choices(smoothing=0.1)),
    "ArcFace": (metric_learning("ArcFaceLoss"), choices(DOUBT | MILD_ARC, **MILD_ARC)),
    "ProxyAnchor": (metric_learning("ProxyAnchorLoss"), choices({}, alpha=12)),
    "NormalizedSoftmax": (metric_learning("NormalizedSoftmaxLoss"), choices(temperature=0.14)),
}


def classical(data: Data) -> dict[str, list[Any]]:
    smallest = np.bincount(data.train[1]).min()
    sizes = [min(size, data.width, smallest - 1) for size in (25, 50, 100, 200)]
    return {
        "RBF-SVM": [SVC(C=c, cache_size=2000) for c in (1, 3, 10, 100)],
        "Logistic regression": [
            LogisticRegression(alpha=a, max_iter=200) for a in (100, 1, 0.1, 0.01)
        ],
        "PCA + QDA": [
            make_pipeline(PCA(size, random_state=0), QuadraticDiscriminantAnalysis(reg_param=1e-3))
            for size in sizes
        ],
    }


def clustering(encode: Function, data: Data, seed: int) -> dict[str, float]:
    x, y = data.test
    rows = normalize(encode(x))
    found = KMeans(data.num_classes, random_state=seed).fit_predict(rows)
    silhouette = silhouette_score(rows, y, metric="cosine", sample_size=3000, random_state=seed)
    return {"nmi": normalized_mutual_info_score(y, found), "silhouette": silhouette}


def main() -> None:
    args = parser(__doc__, ["report", "noisy-letter", "banking77"], seeds=3).parse_args()
    results = Results(args.out, "accuracy", args.sets)
    for name in args.sets:
        data, recipe = data_for(name, args), RECIPES[name]
        (x_val, y_val), (x_test, y_test) = data.val, data.test
        for method, (train, candidates) in NETWORKS.items():
            trials = [train(data, recipe, 0, **settings) for settings in candidates]
            best = int(
                np.argmax([macro_f1(y_val, scores(x_val).argmax(1)) for scores, _ in trials])
            )
            for seed in range(args.seeds):
                scores, encode = (
                    train(data, recipe, seed, **candidates[best]) if seed else trials[best]
                )
                figures = {
                    "f1": macro_f1(y_test, scores(x_test).argmax(1)),
                    **clustering(encode, data, seed),
                }
                results.add(data=name, method=method, seed=seed, chosen=candidates[best], **figures)
        for method, models in classical(data).items():  # These do not depend on a seed.
            model = max(models, key=lambda m: macro_f1(y_val, m.fit(*data.train).predict(x_val)))
            score = macro_f1(y_test, model.predict(x_test))
            results.add(data=name, method=method, seed=0, chosen=models.index(model), f1=score)
    results.show("f1", "nmi", "silhouette")


if __name__ == "__main__":
    main()
