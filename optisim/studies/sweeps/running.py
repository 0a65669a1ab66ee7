"""Training a grid's points: each into a run folder, and those of one shape together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax

from optisim import devices
from optisim.console import say
from optisim.data.sources import IN_MEMORY, source_name
from optisim.errors import OptisimError
from optisim.learning.config import Config
from optisim.learning.model import hooks_of
from optisim.learning.together import shape_of, solve_together
from optisim.learning.trainer import Trainer
from optisim.memory import available_bytes
from optisim.output.files import read_json
from optisim.runs import building
from optisim.runs.building import Given
from optisim.runs.claim import claimed
from optisim.runs.folder import RunFolder
from optisim.runs.training import Attempt, start
from optisim.settings import read_toml
from optisim.studies.sweeps.grid import Grid, Point, folder_name, read_grid
from optisim.studies.sweeps.results import Outcome, SweepResults, is_sweep_folder, mark_sweep_folder
from optisim.tasks import Task

POINTS_AT_ONCE = 16


@dataclass(eq=False)
class Job:
    """A sweep point's state while it is trained."""

    point: Point
    config: Config | None = None
    folder: RunFolder | None = None
    error: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def may_fail(self) -> Iterator[None]:
        try:
            yield
        except devices.FAILURES as error:
            self.error = " ".join(str(error).split()) or type(error).__name__
            say(f"the point {self.point.labels} failed: {self.error}")

    def outcome(self) -> Outcome:
        path = self.folder.path if self.folder and self.folder.path.exists() else None
        return Outcome(self.point, path, self.metrics, self.error)


def sweep(
    grid: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    model: nn.Module | str | None = None,
    task: Task | str | None = None,
    **overrides: Any,
) -> SweepResults:
    """Train every point of a grid of settings, each into a run folder, and tabulate them.

    A second call with the same `out` trains only what is missing. A point that fails is recorded, and the rest go on.

    Args:
      grid: a TOML sweep file, or a dict with its keys, such as `{"system": "metasurface", "grid": {"seed": [0, 1]}}`.
      out: the sweep's folder; by default `runs/sweep-NAME`, after the file's name.
      model: your own, in place of the file's `system`. The grid can then also vary the model's fields.
      task: for your own model, as `fit` takes it.
      **overrides: settings for all points. With your own model, `data` may be arrays.

    Returns:
      The `SweepResults`, which are also written to `out` as `sweep.csv` and plots.
    """
    with devices.in_step():
        name, content = ("grid", grid) if isinstance(grid, Mapping) else (Path(grid).stem, read_toml(grid))
        given, fields = Given(model, task).loaded(), []
        if given.model is not None:
            content, fields = {"system": "model", **content}, building.model_fields(given.model)  # type: ignore[arg-type]
        elif isinstance(task, str) and content.get("system") == "lightfield":
            given, overrides = Given(), overrides | {"task": task}  # a light field's own setting
        if "data" in overrides and source_name(overrides["data"]) == IN_MEMORY:
            given, overrides = given._replace(arrays=overrides["data"]), overrides | {"data": IN_MEMORY}
        read, folder = read_grid(content, overrides, fields), Path(f"runs/sweep-{name}" if out is None else out)
        own_metrics = given.task is not None and type(given.task).metrics.__module__ != Task.__module__  # type: ignore[union-attr]
        if read.scaling_law and own_metrics and given.task.higher_is_better is not False:  # type: ignore[union-attr]
            raise OptisimError("a scaling law needs an error as the task's main metric, and higher_is_better = False")
    with ExitStack() as lock:
        with devices.in_step():
            if devices.leads():
                lock.enter_context(claimed(folder, partial(is_sweep_folder, folder), "a sweep's folder"))
                mark_sweep_folder(folder)
        return _train_all(read, given, folder)


def _train_all(grid: Grid, given: Given, folder: Path) -> SweepResults:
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
            if _train_some(waiting, grid, given):
                with devices.in_step():
                    results().write_table()
                jax.clear_caches()  # compiled programs would otherwise pile up with every shape
    with devices.in_step():
        results().save()
    return results()


def _kind(config: Config) -> tuple:
    """Points of one kind have the same data, and differ only in what a compiled step takes as arguments."""
    return tuple(getattr(config, name) for name in config.as_dict() if name not in config.traced_settings())


def _train_some(waiting: list[Job], grid: Grid, given: Given) -> bool:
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
                    data = data or building.build(job.config, given)[1]
                if attempt := start(job.config, given, job.folder, locks, resume=True, data=data):
                    started.append((job, attempt))
                    attempt.trainer.network.programs = started[0][1].trainer.network.programs
                else:
                    with devices.in_step():
                        job.metrics = read_json(job.folder.path / "metrics.json")
        if len(started) > 1:
            # If one point diverges, each goes on alone from its checkpoint, and that one fails alone.
            with suppress(*devices.FAILURES):
                _solve_first_problems([attempt.trainer for _, attempt in started])
        for job, attempt in started:
            with job.may_fail():
                job.metrics = attempt.complete(pictures=grid.pictures).metrics
    return bool(started)


def _most_at_once(started: list[tuple[Job, Attempt]], room_bytes: float) -> int:
    if not started:
        return 1
    network = started[0][1].trainer.network
    if devices.count() > 1 or network.config.hardware_name:
        return 1
    return min(POINTS_AT_ONCE, int(room_bytes / max(network.training_bytes, 1)))


def _solve_first_problems(trainers: list[Trainer]) -> None:
    by_shape = defaultdict(list)
    for trainer in trainers:
        if problem := hooks_of(trainer.network).first_problem(trainer):
            by_shape[shape_of(problem)].append((problem, trainer.checkpoints))
    for members in by_shape.values():
        if len(members) > 1:
            solve_together([problem for problem, _ in members], [checkpoints for _, checkpoints in members])
