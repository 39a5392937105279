"""Table 1 of the COREL-Net report, by the protocol of its section 2.6 and Table 2, and its figures.

The six models take about 10 minutes on two cores. It needs no download.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import f1_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_corel as kc
from keras_corel import plots

Splits = list[tuple[np.ndarray, np.ndarray]]
PUBLISHED = {
    "Logistic Regression": (0.707, 0.233, 0.282),
    "Logistic Regression-CV": (0.471, 0.401, 0.388),
    "Linear SVM": (1.000, 0.357, 0.352),
    "RBF-SVM": (1.000, 0.630, 0.590),
    "CCE-Net": (1.000, 0.830, 0.831),
    "COREL-Net": (1.000, 0.870, 0.849),
}


def report_data(rows: int = 5000) -> Splits:
    """Training, validation and test samples, as the report's author made and split them."""
    x, y = make_classification(
        rows, 1000, n_informative=50, n_redundant=500, n_classes=10, random_state=1848
    )
    x, x_test, y, y_test = train_test_split(x.astype("float32"), y, test_size=0.2, random_state=0)
    x, x_val, y, y_val = train_test_split(x, y, test_size=0.15, random_state=10)
    return [(x, y), (x_val, y_val), (x_test, y_test)]


def corel_net() -> keras.Model:
    encoder = kc.build_encoder(1000, (2048, 256, 4096), keep_input=0)
    layer = kc.CentroidLayer(10, similarity="cosine", priors="uniform")
    model = kc.CorelModel(keras.Sequential([encoder, layer, kc.NearestCentroid()]))
    model.compile(keras.optimizers.Adam(0.00065), kc.CorelLoss(hardness=0), metrics=[kc.MacroF1()])
    return model


def cce_net() -> keras.Model:
    encoder = kc.build_encoder(1000, (2048, 512, 4096), keep_input=0)
    model = keras.Sequential([encoder, keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.0005), loss, metrics=[kc.MacroF1()])
    return model


def train(name: str, data: Splits, seed: int, epochs: int, *callbacks: Any) -> keras.Model:
    """The weights of the best validation epoch. COREL-Net's batch is the whole training set."""
    keras.utils.set_random_seed(seed)
    (x, y), corel = data[0], name == "COREL-Net"
    model = corel_net() if corel else cce_net()
    best = keras.callbacks.EarlyStopping(
        "val_macro_f1", mode="max", patience=epochs, restore_best_weights=True
    )
    model.fit(
        x,
        y,
        batch_size=len(y) if corel else 100,
        epochs=epochs,
        validation_data=data[1],
        callbacks=[*([kc.CentroidUpdate()] if corel else []), *callbacks, best],
        verbose=0,
    )
    return model


def draw(tensorboard: kc.CorelTensorBoard, out: Path) -> None:
    """Figs. 2, 3 and 7 from the logged scalars, and Figs. 4 and 8 from the centroids' history."""
    panels = {
        "Cosine distances (Fig. 2)": ["own_distance", "rival_distance", "centroid_distance"],
        "Gradient norm (Fig. 3a)": ["gradient_norm"],
        "Macro-F1 (Fig. 3b)": ["macro_f1"],
        "Centroid velocity (Fig. 7)": ["centroid_velocity"],
    }
    figure = Figure(figsize=(11, 7), layout="constrained")
    for axes, (title, tags) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        for run, style in (("train", "-"), ("validation", "--")):
            log = EventAccumulator(str(tensorboard.log_dir / run)).Reload()
            for colour, tag in enumerate(tags):
                if f"corel/{tag}" in log.Tags()["scalars"]:
                    values = {event.step + 1: event.value for event in log.Scalars(f"corel/{tag}")}
                    label = f"{tag.replace('_', ' ')}, {run}"
                    axes.plot(values.keys(), values.values(), f"C{colour}{style}", label=label)
        axes.set(title=title, xlabel="Epoch")
        axes.legend(fontsize=8)
    figure.savefig(out / "report_training.png")
    for method in ("tsne", "pca"):
        plots.centroid_paths(tensorboard.centroid_history, method).savefig(
            out / f"paths_{method}.png"
        )


def show(name: str, data: Splits, runs: list[list[np.ndarray]]) -> None:
    scores = np.array(
        [
            [f1_score(y, p, average="macro") for (_, y), p in zip(data, run, strict=True)]
            for run in runs
        ]
    )
    cells = [f"{m:.3f} ({p:.3f})" for m, p in zip(scores.mean(0), PUBLISHED[name], strict=True)]
    spread = f"{scores[:, 2].std(ddof=1):.3f}" if len(runs) > 1 else ""
    print(f"| {name} | {' | '.join(cells)} | {spread} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output"))
    parser.add_argument("--seeds", type=int, default=3, help="for COREL-Net")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--rows", type=int, default=5000)
    args = parser.parse_args()
    data = report_data(args.rows)
    warnings.simplefilter("ignore", ConvergenceWarning)  # The report keeps the default limits.
    warnings.simplefilter("ignore", FutureWarning)
    print("Macro-F1 here (published)\n\n| Model | Training | Validation | Test | Test spread |")
    print("|---|---|---|---|---|")
    for name, model in {
        "Logistic Regression": LogisticRegression(),
        "Logistic Regression-CV": LogisticRegressionCV(cv=3),
        "Linear SVM": make_pipeline(StandardScaler(), SVC(kernel="linear", C=1)),
        "RBF-SVM": make_pipeline(StandardScaler(), SVC(C=2)),
    }.items():
        model.fit(*data[0])
        show(name, data, [[model.predict(x) for x, _ in data]])
    tensorboard = kc.CorelTensorBoard(args.out / "report_logs", picture_freq=0, sample_size=600)
    for name in ("CCE-Net", "COREL-Net"):
        runs = []
        for seed in range(args.seeds if name == "COREL-Net" else 1):
            callbacks = [tensorboard] if name == "COREL-Net" and seed == 0 else []
            model = train(name, data, seed, args.epochs, *callbacks)
            runs.append([model.predict(x, 1024, verbose=0).argmax(axis=1) for x, _ in data])
        show(name, data, runs)
    draw(tensorboard, args.out)


if __name__ == "__main__":
    main()
