"""Latent space plots. Each function takes arrays and returns a matplotlib figure."""

import math
from collections.abc import Sequence
from typing import Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.preprocessing import normalize

from keras_corel.checks import check_choice
from keras_corel.data.labels import validate_labels
from keras_corel.ops.grouping import select_per_class

__all__ = ["centroid_paths", "class_similarity", "confusion", "latent_space"]

MAX_CLASSES = 500
_MAX_POINTS = 2000
_MAX_TICKS = 160
_METHOD_TITLES = {"tsne": "t-SNE", "pca": "PCA"}

type ProjectionMethod = Literal["tsne", "pca"]
type ClassNames = Sequence[object] | None


def centroid_paths(
    history: ArrayLike, method: ProjectionMethod = "tsne", class_names: ClassNames = None
) -> Figure:
    """Plot the trajectory of each L2-normalized centroid during training.

    Args:
        history: `(epochs, classes, width)` centroids, as in `CorelTensorBoard.centroid_history`.
        method: The 2D projection, `"tsne"` or `"pca"`.
        class_names: One name per class. Defaults to the class indices.

    Returns:
        A matplotlib figure.

    Examples:
        >>> from keras_corel import plots
        >>> history = np.random.default_rng(0).normal(size=(5, 3, 8))
        >>> plots.centroid_paths(history, "pca", names).savefig("paths.png")
    """
    paths = _validate_array("history", history, "(epochs, classes, width)")
    names = _format_class_names(class_names, paths.shape[1])
    epoch_count = min(len(paths), max(_MAX_POINTS // 2 // len(names), 2))
    paths = paths[np.linspace(0, len(paths) - 1, epoch_count).round().astype(int)]
    points = _project_to_2d(paths.reshape(-1, paths.shape[2]), method).reshape(epoch_count, -1, 2)
    title = f"Centroid paths, from ring to dot ({_METHOD_TITLES[method]})"
    axes, colors = _make_scatter_axes(title, len(names))
    axes.add_collection(LineCollection(list(points.swapaxes(0, 1)), colors=colors, alpha=0.6, lw=1))
    axes.scatter(points[0, :, 0], points[0, :, 1], 14, "none", edgecolors=colors.tolist())
    _plot_centroids(axes, points[-1], colors, names)
    return _get_figure(axes)


def latent_space(
    representations: ArrayLike,
    labels: ArrayLike,
    centroids: ArrayLike,
    method: ProjectionMethod = "tsne",
    class_names: ClassNames = None,
) -> Figure:
    """Plot up to 2,000 L2-normalized representations with the class centroids.

    Args:
        representations: `(n, width)` vectors.
        labels: Their class indices.
        centroids: `(classes, width)` vectors.
        method: The 2D projection, `"tsne"` or `"pca"`.
        class_names: One name per class. Defaults to the class indices.

    Returns:
        A matplotlib figure.

    Examples:
        >>> from keras_corel import plots
        >>> features = kc.representations(model, x)
        >>> centroids = layer.centroids.numpy()
        >>> plots.latent_space(features, y, centroids, "pca", names).savefig("latent.png")
    """
    features = _validate_array("representations", representations, "(n, width)")
    centroids = _validate_array("centroids", centroids, "(classes, width)")
    class_count = len(centroids)
    names = _format_class_names(class_names, class_count)
    labels = validate_labels(np.asarray(labels), len(features), class_count)
    sort_keys = np.random.default_rng(0).random(len(labels))
    indices = select_per_class(labels, sort_keys, _MAX_POINTS // class_count)
    points = _project_to_2d(np.concatenate([centroids, features[indices]]), method)
    title = f"Rows around their centroids ({_METHOD_TITLES[method]})"
    axes, colors = _make_scatter_axes(title, class_count)
    x, y = points[class_count:].T
    axes.scatter(x, y, 9, colors[labels[indices]], alpha=0.6, linewidths=0)
    _plot_centroids(axes, points[:class_count], colors, names)
    return _get_figure(axes)


def class_similarity(centroids: ArrayLike, class_names: ClassNames = None) -> Figure:
    """Plot the cosine similarity between each pair of centroids.

    Args:
        centroids: `(classes, width)` vectors.
        class_names: One name per class. Defaults to the class indices.

    Returns:
        A matplotlib figure.

    Examples:
        >>> from keras_corel import plots
        >>> plots.class_similarity(layer.centroids.numpy(), names).savefig("similarity.png")
    """
    directions = normalize(_validate_array("centroids", centroids, "(classes, width)"))
    names = _format_class_names(class_names, len(directions))
    cosines = directions @ directions.T
    title = "Cosine between centroids"
    return _get_figure(_plot_heatmap(cosines, names, names, "RdBu_r", Normalize(-1, 1), title))


def confusion(labels: ArrayLike, predicted: ArrayLike, class_names: ClassNames = None) -> Figure:
    """Plot the confusion matrix, normalized over each true class.

    Args:
        labels: The true class indices.
        predicted: The predicted class indices. Rejections (-1) get a "none of these" column.
        class_names: One name per class. Defaults to the class indices.

    Returns:
        A matplotlib figure.

    Examples:
        >>> from keras_corel import plots
        >>> predicted = kc.top_k(model, x, 1)[0]
        >>> plots.confusion(y, predicted, names).savefig("confusion.png")
    """
    y_true = np.asarray(labels)
    y_pred = np.asarray(predicted)
    class_count = MAX_CLASSES if class_names is None else len(class_names)
    y_true = validate_labels(y_true, len(y_true), class_count)
    is_rejected = np.ravel(y_pred == -1) if y_pred.size == len(y_true) else np.False_
    y_pred = np.where(y_pred == -1, np.zeros_like(y_pred), y_pred)
    y_pred = validate_labels(y_pred, len(y_true), class_count)
    if class_names is None:
        class_count = max(y_true.max(), y_pred.max()) + 1
    names = _format_class_names(class_names, class_count)
    column_names = [*names, "none of these"] if is_rejected.any() else names
    matrix = np.zeros((class_count, len(column_names)))
    np.add.at(matrix, (y_true, np.where(is_rejected, class_count, y_pred)), 1)
    matrix = normalize(matrix, "l1")
    title = "Confusion, as a share of each row"
    axes = _plot_heatmap(matrix, names, column_names, "Blues", PowerNorm(0.5, 0, 1), title)
    axes.set(xlabel="Predicted", ylabel="True")
    return _get_figure(axes)


def _validate_array(name: str, values: ArrayLike, expected_shape: str) -> np.ndarray:
    array = np.asarray(values, "float32")
    if array.ndim != expected_shape.count(",") + 1 or not array.size:
        raise ValueError(
            f"`{name}` must be non-empty with shape {expected_shape}. Received {array.shape}."
        )
    return array


def _format_class_names(class_names: ClassNames, class_count: int) -> list[str]:
    if class_count > MAX_CLASSES:
        raise ValueError(
            f"A plot supports at most {MAX_CLASSES} classes. Received {class_count}: pass a subset."
        )
    if class_names is None:
        class_names = range(class_count)
    if len(class_names) != class_count:
        raise ValueError(f"Expected {class_count} class names. Received {len(class_names)}.")
    names = [" ".join(str(name).split()) for name in class_names]
    return [name if len(name) <= 24 else name[:23] + "…" for name in names]


@config_context(transform_output="default")
def _project_to_2d(points: np.ndarray, method: ProjectionMethod) -> np.ndarray:
    check_choice("method", method, _METHOD_TITLES)
    points = np.pad(normalize(points), ((0, 0), (0, 1)))  # Ensures at least two features.
    if not np.ptp(points, axis=0).any():
        return np.zeros((len(points), 2))
    uses_tsne = method == "tsne" and len(points) > 4
    points = PCA(min(30 if uses_tsne else 2, *points.shape), random_state=0).fit_transform(points)
    if not uses_tsne:
        return points
    tsne = TSNE(perplexity=min(20, len(points) / 4), max_iter=400, angle=0.8, random_state=0)
    return tsne.fit_transform(points)


def _make_scatter_axes(title: str, class_count: int) -> tuple[Axes, np.ndarray]:
    figure_size = 6.5 if class_count <= 40 else 12
    figure = Figure(figsize=(figure_size, figure_size))
    axes = figure.add_axes((0.02, 0.02, 0.96, 0.92), title=title, xticks=[], yticks=[])
    axes.margins(0.08)
    colormap = matplotlib.colormaps["tab10" if class_count <= 10 else "tab20"]
    return axes, colormap(np.arange(class_count) % colormap.N)


def _plot_centroids(axes: Axes, points: np.ndarray, colors: np.ndarray, names: list[str]) -> None:
    has_few_classes = len(names) <= 40
    marker_size = 70 if has_few_classes else 25
    font_size = 10 if has_few_classes else 6.5
    path_effects = [withStroke(linewidth=2.5, foreground="white")] if has_few_classes else []
    x, y = points.T
    axes.scatter(x, y, marker_size, colors, edgecolors="black", linewidths=0.7, zorder=3)
    offsets = _compute_label_offsets(axes, points, names, font_size)
    for point, name, offset in zip(points, names, offsets, strict=True):
        axes.annotate(
            name,
            point,
            xytext=(0, offset),
            textcoords="offset points",
            ha="center",
            va="center",
            fontsize=font_size,
            path_effects=path_effects,
            arrowprops={"arrowstyle": "-", "lw": 0.4} if abs(offset) > 1.5 * font_size else None,
            parse_math=False,
        )


def _compute_label_offsets(
    axes: Axes, points: np.ndarray, names: list[str], font_size: float
) -> np.ndarray:
    """Return each label's smallest vertical offset that minimizes overlap with earlier labels."""
    axes.autoscale_view()
    x, y = (axes.transData.transform(points) * 72 / _get_figure(axes).dpi).T
    half_widths = np.array([len(name) for name in names]) * 0.3 * font_size
    offsets = np.zeros(len(names))
    candidates = np.array([1, -1, 2, -2, 3, -3, 4, -4, 5, -5]) * 1.1 * font_size
    for i in range(len(names)):
        overlaps_in_x = np.abs(x[:i] - x[i]) < half_widths[:i] + half_widths[i]
        y_distances = np.abs((y + offsets)[:i][overlaps_in_x] - (y[i] + candidates)[:, None])
        offsets[i] = candidates[(y_distances < font_size).sum(axis=1).argmin()]
    return offsets


def _plot_heatmap(
    matrix: np.ndarray,
    row_names: list[str],
    column_names: list[str],
    colormap: str,
    norm: Normalize,
    title: str,
) -> Axes:
    row_count = len(row_names)
    tick_step = math.ceil(row_count / _MAX_TICKS)
    figure_size = max(6.5, min(row_count, _MAX_TICKS) * 0.095 + 2)
    font_size = 9 if row_count <= 30 else 6
    # Estimate the margin from the label length, because a layout engine renders twice.
    margin = (0.55 + max(map(len, column_names)) * font_size / 115) / figure_size
    figure = Figure(figsize=(figure_size, figure_size))
    axes = figure.add_axes((margin, margin, 0.88 - margin, 0.88 - margin), title=title)
    image = axes.imshow(matrix, cmap=colormap, norm=norm, interpolation="nearest")
    figure.colorbar(image, cax=figure.add_axes((0.895, margin, 0.02, 0.88 - margin)))
    y_ticks = range(0, row_count, tick_step)
    x_ticks = [*y_ticks, *range(row_count, len(column_names))]
    x_labels = [column_names[i] for i in x_ticks]
    axes.set_xticks(x_ticks, x_labels, fontsize=font_size, parse_math=False, rotation=90)
    axes.set_yticks(y_ticks, row_names[::tick_step], fontsize=font_size, parse_math=False)
    return axes


def _get_figure(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure
