"""A trained device's accuracy against each of its imperfections."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from matplotlib.figure import Figure

from optisim.console import progress_bar, say
from optisim.data import Split
from optisim.devices import spread
from optisim.errors import OptisimError, reading, unknown
from optisim.experiments.recipe import Metrics, Recipe
from optisim.report import figures
from optisim.report.tables import markdown_table
from optisim.run import Run
from optisim.tolerance_files import NAME, Row, add_rows, file_for, read_rows

DRAWS_AT_ONCE = 4
ALLOWED_LOSS = 0.01
MAX_DRAWS = 100_000
COLUMNS = "imperfection", "value", "mean_accuracy", "low_accuracy", "high_accuracy", "accuracy_without"


class Point(NamedTuple):
    value: float
    mean: float
    low: float  # the 5th and 95th percentiles over the draws
    high: float

    @property
    def spread(self) -> str:
        return f"{self.low:.2%} to {self.high:.2%}" if self.low < self.high else "the same"


class Sweep(NamedTuple):
    without: float  # the accuracy with this imperfection switched off
    points: list[Point]

    @property
    def limit(self) -> float | None:
        """The most severe value tried up to which the mean accuracy loses under one point."""
        passing = list(takewhile(lambda point: self.without - point.mean < ALLOWED_LOSS, self.points))
        return passing[-1].value if passing else None


class Subject(NamedTuple):
    """What a study measured, and how."""

    about: Row
    home: Path | None = None  # the run's folder, if the data is the run's own

    def file_in(self, folder: Path) -> Path:
        return file_for(folder, self.about, is_the_runs=self.home == folder.resolve())


def run_hash(run: Run) -> str:
    arrays = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(run.params))
    return hashlib.sha256(arrays).hexdigest()[:16]


@dataclass(frozen=True)
class Tolerances:
    sweeps: dict[str, Sweep]
    light_budget: Metrics  # at the fewest photons that cost under one point, for systems that count photons
    subject: Subject

    def limits(self) -> tuple[Sequence[str], list[Sequence[str]]]:
        """A table's header and rows."""
        return ("imperfection", "accuracy without it", "worst that costs under one point"), [
            (name, f"{sweep.without:.2%}", "none of those tried" if sweep.limit is None else f"{sweep.limit:g}")
            for name, sweep in self.sweeps.items()
        ]

    def report(self) -> str:
        rows = [
            (name, f"{point.value:g}", f"{point.mean:.2%}", point.spread)
            for name, sweep in self.sweeps.items()
            for point in sweep.points
        ]
        parts = [
            markdown_table(("imperfection", "value", "mean accuracy", "90% of draws"), rows),
            markdown_table(*self.limits()),
        ]
        if self.light_budget:
            budget = ", ".join(f"{name.replace('_', ' ')} {value:.3g}" for name, value in self.light_budget.items())
            parts.append(f"at that many detected photons: {budget}")
        return "\n\n".join(parts)

    def figure(self) -> Figure:
        figure, axes = figures.panels(len(self.sweeps), 3)
        for ax, (name, sweep) in zip(axes, self.sweeps.items(), strict=True):
            value, mean, low, high = np.array(sweep.points).T
            figures.draw_curves(
                ax, {name: (value, mean)}, xlabel=figures.plain(name), ylabel="test accuracy", xscale="log"
            )
            ax.fill_between(value, low, high, alpha=0.25)
            ax.set_xticks(value, [f"{size:.{4 if 1e3 <= size < 1e4 else 3}g}" for size in value], fontsize=8)
            ax.minorticks_off()
            ax.axhline(sweep.without - ALLOWED_LOSS, color="grey", linestyle="--", linewidth=0.8)
        figure.suptitle("mean and 90% of draws; dashed: one point lost", fontsize=10)
        return figure

    def save(self, folder: str | Path) -> Path:
        """Add the sweeps to `tolerance.csv` and its picture, and return the file's path.

        A study of another run or of other data gets a file of its own. No file of the user's is replaced.
        """
        path = self.subject.file_in(Path(folder))
        rows = [
            dict(zip(COLUMNS, (name, *point, sweep.without), strict=True)) | self.subject.about
            for name, sweep in self.sweeps.items()
            for point in sweep.points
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
        sweeps: dict[str, Sweep] = {}
        for name, *point, without in (list(row.values())[: len(COLUMNS)] for row in rows):
            sweeps.setdefault(name, Sweep(float(without), [])).points.append(Point(*map(float, point)))
        return cls(sweeps, {}, Subject(rows[-1] if rows else {}))


def drawn_accuracies(recipe: Recipe, name: str | None = None) -> Callable[..., Array]:
    """(params, tables, test, keys, the size of imperfection `name`) -> an accuracy for each key.

    It compiles once for all sizes and draws, and holds only a few draws and images at a time.
    """

    def accuracies(params: PyTree, tables: PyTree, test: Split, keys: Array, size: Any = None) -> Array:
        errors = {**recipe.errors, **({name: size} if name else {})}
        batches = -(-test.size // recipe.images_at_once)
        index = np.resize(np.arange(test.size), (batches, -(-test.size // batches)))

        def one_draw(key: Array) -> Array:
            scores = jax.lax.map(
                lambda images: recipe.fabricated(params, tables, images, key, errors), test.inputs[index]
            )
            return recipe.share_right(scores.reshape(-1, *scores.shape[2:])[: test.size], test.targets)

        return jax.lax.map(one_draw, keys, batch_size=DRAWS_AT_ONCE if len(keys) % DRAWS_AT_ONCE == 0 else None)

    return spread(accuracies)


def tolerance(
    run: Run,
    *,
    data: str | Path | None = None,
    only: Sequence[str] = (),
    draws: int = 20,
    images: int = 1000,
    seed: int = 0,
    out: str | Path | None = None,
) -> Tolerances:
    """Sweep each imperfection in turn in the simulator, with the others as the run has them.

    With `out`, the study is saved in that folder, which is checked first.
    """
    recipe, faults = run.recipe, run.recipe.imperfections()
    if run.config.hardware_name:
        raise OptisimError("this run was trained on hardware, whose own faults the simulator does not have")
    if not 0 < draws <= MAX_DRAWS or images < 1 or not 0 <= seed < 2**31:
        raise OptisimError(f"draws must be from 1 to {MAX_DRAWS:,}, images positive, and the seed from 0 to 2³¹ − 1")
    chosen = [name.replace("-", "_") for name in only] or list(faults)
    for name in set(chosen) - set(faults):
        raise unknown("imperfection", name, faults)
    test = run.test_split(data)
    about = {"data": Path(data or run.config.data).name, "draws": draws, "images": min(images, test.size), "seed": seed}
    about |= {"data_sha256": test.fingerprint()[:16], "run_sha256": run_hash(run)}
    subject = Subject(about, run.path.resolve() if run.is_own(test, data) else None)
    if out is not None:
        subject.file_in(Path(out))
    test = jax.device_put(test.take(np.sort(np.random.default_rng(0).permutation(test.size)[:images])))
    keys, params = jax.random.split(jax.random.key(seed), draws), jax.device_put(run.params)
    as_trained: list[np.ndarray] = []

    def keys_for(name: str, swept: bool) -> Array:
        active = [
            other for other, fault in faults.items() if (swept if other == name else recipe.errors[other] != fault.off)
        ]
        return keys if recipe.differs_as_made or any(faults[other].random for other in active) else keys[:1]

    def replanned(name: str, value: float, swept: bool = True) -> np.ndarray:
        if value == recipe.errors[name] and as_trained:
            return as_trained[0]
        variant = type(recipe)(run.config.replace(**{name: value}), recipe.spec)
        variant.prepare(run.params)
        found = np.asarray(drawn_accuracies(variant)(params, variant.tables, test, keys_for(name, swept)))
        as_trained.extend([found] if value == recipe.errors[name] else [])
        return found

    sweeps = {}
    with progress_bar("tolerance", sum(len(faults[name].values) for name in chosen)) as advance:
        for name in chosen:
            fault, points = faults[name], []
            traced = partial(drawn_accuracies(recipe, name), params, recipe.tables, test, keys_for(name, True))
            for value in fault.values:
                found = replanned(name, value) if fault.replan else np.asarray(traced(jnp.asarray(value, float)))
                points.append(Point(value, float(found.mean()), *np.quantile(found, [0.05, 0.95]).tolist()))
                advance(1)
            sweeps[name] = Sweep(float(replanned(name, fault.off, swept=False).mean()), points)
    photons = sweeps["photons"].limit if "photons" in sweeps else None
    budget = recipe.light_budget(run.params, np.asarray(test.inputs), photons) if photons else {}
    study = Tolerances(sweeps, budget, subject)
    if out is not None:
        say(f"wrote {study.save(out)}")
    return study
