"""A trained device's accuracy against each of its imperfections."""

import csv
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

from optisim.console import progress_bar
from optisim.data import Split
from optisim.devices import spread
from optisim.errors import OptisimError, reading, unknown
from optisim.experiments.recipe import Metrics, Recipe
from optisim.report import figures
from optisim.report.tables import markdown_table
from optisim.run import Run
from optisim.runs.files import write_csv

DRAWS_AT_ONCE = 4
ALLOWED_LOSS = 0.01


class Point(NamedTuple):
    value: float
    mean: float
    low: float  # the 5th and 95th percentiles over the draws
    high: float


class Sweep(NamedTuple):
    without: float  # the accuracy with this imperfection switched off
    points: list[Point]

    @property
    def limit(self) -> float | None:
        """The most severe value tried up to which the mean accuracy loses under one point."""
        passing = list(takewhile(lambda point: self.without - point.mean < ALLOWED_LOSS, self.points))
        return passing[-1].value if passing else None


@dataclass(frozen=True)
class Tolerances:
    sweeps: dict[str, Sweep]
    light_budget: Metrics  # at the fewest photons that cost under one point, for systems that count photons

    def limits(self) -> tuple[Sequence[str], list[Sequence[str]]]:
        """A table's header and rows."""
        return ("imperfection", "accuracy without it", "worst that costs under one point"), [
            (name, f"{sweep.without:.2%}", "none of those tried" if sweep.limit is None else f"{sweep.limit:g}")
            for name, sweep in self.sweeps.items()
        ]

    def report(self) -> str:
        rows = [
            (name, f"{point.value:g}", f"{point.mean:.2%}", f"{point.low:.2%} to {point.high:.2%}")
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

    def save(self, folder: str | Path) -> None:
        rows = [(name, *point, sweep.without) for name, sweep in self.sweeps.items() for point in sweep.points]
        names = "imperfection", "value", "mean_accuracy", "low_accuracy", "high_accuracy", "accuracy_without"
        write_csv(Path(folder, "tolerance.csv"), dict(zip(names, zip(*rows, strict=True), strict=True)))
        figures.save(self.figure(), Path(folder, "tolerance.png"))

    @classmethod
    def load(cls, folder: str | Path) -> "Tolerances":
        """The sweeps that `save` wrote."""
        path, sweeps = Path(folder, "tolerance.csv"), dict[str, Sweep]()
        with reading(path):
            for name, *point, without in list(csv.reader(path.read_text(encoding="utf-8-sig").splitlines()))[1:]:
                sweeps.setdefault(name, Sweep(float(without), [])).points.append(Point(*map(float, point)))
        return cls(sweeps, {})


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
                lambda images: recipe.perturbed(params, tables, images, key, errors), test.inputs[index]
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
) -> Tolerances:
    """Sweep each imperfection in turn in the simulator, with the others as the run has them."""
    recipe, faults = run.recipe, run.recipe.imperfections()
    if run.config.hardware_name:
        raise OptisimError("this run was trained on hardware, whose own faults the simulator does not have")
    if draws < 1 or images < 1 or seed < 0:
        raise OptisimError("draws and images must be positive, and the seed not negative")
    chosen = [name.replace("-", "_") for name in only] or list(faults)
    for name in set(chosen) - set(faults):
        raise unknown("imperfection", name, faults)
    test = run.test_split(data)
    test = jax.device_put(test.take(np.sort(np.random.default_rng(0).permutation(test.size)[:images])))
    keys, params = jax.random.split(jax.random.key(seed), draws), jax.device_put(run.params)
    as_trained: list[np.ndarray] = []

    def keys_for(name: str, swept: bool) -> Array:
        active = [
            other for other, fault in faults.items() if (swept if other == name else recipe.errors[other] != fault.off)
        ]
        return keys if any(faults[other].random for other in active) else keys[:1]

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
    return Tolerances(sweeps, recipe.light_budget(run.params, np.asarray(test.inputs), photons) if photons else {})
