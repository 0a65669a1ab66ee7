"""Baselines for training on hardware, each allowed as many captures and steps as functional learning takes.

Each takes the trainer, the starting parameters and the frames that it may learn from. It returns the trained
parameters, and its model of the hardware if it has one. They are deterministic, so a resumed one replays its stored
captures. The rates and sizes of steps are the best of a few that were tried, on validation images.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from optisim.console import progress_bar
from optisim.data import Split
from optisim.hardware.surrogate import block_dither
from optisim.layers.conditions import StandIn
from optisim.learning.batches import drawn_batches
from optisim.learning.loop import Optimisation, Step
from optisim.learning.objective import Constants, objective
from optisim.learning.trainer import Trainer
from optisim.systems.lightfield.stages import OPTICS, ideal_light, ideal_optics, problem_through

Baseline = tuple[PyTree, StandIn | None]
TRIAL_IMAGES = 32  # for each step of physics-aware training, and each trial of a search
REPLAYED_IMAGES, PHYSICS_AWARE_RATE = 4096, 0.03
READOUT_SHARE, READOUT_RATE = 0.3, 1.0
POPULATION = 8
SPSA_DITHER, SPSA_RATE, DIFFERENCE_STEP, MUTATION = 0.1, 0.01, 0.05, 0.05


def ideal(trainer: Trainer, start: PyTree, frames: int) -> Baseline:
    """Train on the ideal model, then deploy."""
    return problem_through(trainer, start).solve(trainer.checkpoints), ideal_optics(trainer.network)


def physics_aware(trainer: Trainer, start: PyTree, frames: int) -> Baseline:
    """Physics-aware training (Wright et al., 2022): the hardware's frames forwards, the ideal model's gradient back.

    There are fewer captures than steps, so recent ones are used again: a frame is the ideal model's present one, plus
    what that model missed when it was captured.
    """
    network, data, tables = trainer.network, trainer.data, trainer.network.tables[OPTICS]
    config: Any = network.config
    size = min(config.frames_per_setting or TRIAL_IMAGES, data.train.size, frames // config.layers)
    rounds = drawn_batches(data.train.size, size, frames // (size * config.layers), config.seed)
    steps, model = -(-config.epochs * config.control_steps // len(rounds)), ideal_optics(network)

    def stand_ins(constants: PyTree, batch: Any, step: Step) -> dict[str, StandIn]:
        (tables, gain), missed = constants, iter(batch[1])
        return {OPTICS: lambda inputs, controls: gain * ideal_light(network, tables, inputs, controls) + next(missed)}

    optimiser = trainer.optimiser(PHYSICS_AWARE_RATE * config.learning_rate)
    loss, is_cosine = objective(network, stand_ins), config.schedule == "cosine"
    optimisation = Optimisation(loss, optimiser, steps * len(rounds), is_cosine, trainer.constrain)
    state, rng, kept = optimisation.start(start), np.random.default_rng(config.seed), min(REPLAYED_IMAGES, rounds.size)
    index, missed = np.zeros(kept, int), np.zeros((config.layers, kept, *network.optics[OPTICS].output_shape), "f4")
    with progress_bar("physics-aware", steps * len(rounds)) as advance:
        for i, new in enumerate(rounds):
            calls = network.calls(state.params, data.train.inputs[new], trainer.hardware(f"step-{i:05d}"))
            modelled = [np.asarray(model(call.inputs, call.controls)) for call in calls]
            if not i:
                gain = np.float32(np.mean(calls[0].frames) / modelled[0].mean())
                floor = config.keep_light * np.asarray(calls[-1].level)[None]
                constants = Constants.of(network, start, floor=floor, stand_ins=(tables, gain))
            places = (i * size + np.arange(size)) % kept
            index[places] = new
            missed[:, places] = [call.frames - gain * own for call, own in zip(calls, modelled, strict=True)]
            drawn = rng.integers(min(kept, (i + 1) * size), size=(steps, config.batch_size))
            examples = data.train.take(index[drawn.ravel()]), list(missed[:, drawn.ravel()])
            batches = np.arange(drawn.size, dtype=np.int32).reshape(drawn.shape)
            state, *_ = optimisation.run(
                state, constants, jax.device_put(examples), batches, jax.random.key(0), advance
            )
    return state.params, None


# (judge(controls, the number of a batch) -> loss, the starting controls, how many trials, rng) -> controls
Search = Callable[[Callable[[np.ndarray, int], float], np.ndarray, int, np.random.Generator], np.ndarray]


def _searched(search: Search, trainer: Trainer, params: PyTree, frames: int) -> Baseline:
    """Search the controls without gradients. The readout is electronic, so it trains on frames before and after."""
    network, data = trainer.network, trainer.data
    config: Any = network.config
    rng, share = np.random.default_rng(config.seed), min(int(READOUT_SHARE * frames), data.train.size)
    seen: list[tuple[Split, Array]] = []

    def with_readout(stage: str, params: PyTree) -> PyTree:
        sample = data.train.take(rng.permutation(data.train.size)[:share])
        seen.append((sample, network.calls(params, sample.inputs, trainer.hardware(stage))[0].frames))
        examples = jax.tree.map(lambda *arrays: np.concatenate(arrays), *seen)
        steps_per_epoch = max(1, share * len(seen) // config.batch_size)
        steps, rate = config.epochs * config.control_steps // 2, READOUT_RATE * config.learning_rate
        problem = trainer.problem(
            params,
            stand_ins=(lambda _, batch, step: {OPTICS: lambda inputs, controls: batch[1]}, None),
            data=examples,
            changes={"epochs": -(-steps // steps_per_epoch), "learning_rate": rate},
        )
        optimisation = problem.optimisation()
        batches = drawn_batches(problem.size, config.batch_size, optimisation.total_steps, config.seed)
        return optimisation.run(optimisation.start(params), problem.tables, examples, batches, problem.key)[0].params

    searching = frames - 2 * share
    even = max(1, searching // (POPULATION * math.ceil(searching / (POPULATION * TRIAL_IMAGES))))  # for whole rounds
    size = min(config.frames_per_setting or even, data.train.size)
    params, trials = with_readout("first-readout", params), searching // size
    batches, hardware = drawn_batches(data.train.size, size, trials + 1, config.seed), trainer.hardware("trial")

    def judge(controls: np.ndarray, round_: int) -> float:
        batch = data.train.take(batches[round_])
        outputs = network.through(hardware, trainer.constrain(params | {"controls": controls}), batch.inputs)
        return float(network.task.loss(config.loss_scale * outputs, batch.targets))

    controls = search(judge, np.asarray(params["controls"]), trials, rng)
    return with_readout("last-readout", trainer.constrain(params | {"controls": controls})), None


def _spsa(judge: Callable, controls: np.ndarray, trials: int, rng: np.random.Generator) -> np.ndarray:
    """Simultaneous perturbation (Spall, 1992): two trials move all controls at random, one way and the other."""
    adam = optax.adam(optax.cosine_decay_schedule(SPSA_RATE, max(1, trials // 2)))
    state, update = adam.init(controls), jax.jit(adam.update)
    for round_ in range(trials // 2):
        noise = block_dither(rng, 0 * controls[0], 1)[None] if controls.ndim == 4 else rng.normal(size=controls.shape)
        nudge = SPSA_DITHER * np.sign(noise)
        rise = judge(controls + nudge, round_) - judge(controls - nudge, round_)
        step, state = update(jnp.asarray(rise / (2 * nudge), controls.dtype), state)
        controls = np.clip(controls + np.asarray(step), 0, 1)
    return controls


def _finite_differences(judge: Callable, controls: np.ndarray, trials: int, rng: np.random.Generator) -> np.ndarray:
    """Each round nudges a few controls, one at a time, and steps down their gradient."""
    controls, order = controls.copy(), rng.permutation(controls.size)
    for round_ in range(trials // POPULATION):
        cells = np.take(order, np.arange(POPULATION - 1) + round_ * (POPULATION - 1), mode="wrap")
        here = judge(controls, round_)
        nudged = (controls + 0.2 * (np.arange(controls.size) == cell).reshape(controls.shape) for cell in cells)
        rise = np.array([judge(trial, round_) - here for trial in nudged])
        step = DIFFERENCE_STEP * rise / (np.abs(rise).mean() + 1e-12)
        controls.flat[cells] = np.clip(controls.flat[cells] - step, 0, 1)
    return controls


def _genetic(judge: Callable, controls: np.ndarray, trials: int, rng: np.random.Generator) -> np.ndarray:
    """The better half survives, and breeds by uniform crossover and Gaussian mutation."""
    half, best = POPULATION // 2, controls
    population = controls + MUTATION * rng.normal(size=(POPULATION, *controls.shape))
    for generation in range(trials // POPULATION):
        parents = population[np.argsort([judge(member, generation) for member in population])[:half]]
        children = np.where(rng.random(parents.shape) < 0.5, parents, parents[rng.permutation(half)])
        children += MUTATION * rng.normal(size=children.shape)
        best, population = parents[0], np.clip(np.concatenate([parents, children]), 0, 1)
    return best


METHODS: dict[str, Callable[[Trainer, PyTree, int], Baseline]] = {
    "ideal": ideal,
    "physics-aware": physics_aware,
    "spsa": partial(_searched, _spsa),
    "finite-difference": partial(_searched, _finite_differences),
    "genetic": partial(_searched, _genetic),
}
