"""`CorelTextClassifier` on raw intents, beside logistic regression on the same encoder.

"fine-tuned" takes half an hour for each set and seed. "one-message" needs `pip install setfit`.
`benchmarks.setfit_peer` trains SetFit.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import keras_corel as kc
from benchmarks.common import Results, parser
from benchmarks.raw_data import INTENTS, intents

Tables = dict[str, pd.DataFrame]
TASKS = ("five", "fine-tuned", "mpnet", "one-message")


def logistic_accuracy(encode: Any, train: pd.DataFrame, data: Tables, names: bool) -> float:
    """Of the best of four settings on validation rows. Each name can be one more example."""
    if names:
        labels = train.label.drop_duplicates()
        train = pd.concat(
            [train, pd.DataFrame({"text": labels.str.replace("_", " "), "label": labels})]
        )
    train, val, test = (
        (encode(part.text), part.label) for part in (train, data["val"], data["test"])
    )
    peers = (LogisticRegression(alpha=a, max_iter=300).fit(*train) for a in (1, 0.1, 0.01, 0.001))
    return max(peers, key=lambda peer: peer.score(*val)).score(*test)


def accuracies(task: str, data: Tables, seeds: int, add: Callable[..., None]) -> None:
    train, test = data["train" if task == "fine-tuned" else "five"], data["test"]
    encoder = "hf://sentence-transformers/all-mpnet-base-v2" if task == "mpnet" else None
    for seed in range(seeds):
        start = time.process_time()
        router = kc.CorelTextClassifier(encoder, fine_tune=task == "fine-tuned", verbose=0)
        router.set_params(random_state=seed).fit(train.text, train.label)
        # Only the first fit loads the encoder and encodes the rows.
        timed = {} if seed else {"seconds": time.process_time() - start}
        found = router.answer(test.text)
        accuracy = np.mean(found.label == test.label)
        add(f"Centroids, {task}", seed=seed, accuracy=accuracy, known=found.known.mean(), **timed)
    for names in () if task == "fine-tuned" else (False, True):
        accuracy = logistic_accuracy(router.encode, train, data, names)
        add(f"Logistic regression{' with names' * names}, {task}", accuracy=accuracy)
    if task == "five":
        router.fit(descriptions=train.label.unique())
        add("Centroids, names alone", accuracy=router.score(test.text, test.label))


def one_message(data: Tables, add: Callable[..., None]) -> None:
    """The median of 300 new messages. SetFit's body is untrained, which takes the same time."""
    import onnxruntime
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from setfit import SetFitModel

    from benchmarks.setfit_peer import ENCODER

    train, options = data["five"], onnxruntime.SessionOptions()
    router = kc.CorelTextClassifier().fit(train.text, train.label)
    peer = SetFitModel.from_pretrained(ENCODER)
    peer.model_head.fit(peer.encode(list(train.text)), train.label.factorize()[0])
    options.intra_op_num_threads = torch.get_num_threads()
    ways = {"SetFit": peer.predict, "Centroids": router.answer}
    with tempfile.TemporaryDirectory() as folder:
        paths = {"ONNX": f"{folder}/whole.onnx", "ONNX, 8-bit weights": f"{folder}/small.onnx"}
        kc.serving_model(router, "answer").export(paths["ONNX"], "onnx", verbose=False)
        quantize_dynamic(*paths.values(), op_types_to_quantize=["MatMul"], per_channel=True)
        for name, path in paths.items():
            session = onnxruntime.InferenceSession(path, options)
            ways[name] = lambda x, run=session.run: run(["label"], router.preprocess(x))[0]
    messages = data["val"].text.sample(300, random_state=0).to_numpy()
    times: dict[str, list[float]] = {name: [] for name in ways}
    labels: dict[str, list[Any]] = {name: [] for name in ways}
    for texts in np.array_split(messages, 10):
        for name, way in ways.items():
            for text in texts:
                start = time.perf_counter()
                labels[name].append(way([text])[0])
                times[name].append(time.perf_counter() - start)
    expected = kc.class_numbers(router, router.predict(messages))
    for name, seconds in times.items():
        same = {"same_label": np.mean(labels[name] == expected)} if name in paths else {}
        add(name, milliseconds=1000 * np.median(seconds), **same)


def run(task: str, args: argparse.Namespace) -> None:
    results = Results(args.out, f"text_{task}", args.sets)
    for name in args.sets:
        data = intents(name, args.data_dir)
        if args.validation:
            data["test"] = data["val"]
        elif name == "banking77":  # Its validation rows were cut from its own training rows.
            data["train"] = pd.concat([data["train"], data["val"]])

        def add(method: str, name: str = name, **figures: Any) -> None:
            results.add(data=name, method=method, **figures)

        if task == "one-message":
            one_message(data, add)
        else:
            accuracies(task, data, args.seeds, add)
    results.show("accuracy", "known", "seconds", "milliseconds", "same_label")


def main() -> None:
    arguments = parser(__doc__, INTENTS, seeds=3)
    arguments.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    args = arguments.parse_args()
    for task in args.tasks:
        run(task, args)


if __name__ == "__main__":
    main()
