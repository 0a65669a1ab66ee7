"""Tables of text."""

from collections.abc import Mapping, Sequence
from typing import Any

from optisim.text import one_line


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table that reads as well on a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def metric_rows(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The name and value of each single figure in a run's metrics, and each class's accuracy, as people read them."""
    rows = []
    for name, value in metrics.items():
        if name == "test_class_accuracy" and value:
            rows += [(f"test accuracy on {one_line(label)}", f"{share:.2%}") for label, share in value.items()]
        elif name != "format_version" and not isinstance(value, list | dict | None):
            form = "" if type(value) is not float else ".2%" if name.endswith("accuracy") else ".6g"
            rows.append((name.replace("_", " "), format(value, form)))
    return rows
