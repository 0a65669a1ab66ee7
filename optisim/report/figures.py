"""The plots that every system draws. They use no global matplotlib state, and need no display."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from optisim.runs.checkpoint import History
from optisim.runs.files import write_bytes
from optisim.text import one_line

MAX_LABELLED_CLASSES = 30
MAX_LEGEND = 16


class Picture(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        return png_bytes(self)


def panels(count: int = 1, columns: int = 4, size: tuple[float, float] = (4.4, 3.6)) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Picture(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def png_bytes(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return file.getvalue()


def save(figure: Figure, path: Path) -> None:
    write_bytes(path, png_bytes(figure))


def plain(text: str) -> str:
    """A user's text, safe from being read as mathematics."""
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
    figure, (axes,) = panels(size=(6.2, 4.2))
    draw_curves(axes, named, **labels)
    return figure


def training_curve(histories: Mapping[str, History]) -> Figure:
    """Loss and accuracy by epoch, with the stages end to end."""
    epochs = [epoch for history in histories.values() for epoch in history]

    def series(*names: str) -> dict[str, tuple[Any, Any]]:
        points = {name: [(i + 1, epoch[name]) for i, epoch in enumerate(epochs) if name in epoch] for name in names}
        return {name.replace("_", " "): tuple(zip(*xy, strict=True)) for name, xy in points.items() if xy}  # type: ignore[misc]

    figure, (left, right) = panels(2)
    draw_curves(left, series("loss"), xlabel="epoch", ylabel="training loss")
    if errors := series("validation_depth_error"):
        draw_curves(right, errors, xlabel="epoch", ylabel="validation depth error")
    else:
        draw_curves(right, series("train_accuracy", "validation_accuracy"), xlabel="epoch", ylabel="accuracy")
    for axes in (left, right):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for end in np.cumsum([len(history) for history in histories.values()])[:-1]:
            axes.axvline(end + 0.5, color="grey", linewidth=0.5)
    return figure


def confusion_matrix(true: np.ndarray, predicted: np.ndarray, class_names: Sequence[str]) -> Figure:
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
