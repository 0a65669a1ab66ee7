"""Other ways to train the hardware, each allowed the captures that functional learning would take.

Each returns the network's parameters, and the model of the hardware that it trusted if it had one. They are
deterministic, so a resumed one replays its stored captures.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optisim.console import progress_bar
from optisim.data import Dataset, Split
from optisim.errors import OptisimError
from optisim.layers.device import Device
from optisim.learning.functional import EXPOSURE_FRAMES, drawn_batches, traced
from optisim.learning.loop import Optimisation, Step, Training, fit
from optisim.learning.surrogates.base import piecewise_linear
from optisim.physics.numerics import matmul, straight_through
from optisim.runs.checkpoint import Checkpoints

if TYPE_CHECKING:
    from optisim.experiments.lightfield.recipe import LightFieldRecipe

Trained = tuple[PyTree, Device | None]
TRIAL_IMAGES = 32  # that finite differences and the genetic algorithm judge a setting on
POPULATION = 16
LOOKUP_LEVELS = 9


def budget(recipe: "LightFieldRecipe") -> int:
    """The frames left after the exposure check, the closing validation and the example picture."""
    config = recipe.config
    return config.capture_budget(config.layers) - EXPOSURE_FRAMES - 2 - config.layers * (config.validation_frames + 1)


def ideal(recipe: "LightFieldRecipe", initial: PyTree, data: Dataset, checkpoints: Checkpoints) -> Trained:
    """Train on the ideal model, then deploy."""
    return recipe.train_through(recipe.simulator, recipe.array, data, checkpoints)["network"], recipe.nominal


def calibration_regions(recipe: "LightFieldRecipe") -> int:
    """Into how many regions a side the budget lets the sources be split."""
    side, neurons = recipe.config.image_side, math.prod(recipe.shapes.control_shape)
    fixed = side**2 + 2 * LOOKUP_LEVELS
    if budget(recipe) < fixed + neurons + 1:
        raise OptisimError(
            f"calibration needs {fixed + neurons + 1:,} captures and may take {budget(recipe):,}: raise epochs"
        )
    return min(side, math.isqrt((budget(recipe) - fixed) // (neurons + 1)))


def calibrated(recipe: "LightFieldRecipe", initial: PyTree, data: Dataset, checkpoints: Checkpoints) -> Trained:
    """The paper's forward model: each source's point-spread function, less a linear term for each neuron.

    A frame for every source and neuron would be millions, so sources share a neuron's shadow by regions.
    """
    camera, side = recipe.camera, recipe.config.image_side
    clear = np.ones(recipe.shapes.control_shape, np.float32)
    regions = calibration_regions(recipe)
    band = np.arange(side) * regions // side
    region = (band[:, None] * regions + band).ravel()
    # Dim enough that a lit region does not saturate a camera exposed for typical images.
    lit = (region == np.arange(regions**2)[:, None]).reshape(-1, side, side) * min(1, 0.1 * regions**2)

    def frames(name: str, inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
        return camera.capture(name, inputs, controls).frames.reshape(len(inputs), -1)

    levels = np.linspace(0, 1, LOOKUP_LEVELS)
    by_level = frames(
        "source-curve", levels[:, None, None] * (lit[0] > 0) * (np.indices((side, side)).sum(0) % 4 == 0), clear
    )
    dark = by_level[0]
    by_control = np.array(
        [(frames(f"cell-curve-{i}", lit[:1], level * clear) - dark).mean() for i, level in enumerate(levels)]
    )
    unshadowed, shadows = frames("regions", lit, clear) - dark, []
    with progress_bar("calibrating", clear.size) as advance:
        for k in range(clear.size):
            closed = np.where(np.arange(clear.size).reshape(clear.shape) == k, 0, clear)
            shadows.append(
                1 - (frames(f"neuron-{k:05d}", lit, closed) - dark) / np.maximum(unshadowed, 1e-3 * unshadowed.max())
            )
            advance(1)
    shadow = np.stack(shadows) * (unshadowed > 0.05 * unshadowed.max())
    in_series = recipe.config.panels or 3
    tables = {
        "spread": frames("spread", np.eye(side**2).reshape(-1, side, side), clear) - dark,
        "source_curve": (by_level - dark).mean(axis=1) / (by_level[-1] - dark).mean(),
        "cell_curve": np.clip(by_control / by_control[-1], 0, None) ** (1 / in_series),
        "shadow": (shadow * (shadow > 4 * np.median(np.abs(shadow)))).reshape(clear.size, -1),
    }

    def model(tables: PyTree, inputs: Array, controls: Array) -> Array:
        blocked = matmul(1 - piecewise_linear(controls.ravel(), tables["cell_curve"]), tables["shadow"])
        shown = piecewise_linear(inputs, tables["source_curve"]).reshape(len(inputs), -1)
        return matmul(shown, tables["spread"] * jnp.maximum(1 - blocked, 0).reshape(regions**2, -1)[region]).reshape(
            inputs.shape
        )

    tables = jax.tree.map(lambda table: jnp.asarray(table, float), tables)
    network = recipe.train_through(lambda tables: partial(model, tables), tables, data, checkpoints)["network"]
    return network, partial(jax.jit(model), tables)


def physics_aware(recipe: "LightFieldRecipe", initial: PyTree, data: Dataset, checkpoints: Checkpoints) -> Trained:
    """The hardware's frames on the way forward, and the ideal model's gradient on the way back."""
    config, task = recipe.config, recipe.task
    size = min(config.frames_per_setting, data.train.size)
    batches = drawn_batches(data.train.size, size, max(1, budget(recipe) // (size * config.layers)), config.seed)

    def loss(params: PyTree, array: PyTree, batch: tuple[Split, list[Array]], step: Step) -> tuple[Array, Array]:
        captured = iter(batch[1])

        def device(inputs: Array, controls: Array) -> Array:
            modelled, frames = recipe.simulator(array)(inputs, controls), next(captured)
            modelled *= jax.lax.stop_gradient(frames.mean() / (modelled.mean() + 1e-12))
            return straight_through(modelled, frames)

        return task.loss(params, device, batch[0], step)

    optimisation = Optimisation(loss, task.optimiser(config.learning_rate), len(batches), project=task.project)
    state, whole = optimisation.start(initial), np.arange(size, dtype=np.int32)[None]
    with progress_bar("physics-aware", len(batches)) as advance:
        for i, index in enumerate(batches):
            batch = data.train.take(index)
            frames = [
                layer.frames
                for layer in traced(task, state.params, recipe.camera.device(f"step-{i:05d}"), batch.inputs)
            ]
            state, *_ = optimisation.run(state, recipe.array, (batch, frames), whole, jax.random.key(0), advance)
    return state.params, None


# (judge(name, controls, images) -> loss, the starting controls, how many trials, rng) -> controls
Search = Callable[[Callable[[np.ndarray, int], float], np.ndarray, int, np.random.Generator], np.ndarray]


def _searched(
    search: Search, recipe: "LightFieldRecipe", params: PyTree, data: Dataset, checkpoints: Checkpoints
) -> Trained:
    """Search the controls without gradients. The readout is electronic, so it trains on frames before and after."""
    config, task, camera = recipe.config, recipe.task, recipe.camera
    rng, share = np.random.default_rng(config.seed), min(budget(recipe) // 5, data.train.size)

    def with_readout(stage: str, params: PyTree) -> PyTree:
        sample = data.train.take(rng.permutation(data.train.size)[:share])
        frames = traced(task, params, camera.device(stage), sample.inputs)[0].frames

        def loss(params: PyTree, tables: None, batch: tuple[Split, Array], step: Step) -> tuple[Array, Array]:
            return task.loss(params, lambda inputs, controls: batch[1], batch[0], step)

        training = Training(seed=config.seed, epochs=10, batch_size=50)
        optimiser = task.optimiser(config.learning_rate)
        return fit(
            loss,
            params,
            (sample, frames),
            training,
            validate=lambda _: {},
            optimiser=optimiser,
            project=task.project,
            checkpoints=checkpoints,
            stage=stage,
        )

    params = with_readout("first-readout", params)
    trials = (budget(recipe) - 2 * share) // TRIAL_IMAGES
    batches, device = (drawn_batches(data.train.size, TRIAL_IMAGES, trials + 1, config.seed), camera.device("trial"))

    def judge(controls: np.ndarray, round_: int) -> float:
        batch = data.train.take(batches[round_])
        return float(
            task.judge(
                task.outputs(task.project(params | {"controls": controls}), device, batch.inputs), batch.targets
            )[0]
        )

    controls = search(judge, np.asarray(params["controls"]), trials, rng)
    return with_readout("last-readout", task.project(params | {"controls": controls})), None


def _finite_differences(judge: Callable, controls: np.ndarray, trials: int, rng: np.random.Generator) -> np.ndarray:
    """Each round nudges as many controls as it can afford, one at a time, and steps down their slopes."""
    controls, order = controls.copy(), rng.permutation(controls.size)
    for round_ in range(trials // POPULATION):
        cells = np.take(order, np.arange(POPULATION - 1) + round_ * (POPULATION - 1), mode="wrap")
        here = judge(controls, round_)
        nudged = (controls + 0.2 * (np.arange(controls.size) == cell).reshape(controls.shape) for cell in cells)
        slope = np.array([judge(trial, round_) - here for trial in nudged]) / 0.2
        controls.flat[cells] = np.clip(controls.flat[cells] - 0.2 * slope / (np.abs(slope).mean() + 1e-12), 0, 1)
    return controls


def _genetic(judge: Callable, controls: np.ndarray, trials: int, rng: np.random.Generator) -> np.ndarray:
    """The better half survives, and breeds by uniform crossover and Gaussian mutation."""
    half, best = POPULATION // 2, controls
    population = controls + 0.05 * rng.normal(size=(POPULATION, *controls.shape))
    for generation in range(trials // POPULATION):
        parents = population[np.argsort([judge(member, generation) for member in population])[:half]]
        children = np.where(rng.random(parents.shape) < 0.5, parents, parents[rng.permutation(half)])
        best, population = (
            parents[0],
            np.clip(np.concatenate([parents, children + 0.05 * rng.normal(size=children.shape)]), 0, 1),
        )
    return best


METHODS: dict[str, Callable[..., Trained]] = {
    "ideal": ideal,
    "calibrated": calibrated,
    "physics-aware": physics_aware,
    "finite-difference": partial(_searched, _finite_differences),
    "genetic": partial(_searched, _genetic),
}
