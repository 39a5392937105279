"""`CorelImageClassifier` on the Grocery Store photos, beside logistic regression on its vectors.

"siglip" needs `pip install transformers torchvision`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import keras_corel as kc
from benchmarks.common import Results, parser
from benchmarks.data import Rows, shots
from benchmarks.raw_data import grocery
from keras_corel.encoders.image import ImageEncoder


def siglip() -> Callable[[list[Any]], Any]:
    import torch
    from transformers import AutoImageProcessor, SiglipVisionModel

    name = "google/siglip-base-patch16-224"
    model, prepare = (
        kind.from_pretrained(name) for kind in (SiglipVisionModel, AutoImageProcessor)
    )
    return torch.no_grad()(
        lambda photos: model(**prepare(photos, return_tensors="pt")).pooler_output
    )


def logistic_accuracy(train: Rows, val: Rows, test: Rows) -> float:
    """Of the best of four settings on the validation rows, with standardising and without."""
    peers = [LogisticRegression(alpha=a, max_iter=300) for a in (0.1, 0.001)]
    peers += [make_pipeline(StandardScaler(), LogisticRegression(alpha=a)) for a in (100, 1)]
    return max((peer.fit(*train) for peer in peers), key=lambda x: x.score(*val)).score(*test)


def main() -> None:
    args = parser(__doc__, ["default", "siglip"], seeds=3).parse_args()
    results, folder = Results(args.out, "photos", args.sets), grocery(args.data_dir)
    splits = ("train", "val", "val" if args.validation else "test")
    files = [kc.CorelImageClassifier.list_folder(folder / split) for split in splits]
    paths, labels = (np.array(part) for part in files[0])
    for name in args.sets:
        # One for all the fits, so that it encodes each photo once.
        encoder, vectors = ImageEncoder.from_parameter(siglip() if name == "siglip" else None), None
        for count in (None, 5):
            for seed in range(args.seeds):
                rows = np.arange(len(paths)) if count is None else shots(labels, count, seed)
                sorter = kc.CorelImageClassifier(encoder, random_state=seed, verbose=0)
                sorter.fit(*((folder / "train",) if count is None else (paths[rows], labels[rows])))
                row = {"data": name, "seed": seed, "photos": count or "all"}
                found = sorter.answer(folder / splits[2])
                accuracy, known = np.mean(found.label == files[2][1]), found.known.mean()
                method = f"Centroids, {row['photos']}"
                results.add(method=method, accuracy=accuracy, known=known, **row)
                vectors = vectors or [(sorter.encode(x), np.array(y)) for x, y in files]
                if count or not seed:  # With all the rows, nothing in it is random.
                    train = (vectors[0][0][rows], labels[rows])
                    accuracy = logistic_accuracy(train, *vectors[1:])
                    results.add(
                        method=f"Logistic regression, {row['photos']}", accuracy=accuracy, **row
                    )
    results.show("accuracy", "known")


if __name__ == "__main__":
    main()
