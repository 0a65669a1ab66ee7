"""What a tolerance study found, as numbers, text, a figure and a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from optisim.errors import reading
from optisim.learning.network import Metrics
from optisim.output import figures
from optisim.output.tables import markdown_table, shown
from optisim.studies.tolerance_files import NAME, Row, add_rows, file_for, read_rows

TOGETHER = "all together"


class Measure(NamedTuple):
    """The metric that a study follows, and what counts as a loss in it."""

    name: str = "accuracy"
    higher_is_better: bool = True

    @property
    def words(self) -> str:
        return self.name.replace("_", " ")

    @property
    def allowed(self) -> str:
        return "one point" if self.name.endswith("accuracy") else "5%"

    def bound(self, reference: float) -> float:
        """The worst value that still counts as no loss: one point of an accuracy, or 5% of another metric."""
        allowed = 0.01 if self.name.endswith("accuracy") else 0.05 * abs(reference)
        return reference - allowed if self.higher_is_better else reference + allowed

    def passes(self, value: Any, bound: float) -> Any:
        return value >= bound if self.higher_is_better else value <= bound


class Point(NamedTuple):
    """The metric over the draws at one size of an imperfection."""

    value: float
    mean: float
    low: float  # the 5th and 95th percentiles
    high: float
    passing: float = np.nan  # the yield: the share of the draws that reach the study's threshold


class Sweep(NamedTuple):
    """One imperfection's points, from mild to severe."""

    without: float  # the metric with this imperfection switched off
    points: list[Point]
    measure: Measure = Measure()

    @property
    def limit(self) -> float | None:
        """The most severe value tried up to which the mean loses under one point, or under 5% if it is no accuracy."""
        bound = self.measure.bound(self.without)
        passing = list(takewhile(lambda point: self.measure.passes(point.mean, bound), self.points))
        # Of a size that is tried with both signs, both must pass.
        failed = [abs(point.value) for point in self.points[len(passing) :]]
        return next((point.value for point in reversed(passing) if abs(point.value) not in failed), None)


class Together(NamedTuple):
    """Devices that have all the swept imperfections at once."""

    sizes: str  # such as "phase_levels 8, photons 1e+05"
    point: Point


class Subject(NamedTuple):
    """What a study measured, and how."""

    about: Row
    home: Path | None = None  # the run's folder, if the data is the run's own

    def file_in(self, folder: Path) -> Path:
        return file_for(folder, self.about, is_the_runs=self.home == folder.resolve())


@dataclass(frozen=True)
class Tolerances:
    """What `tolerance` found.

    Attributes:
      sweeps: by imperfection.
      together: all of them at once, if there are several.
      threshold: what a device's metric must reach to count for the yield.
      light_budget: at the fewest photons that cost under one point, for optics that count photons.
    """

    sweeps: dict[str, Sweep]
    together: Together | None
    threshold: float
    light_budget: Metrics
    subject: Subject

    @property
    def measure(self) -> Measure:
        return next(iter(self.sweeps.values())).measure

    @property
    def fabrication_yield(self) -> float:
        """The share of devices that reach `threshold` with all the imperfections, or the only one at its worst."""
        return (self.together.point if self.together else next(iter(self.sweeps.values())).points[-1]).passing

    def limits(self) -> tuple[Sequence[str], list[Sequence[str]]]:
        """A table's header and rows."""
        measure, rows = self.measure, list[Sequence[str]]()
        for name, sweep in self.sweeps.items():
            limit = "none of those tried" if sweep.limit is None else f"{sweep.limit:g}"
            rows.append((name, shown(measure.name, sweep.without), limit))
        return ("imperfection", f"{measure.words} without it", f"worst that costs under {measure.allowed}"), rows

    def conclusion(self) -> str:
        """A sentence with the yield, for all the imperfections together or for the only one at its worst."""
        if np.isnan(self.threshold):  # sweeps that were saved one by one
            return ""
        measure, (name, first) = self.measure, next(iter(self.sweeps.items()))
        sizes, point = self.together or (f"{name} {first.points[-1].value:g}", first.points[-1])
        mean, low, high, threshold = (shown(measure.name, v) for v in (*point[1:4], self.threshold))
        reach = f"{measure.words} of at {'least' if measure.higher_is_better else 'most'} {threshold}"
        found = f"mean {measure.words} {mean}, 90% of draws {low} to {high}"
        sizes = f"{TOGETHER} ({sizes})" if self.together else sizes
        return f"{sizes}: {found}; yield {point.passing:.0%} for {reach}"

    def report(self) -> str:
        """The study as text, with its tables in Markdown."""
        form, words, rows = partial(shown, self.measure.name), self.measure.words, []
        for name, sweep in self.sweeps.items():
            for value, mean, low, high, passing in sweep.points:
                spread = f"{form(low)} to {form(high)}" if low < high else "the same"
                rows.append((name, f"{value:g}", form(mean), spread, f"{passing:.0%}"))
        header = "imperfection", "value", f"mean {words}", "90% of draws", f"yield for {form(self.threshold)}"
        parts = [markdown_table(header, rows), markdown_table(*self.limits())]
        if budget := ", ".join(f"{name.replace('_', ' ')} {value:.3g}" for name, value in self.light_budget.items()):
            parts.append(f"at that many detected photons: {budget}")
        return "\n\n".join(filter(None, (*parts, self.conclusion())))

    def figure(self) -> Figure:
        figure, axes = figures.panels(len(self.sweeps), 3)
        for ax, (name, sweep) in zip(axes, self.sweeps.items(), strict=True):
            value, mean, low, high, _ = np.array(sorted(sweep.points)).T
            labels = {"xlabel": figures.plain(name), "ylabel": figures.plain(f"test {sweep.measure.words}")}
            figures.draw_curves(ax, {name: (value, mean)}, xscale="log" if value.min() > 0 else "linear", **labels)
            ax.fill_between(value, low, high, alpha=0.25)
            ax.set_xticks(value, [f"{size:.{4 if 1e3 <= size < 1e4 else 3}g}" for size in value], fontsize=8)
            if value.min() < 0 < value.max():  # small sizes of both signs lie too close for a tick each
                ax.xaxis.set(major_locator=MaxNLocator(6), major_formatter="{x:g}")
            ax.minorticks_off()
            ax.axhline(sweep.measure.bound(sweep.without), color="grey", linestyle="--", linewidth=0.8)
        figure.suptitle(f"mean and 90% of draws; dashed: {self.measure.allowed} lost", fontsize=10)
        return figure

    def save(self, folder: str | Path) -> Path:
        """Add the sweeps to `tolerance.csv` and its picture, and return the file's path.

        A study of another run or of other data gets a file of its own. No file of the user's is replaced.
        """
        path, metric = self.subject.file_in(Path(folder)), self.measure.name
        points = [(name, point, sweep.without, "") for name, sweep in self.sweeps.items() for point in sweep.points]
        points += [(TOGETHER, self.together.point, np.nan, self.together.sizes)] if self.together else []
        statistics = f"mean_{metric}", f"low_{metric}", f"high_{metric}", f"{metric}_without"
        names = "imperfection", "value", *statistics, "yield"
        common = {"threshold": self.threshold, "higher_is_better": self.measure.higher_is_better} | self.subject.about
        rows = [
            dict(zip(names, (name, *point[:4], without, point.passing), strict=True)) | common | {"sizes": sizes}
            for name, point, without, sizes in points
        ]
        add_rows(path, rows, lambda rows: figures.png_bytes(self._of_rows(rows).figure()))
        return path

    @classmethod
    def load(cls, folder: str | Path) -> "Tolerances":
        """The sweeps in a folder's `tolerance.csv`."""
        with reading(path := Path(folder, NAME)):
            return cls._of_rows(read_rows(path))

    @classmethod
    def _of_rows(cls, rows: list[Row]) -> "Tolerances":
        sweeps, together, threshold, last = dict[str, Sweep](), None, np.nan, rows[-1] if rows else {}
        for row in rows:
            (name, *numbers, without), metric = list(row.values())[:6], list(row)[2].partition("_")[2] or "accuracy"
            point = Point(*map(float, numbers), float(row.get("yield") or "nan"))  # type: ignore[call-arg]
            if name == TOGETHER:
                together, threshold = Together(row["sizes"], point), float(row["threshold"])
            else:
                measure = Measure(metric, str(last.get("higher_is_better")) != "False")
                sweeps.setdefault(name, Sweep(float(without), [], measure)).points.append(point)
        return cls(sweeps, together, threshold, {}, Subject(last))
