"""Functional learning (Huo et al., 2023): train a model whose optics can only be captured.

Each epoch captures frames at perturbed controls, fits a surrogate's coefficients z to every capture so
far, and then trains the model's parameters p through the frozen surrogate.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from optisim import devices
from optisim.console import progress_bar
from optisim.data import Dataset, Split
from optisim.hardware.camera import Camera, Capture
from optisim.hardware.surrogate import Surrogate
from optisim.layers.conditions import Call, StandIn
from optisim.learning.batches import drawn_batches
from optisim.learning.checkpoint import Checkpoints
from optisim.learning.config import HardwareConfig
from optisim.learning.drivers import surrogate_for
from optisim.learning.loop import Optimisation, State, Step, report_epoch
from optisim.learning.network import STATISTICS, Network
from optisim.learning.objective import Constants, objective

WARM_UP_EPOCHS = 2
EXPOSURE_FRAMES = 14
TYPICAL_IMAGES = 256


def capture_budget(config: HardwareConfig, passes: int) -> int:
    """How many frames functional learning captures from a device that the model calls `passes` times."""
    probing = (WARM_UP_EPOCHS + config.epochs) * config.settings_per_epoch * config.frames_per_setting
    return EXPOSURE_FRAMES + 2 + passes * (probing + config.epochs * config.validation_frames)


class Fitted(NamedTuple):
    """A surrogate's state: what a jitted function needs to stand in for the hardware."""

    z: PyTree
    tables: PyTree
    noise: Array  # the fit's error at a pixel is about noise · √level


def fit_error(predicted: Array, frames: Array) -> Array:
    """The mean absolute error, relative to each frame's level so that dim probes count too."""
    level = jnp.abs(frames).mean(axis=tuple(range(1, frames.ndim)), keepdims=True)
    return jnp.mean(jnp.abs(predicted - frames) / (level + 0.3 * level.mean() + 1e-9)) * 1.3


def with_own_errors(surrogate: Surrogate, fitted: Fitted, key: PRNGKeyArray) -> StandIn:
    """The surrogate plus noise as large as its fit error, so that training cannot exploit its inaccuracies."""
    passes = count(1)

    def noisy(inputs: Array, controls: Array) -> Array:
        frames = surrogate(fitted.z, fitted.tables, inputs, controls)
        # Uniform noise of unit variance is far cheaper to draw than Gaussian, and their sums are alike.
        words = jax.random.bits(jax.random.fold_in(key, next(passes)), (-(-frames.size // 4),), jnp.uint32)
        noise = jax.lax.bitcast_convert_type(words, jnp.int8).ravel()[: frames.size].reshape(frames.shape)
        return frames + fitted.noise * jnp.sqrt(jnp.abs(frames) + 1e-4) * (noise + 0.5) / 73.9

    return noisy


class SurrogateFit:
    """Probes one device, and fits its surrogate's coefficients z. The constructor takes the warm-up captures."""

    def __init__(self, surrogate: Surrogate, camera: Camera, config: HardwareConfig, passes: list[Call]) -> None:
        self.surrogate, self.camera, self.config, self.passes = surrogate, camera, config, len(passes)
        self.predict, self.replay = jax.jit(surrogate), list[Capture]()
        steps = int(1.05 * (WARM_UP_EPOCHS + config.epochs) * config.surrogate_steps)
        self.steps = Optimisation(self._loss, optax.flatten(optax.adam(surrogate.learning_rate, b2=0.99)), steps)
        camera.check_exposure(np.asarray(passes[0].inputs[:EXPOSURE_FRAMES]), passes[0].controls)
        for epoch in range(WARM_UP_EPOCHS):
            self.probe(epoch, passes)
        self.start, self.tables = surrogate.start(jax.random.key(config.seed), camera, self.replay)

    def _loss(self, z: PyTree, tables: PyTree, batch: Capture, step: Step) -> tuple[Array, Array]:
        inputs, controls, frames = (part[0] for part in batch)
        error = fit_error(self.surrogate(z, tables, inputs, controls), frames)
        return error + self.surrogate.penalty(z), error

    def _names(self, epoch: int) -> list[str]:
        return [f"probe-{epoch:03d}-{i:03d}" for i in range(self.config.settings_per_epoch * self.passes)]

    def probe(self, epoch: int, passes: list[Call]) -> None:
        """Capture frames at randomly perturbed controls, for every pass. Epochs count from the first warm-up."""
        config, rng = self.config, np.random.default_rng([self.config.seed, epoch])
        size = config.dither * max(1, 3 - 4 * max(0, epoch - WARM_UP_EPOCHS) / config.epochs)
        for i, name in enumerate(self._names(epoch)):
            typical, controls = map(np.asarray, passes[i % len(passes)][1:3])
            inputs = self.surrogate.probes(rng, typical[rng.choice(len(typical), config.frames_per_setting)])
            self.replay.append(self.camera.capture(name, inputs, self.surrogate.dithered(rng, controls, size)))

    def recall(self, epoch: int) -> None:
        """Read back what `probe` captured in an earlier attempt."""
        self.replay += map(self.camera.recall, self._names(epoch))

    def fit(self, state: State, epoch: int) -> tuple[State, float]:
        """One epoch of gradient steps on z. Returns the state and the mean fit error."""
        rng = np.random.default_rng([self.config.seed, epoch, 1])
        # Recent settings are drawn more often, since they lie nearer the present controls.
        order = (len(self.replay) * np.sqrt(rng.random(self.config.surrogate_steps))).astype(np.int32)
        # Only what this epoch draws is stacked, so the shapes never change and the step compiles once.
        drawn = jax.device_put(Capture(*map(np.stack, zip(*(self.replay[i] for i in order), strict=True))))
        steps = np.arange(len(order), dtype=np.int32)[:, None]
        state, _, error = self.steps.run(state, self.tables, drawn, steps, jax.random.key(0))
        return state, error

    def fitted(self, z: PyTree) -> Fitted:
        recent = self.replay[-self.passes :]
        residual = np.stack([self.predict(z, self.tables, c.inputs, c.controls) - c.frames for c in recent])
        level = np.mean([np.abs(capture.frames).mean() for capture in recent])
        noise = self.surrogate.caution * np.abs(residual).mean() / np.sqrt(level)
        return Fitted(z, self.tables, jnp.asarray(noise, float))


class Learnt(NamedTuple):
    """The result of functional learning: the model's parameters and the fitted surrogates."""

    params: PyTree
    constants: Constants  # with each surrogate's `Fitted`, by its optics' label
    fits: Mapping[str, SurrogateFit]

    def surrogates(self) -> dict[str, StandIn]:
        """The fitted surrogates, compiled and without noise."""
        return {label: partial(fit.predict, *self.constants.stand_ins[label][:2]) for label, fit in self.fits.items()}

    def noisy_surrogates(self, fitted: Mapping[str, Fitted], batch: Any, step: Step) -> dict[str, StandIn]:
        """The stand-ins of a training step."""
        return {
            label: with_own_errors(fit.surrogate, fitted[label], jax.random.fold_in(step.key, number))
            for number, (label, fit) in enumerate(self.fits.items(), 1)
        }


def learn_functionally(
    network: Network,
    params: PyTree,
    data: Dataset,
    cameras: Mapping[str, Camera],
    checkpoints: Checkpoints,
    optimiser: optax.GradientTransformation,
    constrain: Callable[[PyTree], PyTree],
) -> Learnt:
    """Train `params`, with a camera on each of the optics that are hardware. The others stay simulated."""
    config: Any = network.config

    def passes(params: PyTree, epoch: int, stand_ins: Mapping[str, StandIn]) -> list[Call]:
        typical = np.random.default_rng([config.seed, epoch, 2]).choice(data.train.size, TYPICAL_IMAGES)
        return network.calls(params, data.train.inputs[typical], stand_ins)

    def own(calls: list[Call], label: str) -> list[Call]:
        return [call for call in calls if call.optics == label]

    ideal = passes(params, 0, {})
    fits = {
        label: SurrogateFit(surrogate_for(network, label, params), camera, config, own(ideal, label))
        for label, camera in cameras.items()
    }
    floor = None
    if keep_light := config.option("keep_light"):
        gains = {label: _camera_gain(network, label, params, fit.replay[:8]) for label, fit in fits.items()}
        floor = keep_light * jnp.stack([gains.get(call.optics, 1) * call.level for call in ideal])
    (trained, others), constants = network.split(params), Constants.of(network, params, floor=floor)

    def learnt(z_states: list[State], state: State) -> Learnt:
        fitted = {label: fit.fitted(z.params) for (label, fit), z in zip(fits.items(), z_states, strict=True)}
        statistics = {STATISTICS: state.statistics} if state.statistics else {}
        return Learnt(state.params | others | statistics, constants._replace(stand_ins=fitted), fits)

    loss = objective(network, Learnt(None, constants, fits).noisy_surrogates)
    total = config.epochs * config.control_steps
    p_steps = Optimisation(loss, optimiser, total, config.schedule == "cosine", constrain)
    start = [fit.steps.start(fit.start) for fit in fits.values()], p_steps.start(trained, others.get(STATISTICS))
    (z_states, state), history = checkpoints.restore("functional", start)
    for epoch in range(WARM_UP_EPOCHS, WARM_UP_EPOCHS + len(history)):
        for fit in fits.values():
            fit.recall(epoch)
    for epoch in () if history else range(WARM_UP_EPOCHS):
        z_states = [fit.fit(z, epoch)[0] for fit, z in zip(fits.values(), z_states, strict=True)]
    so_far, examples, key = learnt(z_states, state), devices.placed(data.train), jax.random.key(config.seed)

    with progress_bar("functional", total, len(history) * config.control_steps) as advance:
        for epoch in range(WARM_UP_EPOCHS + len(history), WARM_UP_EPOCHS + config.epochs):
            calls = passes(so_far.params, epoch, so_far.surrogates())
            for label, fit in fits.items():
                fit.probe(epoch, own(calls, label))
            refitted = [fit.fit(z, epoch) for fit, z in zip(fits.values(), z_states, strict=True)]
            z_states, errors = map(list, zip(*refitted, strict=True))
            batches = drawn_batches(data.train.size, config.batch_size, config.control_steps, config.seed, epoch)
            state, *ended = p_steps.run(state, learnt(z_states, state).constants, examples, batches, key, advance)
            so_far = learnt(z_states, state)
            measured = validate_on(cameras, f"validation-{epoch:03d}", network, so_far.params, data.validation)
            measured = {"fit_error": max(errors), **measured, "captures": frames_taken(cameras)}
            state, history = state.after_epoch(config, history, *ended, **measured)
            checkpoints.save("functional", (z_states, state), history)
            report_epoch("functional", history, config.epochs)
    return so_far


def _camera_gain(network: Network, label: str, params: PyTree, captures: list[Capture]) -> float:
    """The camera's level for a unit of the ideal optics' light."""
    ideal = jax.jit(lambda *arrays: network.apply_optics(label, *arrays[:2], "light", *arrays[2:]).mean())
    levels = [ideal(network.own(label, params), network.tables[label], *capture[:2]) for capture in captures]
    return float(np.mean([capture.frames.mean() for capture in captures]) / np.mean(levels))


def frames_taken(cameras: Mapping[str, Camera]) -> int:
    """The frames captured so far by all cameras."""
    return sum(camera.frames_taken() for camera in cameras.values())


def validate_on(
    cameras: Mapping[str, Camera], name: str, network: Network, params: PyTree, validation: Split
) -> dict[str, float]:
    """Measure on the hardware, with the same few validation images each time, since each costs a capture."""
    order = np.random.default_rng(0).permutation(validation.size)
    sample = validation.take(order[: network.config.option("validation_frames")])
    return network.measure(network.captured(cameras, name, params, sample.inputs), sample.targets, "validation_")
