"""Baselines for training on hardware, each allowed as many captures as functional learning takes.

Each returns the trained parameters, and its model of the hardware if it has one. They are
deterministic, so a resumed one replays its stored captures.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optisim.console import progress_bar
from optisim.errors import OptisimError
from optisim.hardware.surrogate import piecewise_linear
from optisim.layers.conditions import StandIn
from optisim.learning.batches import drawn_batches
from optisim.learning.functional import EXPOSURE_FRAMES, capture_budget
from optisim.learning.loop import Optimisation, Step
from optisim.learning.objective import Constants, objective
from optisim.learning.trainer import Trainer
from optisim.physics.numerics import matmul, straight_through
from optisim.systems.lightfield.stages import OPTICS, ideal_light, ideal_optics, problem_through

Baseline = tuple[PyTree, StandIn | None]
TRIAL_IMAGES = 32  # for each evaluation of the loss by finite differences or the genetic algorithm
POPULATION = 16
LOOKUP_LEVELS = 9


def budget(config: Any) -> int:
    """The frames left after the exposure check, the closing validation and the example picture."""
    return capture_budget(config, config.layers) - EXPOSURE_FRAMES - 2 - config.layers * (config.validation_frames + 1)


def ideal(trainer: Trainer, start: PyTree) -> Baseline:
    """Train on the ideal model, then deploy."""
    return problem_through(trainer, start).solve(trainer.checkpoints), ideal_optics(trainer.network)


def calibration_regions(config: Any, neurons: int) -> int:
    """The side of the largest square grid of source regions that the capture budget can calibrate."""
    side, fixed = config.image_side, config.image_side**2 + 2 * LOOKUP_LEVELS
    if budget(config) < fixed + neurons + 1:
        raise OptisimError(
            f"calibration needs {fixed + neurons + 1:,} captures and may take {budget(config):,}: raise epochs"
        )
    return min(side, math.isqrt((budget(config) - fixed) // (neurons + 1)))


def calibrated(trainer: Trainer, start: PyTree) -> Baseline:
    """The paper's forward model: each source's point-spread function, less a linear term for each neuron.

    A frame for every source and neuron would be millions, so sources share a neuron's shadow by regions.
    """
    camera, config = trainer.cameras[OPTICS], trainer.network.config
    side, clear = config.image_side, np.ones(camera.hardware.control_shape, np.float32)
    regions = calibration_regions(config, clear.size)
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
    in_series = config.option("panels") or 3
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
    stand_ins = (lambda tables, *_: {OPTICS: partial(model, tables)}), tables
    return problem_through(trainer, start, stand_ins).solve(trainer.checkpoints), partial(jax.jit(model), tables)


def physics_aware(trainer: Trainer, start: PyTree) -> Baseline:
    """Physics-aware training: the hardware's frames in the forward pass, and the ideal model's gradient backward."""
    network, data = trainer.network, trainer.data
    config: Any = network.config
    size = min(config.frames_per_setting, data.train.size)
    batches = drawn_batches(data.train.size, size, max(1, budget(config) // (size * config.layers)), config.seed)

    def stand_ins(tables: PyTree, batch: Any, step: Step) -> dict[str, StandIn]:
        captured = iter(batch[1])

        def device(inputs: Array, controls: Array) -> Array:
            modelled, frames = ideal_light(network, tables, inputs, controls), next(captured)
            modelled *= jax.lax.stop_gradient(frames.mean() / (modelled.mean() + 1e-12))
            return straight_through(modelled, frames)

        return {OPTICS: device}

    optimiser, constants = (
        trainer.optimiser(config.learning_rate),
        Constants.of(network, start, stand_ins=network.tables[OPTICS]),
    )
    optimisation = Optimisation(objective(network, stand_ins), optimiser, len(batches), project=trainer.constrain)
    state, whole = optimisation.start(start), np.arange(size, dtype=np.int32)[None]
    with progress_bar("physics-aware", len(batches)) as advance:
        for i, index in enumerate(batches):
            batch, hardware = data.train.take(index), {OPTICS: trainer.cameras[OPTICS].stand_in(f"step-{i:05d}")}
            frames = [call.frames for call in network.calls(state.params, batch.inputs, hardware)]
            state, *_ = optimisation.run(state, constants, (batch, frames), whole, jax.random.key(0), advance)
    return state.params, None


# (judge(name, controls, images) -> loss, the starting controls, how many trials, rng) -> controls
Search = Callable[[Callable[[np.ndarray, int], float], np.ndarray, int, np.random.Generator], np.ndarray]


def _searched(search: Search, trainer: Trainer, params: PyTree) -> Baseline:
    """Search the controls without gradients. The readout is electronic, so it trains on frames before and after."""
    network, config, data, camera = trainer.network, trainer.network.config, trainer.data, trainer.cameras[OPTICS]
    rng, share = np.random.default_rng(config.seed), min(budget(config) // 5, data.train.size)

    def with_readout(stage: str, params: PyTree) -> PyTree:
        sample = data.train.take(rng.permutation(data.train.size)[:share])
        frames = network.calls(params, sample.inputs, {OPTICS: camera.stand_in(stage)})[0].frames
        return trainer.solve(
            params,
            stand_ins=(lambda _, batch, step: {OPTICS: lambda inputs, controls: batch[1]}, None),
            data=(sample, frames),
            changes={"epochs": 10, "batch_size": 50, "schedule": "cosine"},
            validate=lambda _: {},
            stage=stage,
        )

    params, trials = with_readout("first-readout", params), (budget(config) - 2 * share) // TRIAL_IMAGES
    batches = drawn_batches(data.train.size, TRIAL_IMAGES, trials + 1, config.seed)
    hardware = {OPTICS: camera.stand_in("trial")}

    def judge(controls: np.ndarray, round_: int) -> float:
        batch = data.train.take(batches[round_])
        outputs = network.through(hardware, trainer.constrain(params | {"controls": controls}), batch.inputs)
        return float(network.task.loss(config.loss_scale * outputs, batch.targets))

    controls = search(judge, np.asarray(params["controls"]), trials, rng)
    return with_readout("last-readout", trainer.constrain(params | {"controls": controls})), None


def _finite_differences(judge: Callable, controls: np.ndarray, trials: int, rng: np.random.Generator) -> np.ndarray:
    """Each round nudges as many controls as it can afford, one at a time, and steps down their gradient."""
    controls, order = controls.copy(), rng.permutation(controls.size)
    for round_ in range(trials // POPULATION):
        cells = np.take(order, np.arange(POPULATION - 1) + round_ * (POPULATION - 1), mode="wrap")
        here = judge(controls, round_)
        nudged = (controls + 0.2 * (np.arange(controls.size) == cell).reshape(controls.shape) for cell in cells)
        gradient = np.array([judge(trial, round_) - here for trial in nudged]) / 0.2
        controls.flat[cells] = np.clip(controls.flat[cells] - 0.2 * gradient / (np.abs(gradient).mean() + 1e-12), 0, 1)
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


METHODS: dict[str, Callable[..., Baseline]] = {
    "ideal": ideal,
    "calibrated": calibrated,
    "physics-aware": physics_aware,
    "finite-difference": partial(_searched, _finite_differences),
    "genetic": partial(_searched, _genetic),
}
