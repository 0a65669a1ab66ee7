"""Functional learning (Huo et al., 2023): train hardware that can only be captured.

Each epoch captures some settings near the present controls, fits a surrogate's coefficients z to every
capture so far, and then trains the network's parameters p through the frozen surrogate.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from optisim import devices
from optisim.console import progress_bar
from optisim.data import Dataset, Split
from optisim.hardware.camera import Camera, Capture
from optisim.layers.device import Device
from optisim.learning.loop import Loss, Optimisation, State, Step, Training, report_epoch, shuffled_batches
from optisim.learning.objectives import dimness
from optisim.learning.surrogates import Surrogate
from optisim.runs.checkpoint import Checkpoints
from optisim.settings import setting

WARM_UP_EPOCHS = 2
EXPOSURE_FRAMES = 14
TYPICAL_IMAGES = 256


@dataclass(frozen=True, kw_only=True)
class FunctionalTraining(Training):
    HARDWARE_ONLY = (
        "settings_per_epoch",
        "frames_per_setting",
        "validation_frames",
        "dither",
        "surrogate_steps",
        "control_steps",
    )

    settings_per_epoch: int = setting(
        16, "hardware: dithered settings captured for each layer", at_least=1, at_most=10_000
    )
    frames_per_setting: int = setting(64, "hardware: inputs captured at each setting", at_least=2, at_most=10_000)
    validation_frames: int = setting(120, "hardware: validation images captured each epoch", at_least=2)
    dither: float = setting(0.1, "hardware: spread of the probing controls; three times this at first", above=0)
    surrogate_steps: int = setting(80, "hardware: z-steps in an epoch", at_least=1, at_most=10_000)
    control_steps: int = setting(96, "hardware: p-steps in an epoch", at_least=1, at_most=100_000)

    def capture_budget(self, layers: int) -> int:
        """The frames that functional learning takes before any fine-tuning."""
        probing = (WARM_UP_EPOCHS + self.epochs) * self.settings_per_epoch * self.frames_per_setting
        return EXPOSURE_FRAMES + 2 + layers * (probing + self.epochs * self.validation_frames)


class Network(Protocol):
    """A network that sends its light through whatever device it is given."""

    def outputs(self, params: PyTree, device: Device, images: Any) -> Array: ...

    def loss(self, params: PyTree, device: Device, batch: Split, step: Step) -> tuple[Array, Array]: ...

    def optimiser(self, learning_rate: float) -> optax.GradientTransformation: ...

    def project(self, params: PyTree) -> PyTree: ...

    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]: ...


class Fitted(NamedTuple):
    """A surrogate's state: what a jitted function needs to stand in for the hardware."""

    z: PyTree
    tables: PyTree
    noise: Array  # the fit's error at a pixel is about noise · √level
    floor: Array  # the mean level of each layer's frames below which training is penalised


def traced(network: Network, params: PyTree, device: Device, images: Any, **options: Any) -> list[Capture]:
    """What each layer shows, sets and sees."""
    layers: list[Capture] = []

    def recording(inputs: Array, controls: Array) -> Array:
        layers.append(Capture(inputs, controls, device(inputs, controls)))
        return layers[-1].frames

    network.outputs(params, recording, images, **options)
    return layers


def fit_error(predicted: Array, frames: Array) -> Array:
    """The mean absolute error, relative to each frame's level so that dim probes count too."""
    level = jnp.abs(frames).mean(axis=tuple(range(1, frames.ndim)), keepdims=True)
    return jnp.mean(jnp.abs(predicted - frames) / (level + 0.3 * level.mean() + 1e-9)) * 1.3


@dataclass
class NoisyDevice:
    """A surrogate with errors as large as its own, so that training does not lean on what it cannot know."""

    surrogate: Device
    noise: Array
    key: PRNGKeyArray
    levels: list[Array] = field(default_factory=list)

    def __call__(self, inputs: Array, controls: Array) -> Array:
        frames = self.surrogate(inputs, controls)
        self.levels.append(frames.mean())
        # Uniform noise of unit variance is far cheaper to draw than Gaussian, and the sums cannot tell.
        words = jax.random.bits(jax.random.fold_in(self.key, len(self.levels)), (-(-frames.size // 4),), jnp.uint32)
        noise = jax.lax.bitcast_convert_type(words, jnp.int8).ravel()[: frames.size].reshape(frames.shape)
        return frames + self.noise * jnp.sqrt(jnp.abs(frames) + 1e-4) * (noise + 0.5) / 73.9


class FunctionalLearner:
    """The alternating z- and p-steps, for any network and surrogate."""

    def __init__(
        self,
        network: Network,
        surrogate: Surrogate,
        camera: Camera,
        training: FunctionalTraining,
        keep_light: float = 0.0,
    ) -> None:
        self.keep_light = keep_light
        self.network, self.surrogate, self.camera, self.training = network, surrogate, camera, training
        z_steps = (WARM_UP_EPOCHS + training.epochs) * training.surrogate_steps
        self.z_steps = Optimisation(
            self._z_loss, optax.flatten(optax.adam(surrogate.learning_rate, b2=0.99)), int(1.05 * z_steps)
        )
        p_steps, cosine = training.epochs * training.control_steps, training.schedule == "cosine"
        p_loss = self.through_surrogate(network.loss)
        self.p_steps = Optimisation(p_loss, network.optimiser(training.learning_rate), p_steps, cosine, network.project)
        self.predict = jax.jit(surrogate)

    def through_surrogate(self, loss: Callable[[PyTree, Device, Split, Step], tuple[Array, Array]]) -> Loss:
        """A network's loss as the loop wants it, with a `Fitted` surrogate for its tables."""

        def surrogate_loss(params: PyTree, fitted: Fitted, batch: Split, step: Step) -> tuple[Array, Array]:
            device = NoisyDevice(self.device(fitted), fitted.noise, jax.random.fold_in(step.key, 1))
            value, accuracy = loss(params, device, batch, step)
            levels = jnp.stack(device.levels)
            return value + dimness(levels, fitted.floor[-len(levels) :]).sum(), accuracy

        return surrogate_loss

    def device(self, fitted: Fitted) -> Device:
        return partial(self.surrogate, fitted.z, fitted.tables)

    def _z_loss(self, z: PyTree, tables: PyTree, batch: Capture, step: Step) -> tuple[Array, Array]:
        inputs, controls, frames = (part[0] for part in batch)
        error = fit_error(self.surrogate(z, tables, inputs, controls), frames)
        return error + self.surrogate.penalty(z), error

    def _probe(self, epoch: int, layers: list[Capture]) -> list[Capture]:
        """Capture dithered settings of every layer. Epochs count from the first warm-up."""
        training, rng = self.training, np.random.default_rng([self.training.seed, epoch])
        late = max(0, epoch - WARM_UP_EPOCHS) / training.epochs
        size = training.dither * max(1, 3 - 4 * late)
        captures = []
        for i in range(training.settings_per_epoch * len(layers)):
            typical, controls, _ = layers[i % len(layers)]
            inputs = self.surrogate.probes(
                rng, np.asarray(typical)[rng.choice(len(typical), training.frames_per_setting)]
            )
            dithered = self.surrogate.dithered(rng, np.asarray(controls), size)
            captures.append(self.camera.capture(f"probe-{epoch:03d}-{i:03d}", inputs, dithered))
        return captures

    def _fit_surrogate(self, state: State, tables: PyTree, replay: list[Capture], epoch: int) -> tuple[State, float]:
        rng = np.random.default_rng([self.training.seed, epoch, 1])
        # Recent settings are drawn more often, since they lie nearer the present controls.
        order = (len(replay) * np.sqrt(rng.random((self.training.surrogate_steps, 1)))).astype(np.int32)
        # Only what this epoch draws is stacked, so the shapes never change and the step compiles once.
        drawn = Capture(*map(np.stack, zip(*(replay[i] for i in order[:, 0]), strict=True)))
        steps = np.arange(len(order), dtype=np.int32)[:, None]
        state, _, error = self.z_steps.run(state, tables, jax.device_put(drawn), steps, jax.random.key(0))
        return state, error

    def _fitted(self, z: PyTree, tables: PyTree, recent: list[Capture], floor: Array) -> Fitted:
        residual = np.stack([self.predict(z, tables, c.inputs, c.controls) - c.frames for c in recent])
        level = np.mean([np.abs(capture.frames).mean() for capture in recent])
        noise = self.surrogate.caution * np.abs(residual).mean() / np.sqrt(level)
        return Fitted(z, tables, jnp.asarray(noise, float), floor)

    def train(
        self, params: PyTree, nominal: Device | None, data: Dataset, checkpoints: Checkpoints
    ) -> tuple[PyTree, Fitted]:
        """`nominal` is the ideal device. It supplies typical inputs for the first probes of deeper layers, and the
        starting light level. One layer can do without it, and then has no floor under its light.
        """
        training, camera, key = self.training, self.camera, jax.random.key(self.training.seed)

        def typical(epoch: int) -> np.ndarray:
            return data.train.inputs[
                np.random.default_rng([training.seed, epoch, 2]).choice(data.train.size, TYPICAL_IMAGES)
            ]

        blank = lambda inputs, _: jnp.zeros((len(inputs), *camera.hardware.output_shape))  # noqa: E731
        layers = traced(self.network, params, nominal or blank, typical(0))
        camera.check_exposure(np.asarray(layers[0].inputs[:EXPOSURE_FRAMES]), layers[0].controls)
        replay = [capture for epoch in range(WARM_UP_EPOCHS) for capture in self._probe(epoch, layers)]
        per_epoch = len(replay) // WARM_UP_EPOCHS
        z, tables = self.surrogate.start(key, camera, replay)
        floor = jnp.zeros(len(layers))
        if nominal:
            gain = np.mean([c.frames.mean() for c in replay[:8]]) / np.mean(
                [nominal(*c[:2]).mean() for c in replay[:8]]
            )
            floor = self.keep_light * gain * jnp.stack([layer.frames.mean() for layer in layers])
        (z_state, p_state), history = checkpoints.restore(
            "functional", (self.z_steps.start(z), self.p_steps.start(params))
        )
        for epoch in range(WARM_UP_EPOCHS, WARM_UP_EPOCHS + len(history)):
            replay += [camera.recall(f"probe-{epoch:03d}-{i:03d}") for i in range(per_epoch)]
        if not history:
            for epoch in range(WARM_UP_EPOCHS):
                z_state, _ = self._fit_surrogate(z_state, tables, replay, epoch)
        fitted = self._fitted(z_state.params, tables, replay[-len(layers) :], floor)
        examples = devices.placed(data.train)

        with progress_bar("functional", self.p_steps.total_steps, len(history) * training.control_steps) as advance:
            for epoch in range(WARM_UP_EPOCHS + len(history), WARM_UP_EPOCHS + training.epochs):
                replay += self._probe(
                    epoch, traced(self.network, p_state.params, partial(self.predict, fitted.z, tables), typical(epoch))
                )
                z_state, error = self._fit_surrogate(z_state, tables, replay, epoch)
                fitted = self._fitted(z_state.params, tables, replay[-len(layers) :], floor)
                batches = drawn_batches(
                    data.train.size, training.batch_size, training.control_steps, training.seed, epoch
                )
                p_state, loss, accuracy = self.p_steps.run(p_state, fitted, examples, batches, key, advance)
                p_state = p_state.scheduled(training, history, accuracy)
                entry = {"loss": loss, "train_accuracy": accuracy, "fit_error": error}
                device = camera.device(f"validation-{epoch:03d}")
                entry |= validate_on(device, self.network, p_state.params, data.validation, training.validation_frames)
                history = [*history, entry | {"captures": camera.frames_taken()}]
                checkpoints.save("functional", (z_state, p_state), history)
                report_epoch("functional", history, training.epochs)
        return p_state.params, fitted


def validate_on(device: Device, network: Network, params: PyTree, validation: Split, frames: int) -> dict[str, float]:
    """Measure the network on the same few validation images each time, since each costs a capture."""
    sample = validation.take(np.random.default_rng(0).permutation(validation.size)[:frames])
    outputs = np.asarray(network.outputs(params, device, sample.inputs))
    return {f"validation_{name}": value for name, value in network.measure(outputs, sample.targets).items()}


def drawn_batches(size: int, batch_size: int, steps: int, *seed: int) -> np.ndarray:
    """A fixed number of batches, from as many shuffled passes as that takes."""
    batch_size = min(batch_size, size)
    passes = [shuffled_batches(size, batch_size, *seed, i) for i in range(-(-steps // (size // batch_size)))]
    return np.concatenate(passes)[:steps]


def gradient_cosine(a: Any, b: Any) -> float:
    return float(np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b)))
