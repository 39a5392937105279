"""One layer swapped and nothing tuned: one encoder and schedule under each output layer."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops
from sklearn.preprocessing import normalize

import keras_corel as kc
from benchmarks import omniglot
from benchmarks.common import Results, data_for, parser
from benchmarks.data import Data
from benchmarks.networks import normalising


class Job(NamedTuple):
    epochs: int = 10
    filters: tuple[int, ...] = ()  # Of a CNN. Without them, the README's model and its `fit`.


JOBS = {
    "omniglot": Job(40, (32, 64, 64, 128)),
    "fashion": Job(15, (16, 32, 32, 64)),
    **dict.fromkeys(("letter", "banking77", "clinc150", "report"), Job()),
}
METHODS = ["COREL", "Softmax", "Softmax, normalised", "NormalizedSoftmax, normalised"]
_FASHION_ROWS = 12_000


class CosineLogits(layers.Dense):
    """pytorch-metric-learning's NormalizedSoftmax, with its temperature of 0.05."""

    def call(self, inputs: Any) -> Any:
        return ops.matmul(ops.normalize(inputs), ops.normalize(self.kernel, axis=0)) / 0.05


def cnn(filters: tuple[int, ...]) -> keras.Model:
    stack = [keras.Input((28, 28, 1))]
    for depth, count in enumerate(filters):
        stack += [layers.Conv2D(count, 3, padding="same", activation="relu")]
        stack += [layers.MaxPooling2D()] if depth < 2 else []
    return keras.Sequential([*stack, layers.GlobalAveragePooling2D()])


def trained(data: Data, job: Job, method: str, seed: int) -> keras.Model:
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    stack, count = (
        [cnn(job.filters) if job.filters else kc.build_encoder(data.width)],
        data.num_classes,
    )
    loss, callbacks = keras.losses.SparseCategoricalCrossentropy(from_logits=True), []
    if method == "COREL":
        stack += [kc.CentroidLayer(count), kc.NearestCentroid()]
        loss, callbacks = kc.CorelLoss(), [kc.CentroidUpdate()]
    else:
        stack += normalising(data) if method.endswith("normalised") else []
        cosine = method.startswith("Normalized")
        stack += [CosineLogits(count, use_bias=False) if cosine else layers.Dense(count)]
    model = keras.Sequential(stack)
    model.compile("adam", loss, steps_per_execution=8)
    model.fit(*data.train, epochs=job.epochs, verbose=0, callbacks=callbacks)
    return model


def one_shot_error(model: keras.Model, tasks: list[Any]) -> float:
    """Centroid models add the 20 classes, and choose among them. Peers take the best cosine."""
    errors = []
    for examples, (x, y) in tasks:
        if isinstance(model.loss, kc.CorelLoss):
            old = model.output_shape[1]
            scores = kc.add_classes(model, examples, old + np.arange(len(examples)))(x)[:, old:]
        else:
            encode = keras.Sequential(model.layers[:-1])
            scores = encode(x) @ normalize(encode(examples)).T
        errors.append(np.mean(np.argmax(scores, axis=1) != y))
    return np.mean(errors)


def data_of(name: str, args: Any) -> Data:
    if name == "omniglot":
        return omniglot.characters(args.data_dir, args.validation)
    data = data_for(name, args)
    if name == "fashion":
        train = tuple(part[:_FASHION_ROWS] for part in data.train)
        return Data(*((x.reshape(-1, 28, 28, 1), y) for x, y in (train, data.val, data.test)))
    return data


def main() -> None:
    arguments = parser(__doc__, list(JOBS), seeds=3)
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    args = arguments.parse_args()
    results = Results(args.out, "defaults", args.sets)
    for name in args.sets:
        data = data_of(name, args)
        for method, seed in ((m, seed) for m in args.methods for seed in range(args.seeds)):
            model, (x, y) = trained(data, JOBS[name], method, seed), data.test
            found = {"accuracy": np.mean(model.predict(x, 512, verbose=0).argmax(axis=1) == y)}
            if name == "omniglot" and not args.validation:  # The tasks are test rows.
                tasks = omniglot.one_shot_tasks(args.data_dir)
                found["one_shot_error"] = one_shot_error(model, tasks)
                if method == "Softmax":
                    error = one_shot_error(kc.from_softmax(model, *data.train), tasks)
                    results.add(data=name, method="from_softmax", seed=seed, one_shot_error=error)
            results.add(data=name, method=method, seed=seed, **found)
    results.show("accuracy", "one_shot_error")


if __name__ == "__main__":
    main()
