"""A measured thermal crosstalk matrix: how far each heater of a bank moves each of its rings."""

import math
import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from optisim.data.tables import Table, read_table
from optisim.errors import OptisimError, unknown
from optisim.measurement import Measurement
from optisim.output import figures

# The ways to write each unit, in lower case, and the stored unit with the factor that leads to it.
UNITS = {
    "share": ("shares?|relative|normali[sz]ed|%|percent", "share", 1.0),
    "rad/mW": ("rad/mw", "rad/mW", 1.0),
    "pi/mW": ("(pi|π)/mw", "rad/mW", math.pi),
    "nm/mW": ("nm/mw", "nm/mW", 1.0),
    "pm/mW": ("pm/mw|nm/w", "nm/mW", 1e-3),
    "K/mW": ("(k|°?c)/mw", "K/mW", 1.0),
    "K/W": ("(k|°?c)/w", "K/mW", 1e-3),
}
WORST_CONDITION = 1e4


@dataclass(frozen=True, repr=False)
class CrosstalkMatrix(Measurement):
    """A square table with a row for each ring and a column for each heater. Shares have a mean diagonal of 1."""

    options = {
        "unit": f"of the matrix, if its header has none: {', '.join(UNITS)}",
        "rows": "what the matrix's rows are, if its labels do not say: rings or heaters [rings]",
    }

    unit: str = "share"
    values: tuple[float, ...] = ()

    @property
    def matrix(self) -> Float[np.ndarray, "rings heaters"]:
        return np.reshape(self.values, (math.isqrt(len(self.values)), -1))

    @classmethod
    def read(cls, path: str, settings: Any = None, unit: str = "", rows: str = "") -> Self:
        if rows not in ("", "rings", "heaters"):
            raise unknown("kind of row", rows, ["rings", "heaters"])
        table = read_table(path)
        matrix, above, beside = _without_labels(table)
        if matrix.shape[0] != matrix.shape[1] or len(matrix) < 2:
            raise OptisimError(
                f"{path} has {len(matrix)} × {matrix.shape[1]} numbers, not a row for each of several rings and a "
                "column for each ring's heater"
            )
        rows_are_heaters = ("heater" in beside or "ring" in above) and "heater" not in above
        matrix = matrix.T if (rows == "heaters" if rows else rows_are_heaters) else matrix
        if not np.diag(matrix).any() and np.abs(matrix).max() < 1:  # the shares of the other heaters alone
            matrix = matrix + np.eye(len(matrix))
        if (own := np.diag(matrix)).min() <= 0:
            ring = np.argmin(own) + 1
            raise OptisimError(
                f"{path}: heater {ring} moves ring {ring} by {own.min():g}, but must shift it to the red"
            )
        for heater in np.flatnonzero(matrix.max(axis=0) > own) + 1:
            raise OptisimError(
                f"{path}: heater {heater} moves another ring more than ring {heater}: put rows and columns in one order"
            )
        if np.linalg.cond(matrix) > WORST_CONDITION:
            raise OptisimError(f"{path}: the matrix is almost singular, so its heaters cannot set the rings one by one")
        _, stored_unit, factor = UNITS[_unit(path, unit, " ".join((*table.names, *table.units, beside)), own)]
        return cls(table.path.name, stored_unit, matrix / own.mean() if stored_unit == "share" else factor * matrix)

    def summary(self) -> str:
        own = np.diag(self.matrix)
        strongest = np.abs(self.matrix / own - np.eye(len(own))).max()
        size = "as shares" if self.unit == "share" else f"{own.mean():.3g} {self.unit} on a heater's own ring"
        return f"{len(own)} rings, {size}, with up to {strongest:.1%} of a heater's effect on another ring"

    def picture(self) -> Figure:
        figure, (whole, others) = figures.panels(2)
        rings = len(self.matrix)
        style: dict[str, Any] = {"cmap": "viridis", "extent": (0.5, rings + 0.5, rings + 0.5, 0.5)}
        shares = np.where(np.eye(rings), np.nan, 100 * self.matrix / np.diag(self.matrix))
        figures.show(whole, self.matrix, self.file, label=self.unit, **style)
        figures.show(others, shares, "on the other rings", label="% of the effect on its own ring", **style)
        for axes in (whole, others):
            axes.set(xlabel="heater", ylabel="ring")
            axes.locator_params(integer=True)
        return figure


def _without_labels(table: Table) -> tuple[np.ndarray, str, str]:
    """The numbers, and the labels above and beside them. A first row or column that counts is a label too."""

    def counts(values: np.ndarray) -> bool:
        return len(values) > 1 and values[0] in (0, 1) and bool(np.all(np.diff(values) == 1))

    first = table.values[0]
    if not table.names and (counts(first[1:]) if np.isnan(first[0]) else counts(first) and len(table.values) > 2):
        table = table.with_header()
    height, width = table.values.shape
    texts = [column for column in range(width) if np.isnan(table.values[:, column]).all()]
    columns = [column for column in range(width) if column not in texts]
    if len(columns) == height + 1 and counts(table.values[:, columns[0]]):
        columns = columns[1:]
    above = " ".join(table.names[column] for column in columns if table.names)
    beside = " ".join(text for column in texts for text in table.texts(column))
    # Above a column of row numbers, the corner says what the rows are.
    corner = table.names[0] if table.names and 0 not in columns and not texts else ""
    beside += corner * ("ring" not in corner.casefold())
    if not np.isfinite(matrix := table.numbers(columns)).all():
        line = table.lines[np.argmin(np.isfinite(matrix).all(axis=1))]
        raise OptisimError(f"{table.path}, line {line}: a number is not finite")
    return matrix, above.casefold(), beside.casefold()


def _unit(path: str, given: str, labels: str, own: np.ndarray) -> str:
    """The unit that was given, or the one in the labels. Without either, only a diagonal of 1 or 100 tells it."""
    text = re.sub(r"\s*/\s*|[ _]per[ _]", "/", (given or labels).strip().casefold())
    for name, (words, _, _) in UNITS.items():
        if re.search(rf"(?<![a-z])({words})(?![a-z])", text):
            return name
    if given:
        raise unknown("unit", given, UNITS)
    if other := re.search(r"\w+/(m?[wva])\b", text):
        raise OptisimError(f"{path} is in {other[0]}: convert it to one of {', '.join(UNITS)}")
    if np.allclose(own, 1, rtol=0.2) or np.allclose(own, 100):
        return "share"
    raise OptisimError(
        f"{path} has about {own.mean():.3g} on its diagonal, in no stated unit: "
        f"give --crosstalk-matrix-unit {'|'.join(UNITS)}"
    )
