"""Training a grid's points: each into a run folder, and those of one shape together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax

from optisim import devices
from optisim.console import say
from optisim.errors import FAILURES
from optisim.experiments import recipe_for
from optisim.experiments.recipe import Config
from optisim.learning.together import shape_of, solve_together
from optisim.memory import available_bytes
from optisim.runs.claim import claimed
from optisim.runs.files import read_json
from optisim.runs.folder import RunFolder
from optisim.settings import read_toml
from optisim.sweeps.grid import Grid, Point, folder_name, read_grid
from optisim.sweeps.results import Outcome, SweepResults, is_sweep_folder, mark_sweep_folder
from optisim.training import Attempt, start

POINTS_AT_ONCE = 16


@dataclass(eq=False)
class Job:
    """A point on its way to an outcome."""

    point: Point
    config: Config | None = None
    folder: RunFolder | None = None
    error: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def may_fail(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            self.error = " ".join(str(error).split()) or type(error).__name__
            say(f"the point {self.point.labels} failed: {self.error}")

    def outcome(self) -> Outcome:
        path = self.folder.path if self.folder and self.folder.path.exists() else None
        return Outcome(self.point, path, self.metrics, self.error)


def sweep(grid: str | Path | Mapping[str, Any], out: str | Path | None = None, **overrides: Any) -> SweepResults:
    """Train every point of a sweep file, or of a dict with its keys. `overrides` are settings for all points.

    A second call with the same `out` trains only what is missing. A point that fails is recorded, and the rest go on.
    """
    with devices.in_step():
        name, content = ("grid", grid) if isinstance(grid, Mapping) else (Path(grid).stem, read_toml(grid))
        read, folder = read_grid(content, overrides), Path(f"runs/sweep-{name}" if out is None else out)
    with ExitStack() as lock:
        with devices.in_step():
            if devices.leads():
                lock.enter_context(claimed(folder, partial(is_sweep_folder, folder), "a sweep's folder"))
                mark_sweep_folder(folder)
        return _train_all(read, folder)


def _train_all(grid: Grid, folder: Path) -> SweepResults:
    jobs = [Job(point) for point in grid.points()]
    alike: dict[Any, list[Job]] = defaultdict(list)
    for job in jobs:
        with job.may_fail():
            job.config = grid.config(job.point)
            job.folder = RunFolder(folder / "points" / folder_name(job.point, job.config))
            alike[_kind(job.config)].append(job)

    def results() -> SweepResults:
        return SweepResults(grid, [job.outcome() for job in jobs if job.metrics or job.error], folder)

    for waiting in alike.values():
        while waiting:
            if _train_some(waiting, grid):
                with devices.in_step():
                    results().write_table()
                jax.clear_caches()  # compiled programs would otherwise pile up with every shape
    with devices.in_step():
        results().save()
    return results()


def _kind(config: Config) -> tuple:
    """Points of one kind have the same data, and differ only in what a compiled step takes as arguments."""
    traced = recipe_for(config.system).traced_settings(config)
    return tuple(value for name, value in config.as_dict().items() if name not in traced)


def _train_some(waiting: list[Job], grid: Grid) -> bool:
    """Take as many points of one kind as fit in memory together, and finish them. Returns whether any had work left."""
    started: list[tuple[Job, Attempt]] = []
    room, data = available_bytes() / 2, None
    with ExitStack() as locks:
        while waiting and len(started) < _most_at_once(started, room):
            job = waiting.pop(0)
            assert job.config and job.folder
            with job.may_fail():
                with devices.in_step():
                    # Finished points are checked against it too, so that one table never mixes two data sets.
                    data = data or recipe_for(job.config.system).load_data(job.config)
                if attempt := start(job.config, job.folder, locks, resume=True, data=data):
                    started.append((job, attempt))
                    attempt.recipe.programs = started[0][1].recipe.programs
                else:
                    with devices.in_step():
                        job.metrics = read_json(job.folder.path / "metrics.json")
        if len(started) > 1:
            # If one point diverges, each goes on alone from its checkpoint, and that one fails alone.
            with suppress(*FAILURES):
                _solve_first_problems([attempt for _, attempt in started])
        for job, attempt in started:
            with job.may_fail():
                job.metrics = attempt.complete(pictures=grid.pictures).metrics
    return bool(started)


def _most_at_once(started: list[tuple[Job, Attempt]], room_bytes: float) -> int:
    if not started:
        return 1
    recipe = started[0][1].recipe
    if devices.count() > 1 or recipe.config.hardware_name:
        return 1
    return min(POINTS_AT_ONCE, int(room_bytes / max(recipe.training_bytes, 1)))


def _solve_first_problems(attempts: list[Attempt]) -> None:
    by_shape = defaultdict(list)
    for attempt in attempts:
        if problem := attempt.recipe.first_problem(attempt.data):
            by_shape[shape_of(problem)].append((problem, attempt.checkpoints))
    for members in by_shape.values():
        if len(members) > 1:
            solve_together([problem for problem, _ in members], [checkpoints for _, checkpoints in members])
