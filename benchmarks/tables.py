"""`CorelClassifier` on sixteen tables, beside scikit-learn's best defaults. Nothing is tuned."""

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier
from sklearn.metrics import log_loss
from sklearn.svm import SVC

import keras_corel as kc
from benchmarks.common import Results, macro_f1, parser
from benchmarks.data import HELD_BACK, TABLES, table


def main() -> None:
    args = parser(__doc__, TABLES, seeds=3).parse_args()
    results = Results(args.out, "tables", args.sets)
    for name, seed in ((name, seed) for name in args.sets for seed in range(args.seeds)):
        data = table(name, seed, args.data_dir)
        both = [np.concatenate(parts) for parts in zip(data.train, data.val, strict=True)]
        train, (x, y) = (data.train, data.val) if args.validation else (both, data.test)
        methods = {
            "CorelClassifier": kc.CorelClassifier(random_state=seed, verbose=0),
            "Boosted trees": HistGradientBoostingClassifier(random_state=seed),
            "Extra trees": ExtraTreesClassifier(random_state=seed),
            "RBF-SVM": SVC(C=10),
        }
        for method, model in methods.items():
            labels = model.fit(*train).predict(x)
            found = {"accuracy": np.mean(labels == y), "f1": macro_f1(y, labels)}
            if hasattr(model, "predict_proba"):
                found["log_loss"] = log_loss(y, model.predict_proba(x), labels=model.classes_)
            results.add(data=name, method=method, seed=seed, **found)
    results.show("accuracy", "f1")
    rows = pd.read_json(results.path, lines=True).drop(columns="seed")
    print(rows.groupby([rows.pop("data").isin(HELD_BACK).rename("held back"), "method"]).mean())


if __name__ == "__main__":
    main()
