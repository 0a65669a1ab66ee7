"""Solving several problems of one shape with one compiled step, under `vmap` if that proves faster."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from optisim.console import progress_bar, say
from optisim.learning.checkpoint import Checkpoints
from optisim.learning.loop import Optimisation, Problem, State

TRIAL_STEPS = 4


@dataclass(frozen=True)
class Mapped(Optimisation):
    """Gradient steps for several sweep points under `vmap`. Whatever differs between them has a leading axis."""

    differing: tuple[bool, ...] = ()  # for each array of the tables

    def step(self, state: State, tables: PyTree, batch: Any, key: PRNGKeyArray) -> tuple[State, Array]:
        axes = jax.tree.unflatten(jax.tree.structure(tables), [0 if own else None for own in self.differing])
        return jax.vmap(super().step, (0, axes, 0, 0))(state, tables, batch, key)


class Epoch(NamedTuple):
    """The arguments of `Optimisation.run`."""

    state: State
    tables: PyTree
    data: Any
    batches: np.ndarray
    key: PRNGKeyArray


def shape_of(problem: Problem) -> Any:
    """The structure and shapes of a problem's arrays. Problems that are solved together must share them."""
    arrays, structure = jax.tree.flatten((problem.params, problem.tables))
    return structure, tuple(map(jnp.shape, arrays))


def solve_together(problems: Sequence[Problem], checkpoints: Sequence[Checkpoints], vmap: bool | None = None) -> None:
    """Train several problems, leaving in their checkpoints what `Problem.solve` would, up to rounding.

    They may differ in their arrays, seed and learning rate. If `vmap` is None, a few steps are timed each way.
    """
    first = problems[0]
    vmap = False if first.keep_order else vmap
    single, data = first.optimisation(), jax.device_put(first.data)
    progress = [
        saved.restore(problem.stage, single.start(problem.params, problem.statistics))
        for problem, saved in zip(problems, checkpoints, strict=True)
    ]

    @cache
    def mapped(due: tuple[int, ...]) -> tuple[Mapped, PyTree]:
        differing, tables = _shared_or_stacked([problems[i].tables for i in due])
        fields = {field.name: getattr(single, field.name) for field in dataclasses.fields(single)}
        return Mapped(**fields, differing=differing), tables

    def epoch_of(i: int) -> Epoch:
        problem, (state, history) = problems[i], progress[i]
        rate = state.rate_scale * (problem.training.learning_rate / first.training.learning_rate)
        return Epoch(state._replace(rate_scale=rate), problem.tables, data, problem.batches(len(history)), problem.key)

    done = sum(len(history) for _, history in progress) * first.steps_per_epoch
    with progress_bar(first.stage, len(problems) * single.total_steps, done) as advance:
        while (epoch := min(len(history) for _, history in progress)) < first.training.epochs:
            due = tuple(i for i, (_, history) in enumerate(progress) if len(history) == epoch)
            each = [epoch_of(i) for i in due]
            if vmap is None and len(due) > 1:
                optimisation, tables = mapped(due)
                gain = len(due) * _seconds(single, each[0]) / _seconds(optimisation, _joined(each, tables))
                vmap = gain > 1
                say(f"{len(due)} points train {'together' if vmap else 'in turn'}: vmap is {gain:.2f} times as fast")
            if vmap and len(due) > 1:
                ended = _run_mapped(*mapped(due), each, advance)
            else:
                ended = [single.run(*arguments, advance) for arguments in each]
            for i, (state, loss, accuracy) in zip(due, ended, strict=True):
                before, history = progress[i]
                state = state._replace(rate_scale=before.rate_scale)
                progress[i] = problems[i].end_epoch(state, loss, accuracy, history, checkpoints[i])


def _shared_or_stacked(tables: list[PyTree]) -> tuple[tuple[bool, ...], PyTree]:
    """A table that every point has in common stays single, so that its products become fewer and larger."""
    versions = list(zip(*map(jax.tree.leaves, tables), strict=True))
    differing = tuple(not all(np.array_equal(arrays[0], other) for other in arrays[1:]) for arrays in versions)
    leaves = [jnp.stack(arrays) if own else arrays[0] for arrays, own in zip(versions, differing, strict=True)]
    return differing, jax.tree.unflatten(jax.tree.structure(tables[0]), leaves)


def _joined(each: list[Epoch], tables: PyTree) -> Epoch:
    state, key = jax.tree.map(lambda *arrays: jnp.stack(arrays), *((epoch.state, epoch.key) for epoch in each))
    return Epoch(state, tables, each[0].data, np.stack([epoch.batches for epoch in each], axis=1), key)


def _run_mapped(
    optimisation: Mapped, tables: PyTree, each: list[Epoch], advance: Callable[[int], None]
) -> list[tuple[State, float, float]]:
    states, losses, accuracies = optimisation.run(*_joined(each, tables), lambda steps: advance(steps * len(each)))
    return [(jax.tree.map(lambda array, i=i: array[i], states), losses[i], accuracies[i]) for i in range(len(each))]


def _seconds(optimisation: Optimisation, epoch: Epoch) -> float:
    """The shortest time that a few steps take, which leaves out their compilation."""
    carry, indices = (epoch.state, jnp.zeros((*epoch.key.shape, 2), jnp.float32)), jnp.asarray(epoch.batches)
    times = []
    for _ in range(3):
        began, stop = time.perf_counter(), min(TRIAL_STEPS, len(indices))
        jax.block_until_ready(optimisation.steps(carry, epoch.tables, epoch.data, indices, epoch.key, 0, stop))
        times.append(time.perf_counter() - began)
    return min(times)
