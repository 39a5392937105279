"""Discovery on text, tables and pictures. A fifth of the classes are hidden from training.

The pool is the test rows. A hidden class is found if it is the majority of some proposal.
"""

import numpy as np

import keras_corel as kc
from benchmarks.common import Results, parser
from benchmarks.data import TABLES, Data, only_classes, shuffled_classes
from benchmarks.few_labels import PICTURES, encoder_for, rows_for


def figures(name: str, data: Data, seed: int) -> dict[str, float]:
    old = data.num_classes - max(round(data.num_classes / 5), 1)
    known, (x, y) = only_classes(data, old), data.test
    model = kc.CorelClassifier(encoder_for(name), random_state=seed, verbose=0).fit(*known.train)
    counts = [np.bincount(y[proposal.rows]) for proposal in kc.discover_classes(model, x)]
    found = {c.argmax() for c in counts if c.argmax() >= old and 2 * c.max() > c.sum()}
    needless = len(kc.discover_classes(model, known.test[0]))
    hidden = data.num_classes - old
    return {"hidden": hidden, "found": len(found), "proposals": len(counts), "needless": needless}


def main() -> None:
    sets = ["clinc150", "letter", "pendigits", *PICTURES, *TABLES]
    args = parser(__doc__, sets, seeds=3).parse_args()
    results = Results(args.out, "discovery", args.sets)
    for name, seed in ((name, seed) for name in args.sets for seed in range(args.seeds)):
        data = shuffled_classes(rows_for(name, seed, args), seed)
        if data.num_classes > 2:  # Or no classifier would be left.
            results.add(data=name, method="Discovery", seed=seed, **figures(name, data, seed))
    results.show("hidden", "found", "proposals", "needless")


if __name__ == "__main__":
    main()
