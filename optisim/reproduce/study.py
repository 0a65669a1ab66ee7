"""The mechanism behind `optisim reproduce`: train what a paper reports, and set ours beside it."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from matplotlib.figure import Figure

from optisim.console import say
from optisim.experiments.recipe import Config
from optisim.report import figures
from optisim.report.tables import markdown_table
from optisim.run import Run
from optisim.runs.ledger import Ledger
from optisim.training import train

C = TypeVar("C", bound=Config)


@dataclass(frozen=True)
class Row:
    measure: str
    data: str
    ours: str
    target: str = ""
    paper: str = ""


@dataclass
class Study:
    """Runs go into `folder` and are resumed from it, so a second call only does what is missing."""

    folder: Path
    sources: Mapping[str, str]  # the data sets at hand, from their published names to where they are
    only: Sequence[str] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    pictures: ClassVar[bool] = True  # whether each run draws its own

    def wants(self, part: str, data: str | None = None) -> bool:
        """Whether this part of the study was asked for, and its data is at hand."""
        if self.only and part not in self.only:
            return False
        if data and data not in self.sources:
            say(f"skipping {part} on {data}: add --data {data}=PATH, or --data {data} to download it")
            return False
        return True

    def configure(self, config: C, data: str) -> C:
        return config.replace(**{**self.overrides, "data": self.sources.get(data, data)})

    def train(self, name: str, config: Config, data: str) -> Run:
        return train(self.configure(config, data), self.folder / f"{name}-{data}", resume=True, pictures=self.pictures)

    def report(self, measure: str, data: str, ours: str, *, target: str = "", paper: str = "") -> None:
        source = self.sources.get(data, data)
        # A stand-in is named as what it is, so that its figure is not taken for the published set's.
        shown = data if Path(source).name == data else f"{data} from {Path(source).name}"
        self.rows.append(Row(measure, shown, ours, target, paper))

    def draw(self, name: str, figure: Figure) -> None:
        self.write(f"{name}.png", figures.png_bytes(figure))

    def write(self, name: str, content: bytes) -> None:
        ledger = Ledger(self.folder)
        ledger.write(path := ledger.free_path(self.folder / name), content)
        say(f"wrote {path}")

    def report_random_optics(self, run: Run, data: str) -> None:
        """For a system with no trained electronics, freezing its random optics leaves nothing to train."""
        params = run.recipe.untrained(run.recipe.load_data(run.config, run.recipe.spec))
        ours = f"{percent(run.accuracy_of(params))}; {parameters(run, optical=0)}"
        self.report("frozen random optics", data, ours)

    def table(self) -> str:
        return markdown_table(
            [f.name for f in dataclasses.fields(Row)], [dataclasses.astuple(row) for row in self.rows]
        )


def percent(share: float) -> str:
    return f"{share:.2%}"


def outcome(run: Run) -> str:
    return f"{percent(run.metrics['test_accuracy'])} in {run.metrics['wall_seconds']:.0f} s; {parameters(run)}"


def parameters(run: Run, optical: int | None = None) -> str:
    trained = run.recipe.inventory(run.params)
    return f"{trained.optical if optical is None else optical:,} optical and {trained.digital:,} digital parameters"
