"""What a sweep found, as tables and plots."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from optisim.console import say
from optisim.devices import leads
from optisim.errors import OptisimError
from optisim.output import figures
from optisim.output.files import read_json, rows_bytes
from optisim.output.ledger import Ledger
from optisim.output.tables import markdown_table, shown
from optisim.studies.sweeps.grid import Grid, Point, is_number
from optisim.studies.sweeps.scaling import FEWEST_SIZES, Estimate, ScalingLaw, fit_scaling_law

MARK = "sweep.json"


def is_sweep_folder(folder: Path) -> bool:
    """Whether `sweep` wrote this folder."""
    return Ledger(folder).owns(folder / MARK) or _has_no_ledger_yet(folder)


def _has_no_ledger_yet(folder: Path) -> bool:
    """Whether this is a sweep of run format 1, which listed its files in `sweep.json` and not in a ledger."""
    if Ledger(folder).path.exists() or not (folder / MARK).is_file() or not any(folder.glob("points/*/run.json")):
        return False
    return read_json(folder / MARK).keys() == {"files"}


def mark_sweep_folder(folder: Path) -> None:
    """Write the `sweep.json` that marks a sweep's folder, and enter a format 1 sweep's files in the ledger."""
    ledger = Ledger(folder)
    if _has_no_ledger_yet(folder):
        for name in (MARK, "sweep.csv", *read_json(folder / MARK)["files"]):
            if (path := folder / Path(name).name).is_file():
                ledger.enter(path, path.read_bytes())
    ledger.write(folder / MARK, b'{"written_by": "optisim sweep"}\n')


class Outcome(NamedTuple):
    """How one point ended: its run folder, if any, and its metrics or else an error message."""

    point: Point
    run: Path | None
    metrics: dict[str, Any]
    error: str


@dataclass(frozen=True)
class SweepResults:
    """What `sweep` returns. `rows`, `report()` and `figure(axis)` give it as data, as text and as a plot.

    Attributes:
      grid: the settings that were fixed and varied.
      outcomes: an `Outcome` for each point.
      path: the sweep's folder, with `sweep.csv`, the plots, and the runs under `points/`.
    """

    grid: Grid
    outcomes: list[Outcome]
    path: Path

    @property
    def failed(self) -> list[Outcome]:
        """The outcomes of the points that raised an error."""
        return [outcome for outcome in self.outcomes if outcome.error]

    @property
    def finished(self) -> list[Outcome]:
        """The outcomes of the points that were trained and tested."""
        return [outcome for outcome in self.outcomes if not outcome.error]

    @property
    def columns(self) -> tuple[str, str]:
        """The task's main metric on the validation and the test split, or the accuracy where points differ in it."""
        names = {outcome.metrics.get("main_metric", "accuracy") for outcome in self.finished}
        name = names.pop() if len(names) == 1 else "accuracy"
        if not all(f"validation_{name}" in outcome.metrics for outcome in self.finished):
            name = "accuracy"
        return f"validation_{name}", f"test_{name}"

    @property
    def varied(self) -> list[str]:
        """The axes that curves can run along: all but the seed, unless that is the only one."""
        axes = [name for name, places in self.grid.axes.items() if len(places) > 1] or list(self.grid.axes)
        return [name for name in axes if name != "seed"] or axes

    @property
    def rows(self) -> list[dict[str, Any]]:
        """A row for each point: its labels and settings, how it ended, and its metrics."""
        rows = []
        for point, run, metrics, error in self.outcomes:
            place = point.labels | {name: value for name, value in point.settings.items() if name not in point.labels}
            ending = {"status": "failed" if error else "finished", "error": error}
            ending["run"] = run.relative_to(self.path).as_posix() if run else ""
            numbers = {name: value for name, value in metrics.items() if is_number(value) and name != "format_version"}
            rows.append(place | ending | {name: value for name, value in numbers.items() if name not in place})
        return rows

    @cached_property
    def scaling_laws(self) -> dict[str, ScalingLaw]:
        """Fits of test error = floor + a·N^(−b), with N on the `scaling_law` axis, by curve of 4 or more sizes."""
        axis, laws = self.grid.scaling_law, {}
        for name, curve in self._curves(axis).items() if axis else ():
            seeds = _grouped(curve, {"seed"} & self.grid.axes.keys()).values()
            if enough := [_errors(seed, axis) for seed in seeds if len(seed) >= FEWEST_SIZES]:
                laws[name] = fit_scaling_law(enough)
        return laws

    def report(self) -> str:
        """Markdown tables of the main metric, as the mean and range over seeds, and of any scaling laws."""
        rows = [
            (*map(str, labels), *(_mean_and_range(name, seeds) for name in self.columns))
            for labels, seeds in _grouped(self.finished, self.varied).items()
        ]
        parts = [markdown_table((*self.varied, *(name.replace("_", " ") for name in self.columns)), rows)]
        if self.scaling_laws:
            header = "test error = floor + a·N^(−b)", "floor", "a", "b", "rms misfit", "b = 1"
            parts.append(markdown_table(header, [_law_row(*law) for law in self.scaling_laws.items()]))
        elif self.grid.scaling_law:
            parts.append(f"no scaling law was fitted: it needs {FEWEST_SIZES} finished sizes")
        return "\n\n".join(parts)

    def figure(self, axis: str | None = None) -> Figure:
        """Plot the main metric on the validation and test splits, with a band over the seeds.

        Args:
          axis: the grid's axis to plot along; by default the first of `varied`. Each combination of the others is a
            curve.
        """
        axis = axis or self.varied[0]
        places = [label for label, _ in self.grid.axes[axis]]
        numeric = all(map(is_number, places))
        wide = numeric and min(places) > 0 and max(places) >= 10 * min(places)
        figure, panels = figures.panels(2, size=(5.6, 4.2))
        for panel, metric in zip(panels, self.columns, strict=True):
            curves = {}
            for name, curve in self._curves(axis).items():
                found = {
                    label if numeric else places.index(label): [outcome.metrics[metric] for outcome in seeds]
                    for (label,), seeds in _grouped(curve, [axis]).items()
                }
                curves[name] = sorted(found), [found[x] for x in sorted(found)]
            labels = {"xlabel": figures.plain(axis), "ylabel": metric.replace("_", " ")}
            figures.draw_bands(panel, curves, xscale="log" if wide else "linear", **labels)
            if not numeric:
                panel.set_xticks(range(len(places)), [figures.plain(str(label)[-24:]) for label in places])
        return figure

    def scaling_figure(self) -> Figure:
        axis = self.grid.scaling_law
        figure, (left, right) = figures.panels(2, size=(5.6, 4.2))
        for name, law in self.scaling_laws.items():
            sizes, errors = _errors(self._curves(axis)[name], axis)
            smooth = np.geomspace(sizes.min(), sizes.max())
            for panel, floor in ((left, 0), (right, law.floor.value)):
                label = figures.plain(f"{name or 'fit'}: b = {law.b.value:.2f}")
                (line,) = panel.loglog(smooth, law.error_at(smooth) - floor, label=label)
                panel.plot(sizes[errors > floor], errors[errors > floor] - floor, ".", color=line.get_color())
        for panel, label in ((left, "test error"), (right, "test error above the fitted floor")):
            panel.set(xlabel=figures.plain(axis), ylabel=label)
            panel.grid(alpha=0.3)
        left.legend(fontsize=8)
        return figure

    def write_table(self) -> Path:
        """Write `sweep.csv`, under another name if the user has edited that file or has it open."""
        ledger, content = Ledger(self.path), rows_bytes(self.rows)
        path = ledger.free_path(self.path / "sweep.csv")
        try:
            ledger.write(path, content)
        except OptisimError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            ledger.write(path := ledger.free_path(self.path / "sweep-latest.csv"), content)
        if path.name != "sweep.csv":
            say(f"{self.path / 'sweep.csv'} is open or was edited, so the table is in {path.name}")
        return path

    def save(self) -> None:
        """Write the tables and plots, and delete those of an earlier grid."""
        if not leads():
            return
        ledger, contents, kind = Ledger(self.path), {}, "accuracy" if "accuracy" in self.columns[1] else "metric"
        for number, axis in enumerate(self.varied if self.finished else ()):
            name = axis if axis.isidentifier() and axis.isascii() else f"axis_{number}"
            contents[f"{kind}_against_{name}.png"] = figures.png_bytes(self.figure(axis))
        if laws := [{"curve": name, **_law_columns(law)} for name, law in self.scaling_laws.items()]:
            contents["scaling_law.png"] = figures.png_bytes(self.scaling_figure())
            contents["scaling_law.csv"] = rows_bytes(laws)
        written = {self.write_table(), self.path / MARK}
        for name, content in contents.items():
            ledger.write(path := ledger.free_path(self.path / name), content)
            written.add(path)
        for path in set(ledger.files()) - written:
            with suppress(PermissionError):
                path.unlink()

    def _curves(self, axis: str) -> dict[str, list[Outcome]]:
        others = [name for name in self.varied if name != axis]
        groups = _grouped(self.finished, others)
        return {", ".join(map(_named, others, labels)): curve for labels, curve in groups.items()}


def _named(axis: str, label: Any) -> str:
    return f"{axis} {label}" if is_number(label) or label in ("true", "false") else label


def _grouped(outcomes: Iterable[Outcome], axes: Iterable[str]) -> dict[tuple, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[tuple(outcome.point.labels[name] for name in axes)].append(outcome)
    return groups


def _errors(outcomes: Sequence[Outcome], axis: str) -> tuple[np.ndarray, np.ndarray]:
    sizes = np.array([outcome.point.labels[axis] for outcome in outcomes], float)
    found = (outcome.metrics for outcome in outcomes)
    errors = [1 - m["test_accuracy"] if "test_accuracy" in m else m[f"test_{m['main_metric']}"] for m in found]
    return sizes, np.array(errors)


def _mean_and_range(name: str, seeds: list[Outcome]) -> str:
    values = [outcome.metrics[name] for outcome in seeds]
    mean, low, high = (shown(name, float(f(values))) for f in (np.mean, np.min, np.max))
    return f"{mean} ({low} to {high})" if len(seeds) > 1 else mean


def _law_row(name: str, law: ScalingLaw) -> tuple[str, ...]:
    def interval(estimate: Estimate, form: str) -> str:
        value, low, high = (format(number, form) for number in estimate)
        return value if np.isnan(estimate.low) else f"{value} ({low} to {high})"

    verdict = "needs seeds" if np.isnan(law.b.low) else "within the interval" if law.b.low <= 1 <= law.b.high else "no"
    estimates = interval(law.floor, ".2%"), interval(law.a, ".3g"), interval(law.b, ".2f")
    return name, *estimates, f"{law.misfit:.1%}", verdict


def _law_columns(law: ScalingLaw) -> dict[str, float]:
    columns: dict[str, float] = {}
    for name, (value, low, high) in (("floor", law.floor), ("a", law.a), ("b", law.b)):
        columns |= {name: value, f"{name}_low": low, f"{name}_high": high}
    return columns | {"misfit": law.misfit}
