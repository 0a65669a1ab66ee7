"""Tables of text."""

from collections.abc import Mapping, Sequence
from typing import Any


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table that reads as well on a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def metric_rows(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The name and value of each single figure in a run's metrics, as people read them."""

    def shown(name: str, value: Any) -> str:
        if type(value) is not float:
            return str(value)
        return f"{value:.2%}" if name.endswith("accuracy") else f"{value:.6g}"

    return [
        (name.replace("_", " "), shown(name, value))
        for name, value in metrics.items()
        if name != "format_version" and not isinstance(value, list | dict | None)
    ]
