"""Tables of text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optisim.text import one_line


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table that reads as well on a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def long_table(layers: Mapping[str, Mapping[str, np.ndarray]], *axes: str) -> dict[str, np.ndarray]:
    """Columns with a row for each element of each layer's arrays, which share a shape with the given axes."""
    parts = []
    for name, arrays in layers.items():
        index = np.indices(next(iter(arrays.values())).shape).reshape(len(axes), -1)
        values = {column: np.ravel(array) for column, array in arrays.items()}
        parts.append({"layer": np.full(index.shape[1], name), **dict(zip(axes, index, strict=True)), **values})
    return {column: np.concatenate([part[column] for part in parts]) for column in parts[0]}


def shown(metric: str, value: Any) -> str:
    """A metric's value as people read it: an accuracy in percent."""
    return format(value, "" if not isinstance(value, float) else ".2%" if metric.endswith("accuracy") else ".6g")


def metric_rows(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The name and value of each single figure in a run's metrics, and each class's accuracy, as people read them."""
    rows = []
    for name, value in metrics.items():
        if name == "test_class_accuracy" and value:
            rows += [(f"test accuracy on {one_line(label)}", f"{share:.2%}") for label, share in value.items()]
        elif name not in ("format_version", "main_metric") and not isinstance(value, list | dict | None):
            about = " (rings, detectors and amplifiers in the paper's terms)" * (name == "power_mw")
            rows.append((name.replace("_", " ") + about, shown(name, value)))
    return rows
