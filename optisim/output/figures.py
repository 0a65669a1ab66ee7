"""The plots that every system draws. They use no global matplotlib state, and need no display."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from optisim.output.files import write_bytes
from optisim.text import one_line

MAX_LABELLED_CLASSES = 30
MAX_LEGEND = 16
MAX_MAPS = 32
History = list[dict[str, float]]


class Picture(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        return png_bytes(self)


def panels(count: int = 1, columns: int = 4, size: tuple[float, float] = (4.4, 3.6)) -> tuple[Figure, list[Axes]]:
    """A figure with a grid of `count` axes, each of `size` in inches."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Picture(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def png_bytes(figure: Figure) -> bytes:
    """The figure as the content of a PNG file."""
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return file.getvalue()


def save(figure: Figure, path: Path) -> None:
    """Write the figure to a PNG file."""
    write_bytes(path, png_bytes(figure))


def plain(text: str) -> str:
    """A user's text, escaped so that matplotlib does not read it as mathematics."""
    return "\n".join(map(one_line, text.split("\n"))).replace("$", r"\$")


def show(axes: Axes, image: np.ndarray, title: str, *, label: str | None = None, **style: Any) -> None:
    """Draw an image, with a colour bar if it has a `label` and with ticks if it has an `extent`."""
    image = np.asarray(image)
    artist = axes.imshow(image[..., 0] if image.shape[2:] == (1,) else image, **{"cmap": "gray", **style})
    axes.set_title(plain(title), fontsize=10)
    if "extent" not in style:
        axes.set(xticks=[], yticks=[])
    if label is not None:
        axes.figure.colorbar(artist, ax=axes, label=label, shrink=0.85)


def draw_curves(axes: Axes, curves: Mapping[str, tuple[Any, Any]], **labels: Any) -> None:
    """Draw named (x, y) curves. `labels` are axis properties such as `xlabel` and `xscale`."""
    for name, (x, y) in curves.items():
        axes.plot(x, y, marker="o" if len(x) <= 40 else None, markersize=3, label=plain(name))
    axes.set(**labels)
    axes.grid(alpha=0.3)
    if 1 < len(curves) <= MAX_LEGEND:
        axes.legend(fontsize=8)


def draw_bands(axes: Axes, curves: Mapping[str, tuple[Any, Sequence[Sequence[float]]]], **labels: Any) -> None:
    """Draw curves that have several values at each x, as their mean within their range."""
    draw_curves(axes, {name: (x, [np.mean(y) for y in ys]) for name, (x, ys) in curves.items()}, **labels)
    for line, (x, ys) in zip(axes.lines, curves.values(), strict=True):
        axes.fill_between(x, list(map(min, ys)), list(map(max, ys)), color=line.get_color(), alpha=0.2, linewidth=0)


def curves(named: Mapping[str, tuple[Any, Any]], **labels: Any) -> Figure:
    """A figure of named (x, y) curves."""
    figure, (axes,) = panels(size=(6.2, 4.2))
    draw_curves(axes, named, **labels)
    return figure


def training_curve(histories: Mapping[str, History], metric: str) -> Figure:
    """The loss and a metric by epoch, with the stages end to end."""
    epochs = [epoch for history in histories.values() for epoch in history]

    def series(*names: str) -> dict[str, tuple[Any, Any]]:
        points = {name: [(i + 1, epoch[name]) for i, epoch in enumerate(epochs) if name in epoch] for name in names}
        return {name.replace("_", " "): tuple(zip(*xy, strict=True)) for name, xy in points.items() if xy}  # type: ignore[misc]

    figure, (left, right) = panels(2)
    draw_curves(left, series("loss"), xlabel="epoch", ylabel="training loss")
    found = series(f"train_{metric}", f"validation_{metric}")
    ylabel = next(iter(found)) if len(found) == 1 else metric.replace("_", " ")
    draw_curves(right, found, xlabel="epoch", ylabel=plain(ylabel))
    for axes in (left, right):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for end in np.cumsum([len(history) for history in histories.values()])[:-1]:
            axes.axvline(end + 0.5, color="grey", linewidth=0.5)
    return figure


def control_maps(controls: np.ndarray, input_shape: tuple[int, ...]) -> Figure:
    """Controls as pictures: in the inputs' shape if an axis has one for each input."""
    if len(input_shape) == 2 and controls.ndim == 2 and math.prod(input_shape) in controls.shape:
        controls = (controls if controls.shape[1] == math.prod(input_shape) else controls.T).reshape(-1, *input_shape)
    maps = np.atleast_2d(controls)
    maps = maps.reshape(-1, *maps.shape[-2:])
    figure, axes = panels(min(len(maps), MAX_MAPS), 8, (1.8, 1.9) if len(maps) > 1 else (5.4, 4.4))
    for i, ax in enumerate(axes):
        title, label = f"{i + 1} of {len(maps)}" if len(maps) > 1 else "controls", "control" if ax is axes[-1] else None
        show(ax, maps[i], title, label=label, cmap="viridis", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    return figure


def against_targets(targets: np.ndarray, outputs: np.ndarray) -> Figure:
    """Each estimate against its target, for the first few components."""
    targets, outputs = (array.reshape(len(array), -1)[:2000, :8].T for array in (targets, outputs))
    figure, axes = panels(len(targets))
    for i, ax in enumerate(axes):
        ax.plot(targets[i], outputs[i], ".", markersize=3)
        ax.axline((targets[i].mean(),) * 2, slope=1, color="grey", linewidth=0.8)
        ax.locator_params(nbins=4)
        ax.set(xlabel="target", ylabel="estimate", title=f"component {i + 1}" * (len(targets) > 1))
    return figure


def estimated_images(inputs: np.ndarray, targets: np.ndarray, outputs: np.ndarray, kind: str) -> Figure:
    """A few test inputs above their targets and estimates, which share a scale."""
    count = min(5, len(inputs))
    figure, axes = panels(3 * count, count, (2.9, 2.6))
    scale = {"cmap": "viridis", "vmin": np.nanmin(targets[:count]), "vmax": np.nanmax(targets[:count])}
    for i in range(count):
        is_image = inputs.shape[3:] in ((1,), (3,))
        show(axes[i], inputs[i] if is_image else inputs[i].reshape(-1, inputs.shape[-1]), "input")
        show(axes[count + i], targets[i], f"true {kind}", **scale)
        show(axes[2 * count + i], outputs[i], "estimate", label=kind if i == count - 1 else None, **scale)
    return figure


def against_captures(histories: Mapping[str, History], metric: str) -> Figure:
    """A metric against the frames taken so far: on the hardware, and in training through the surrogate."""
    epochs, points = [epoch for history in histories.values() for epoch in history if "captures" in epoch], {}
    for name, key in (
        ("training, on the surrogate", f"train_{metric}"),
        ("validation, on the hardware", f"validation_{metric}"),
    ):
        if having := [epoch for epoch in epochs if key in epoch]:
            points[name] = [epoch["captures"] for epoch in having], [epoch[key] for epoch in having]
    return curves(points, xlabel="captures", ylabel=plain(metric.replace("_", " ")))


def confusion_matrix(true: np.ndarray, predicted: np.ndarray, class_names: Sequence[str]) -> Figure:
    """A figure of the confusion matrix, from the true and predicted class indices."""
    classes = len(class_names)
    counts = np.zeros((classes, classes), int)
    np.add.at(counts, (true, predicted), 1)
    figure, (axes,) = panels(size=(6.2, 5.4))
    show(axes, counts, f"test accuracy {np.mean(true == predicted):.2%}", label="images", cmap="Blues")
    axes.set(xlabel="predicted class", ylabel="true class")
    if classes <= MAX_LABELLED_CLASSES:
        names = [plain(name[:20]) for name in class_names]
        axes.set_xticks(range(classes), names, rotation=90 * (max(map(len, names)) > 2))
        axes.set_yticks(range(classes), names)
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if count > counts.max() / 2 else "black"
            axes.text(column, row, str(count or ""), ha="center", va="center", color=colour, fontsize=7)
    return figure
