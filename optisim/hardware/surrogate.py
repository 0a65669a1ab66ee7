"""What functional learning asks of a surrogate."""

from abc import ABC, abstractmethod

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from optisim.hardware.camera import Camera
from optisim.hardware.record import Capture
from optisim.physics.numerics import matmul


class Surrogate(ABC):
    """A model `g(z)(inputs, controls)` of the hardware. `z` is fitted, and `tables` are its constants.

    A run saves both, so all that `start` finds belongs in them, as arrays in dicts, lists and tuples.

    Attributes:
      caution: the noise that is added while the controls train, in units of its mean absolute error. For Gaussian
        errors, 1.25 of these is one standard deviation.
      captures: how many frames a run takes by default, for each pass through the device.
      own_captures: how many of them `start` takes.
      frames_per_setting: the usual number of inputs at each setting of the controls.
      warm_up_share: the share of the probes and of the fit that comes before the controls train.
      any_brightness: whether frames are in proportion to a lamp's light, whose slow changes the fit then ignores.
    """

    learning_rate = 0.03
    caution = 1.25
    captures = 4096
    own_captures = 0
    frames_per_setting = 16
    warm_up_share = 1 / 8
    any_brightness = False

    @abstractmethod
    def start(self, key: PRNGKeyArray, camera: Camera, captures: list[Capture]) -> tuple[PyTree, PyTree]:
        """The first `z` and the tables, from the warm-up captures and any further ones that it takes."""

    def resume(self, z: PyTree, tables: PyTree, camera: Camera) -> tuple[PyTree, PyTree]:
        """The same from those that an earlier run saved."""
        return z, tables

    def plan(self, tables: PyTree) -> PyTree:
        """The tables that the methods below get: the saved ones, with any that can be computed again."""
        return tables

    @abstractmethod
    def __call__(self, z: PyTree, tables: PyTree, inputs: Array, controls: Array) -> Array: ...

    def sampled(self, key: PRNGKeyArray, z: PyTree, tables: PyTree, inputs: Array, controls: Array) -> Array:
        """A cheaper random estimate of the frames, through which the controls train."""
        return self(z, tables, inputs, controls)

    def dithered(self, rng: np.random.Generator, controls: np.ndarray, size: float) -> np.ndarray:
        """The controls with Gaussian dither, since captures at one setting say almost nothing about the gradient."""
        return controls + size * rng.normal(size=controls.shape)

    def exploring(self, rng: np.random.Generator, controls: np.ndarray, size: float) -> np.ndarray:
        """The same for the warm-up."""
        return self.dithered(rng, controls, size)

    def probes(self, rng: np.random.Generator, inputs: np.ndarray) -> np.ndarray:
        """Inputs to probe with: half are typical, and half have 2% of their pixels lit."""
        half = len(inputs) // 2
        sparse = (rng.random(inputs[:half].shape) < 0.02) * rng.uniform(0.6, 1, inputs[:half].shape)
        return np.concatenate([sparse, inputs[half:]])

    def penalty(self, z: PyTree) -> Array:
        """A prior on `z`, added to the fitting loss."""
        return jnp.zeros(())


def half_random_pixels(rng: np.random.Generator, inputs: np.ndarray) -> np.ndarray:
    """The inputs, with the first half replaced by images in which a random 30% of the pixels are lit."""
    half = len(inputs) // 2
    return np.concatenate([rng.random(inputs[:half].shape) < 0.3, inputs[half:]])


def block_dither(rng: np.random.Generator, controls: np.ndarray, size: float) -> np.ndarray:
    """Gaussian dither on (panels, rows, columns), in blocks of 1, 2 or 4 cells that show even when misaligned."""
    block, side = rng.choice([1, 2, 4]), controls.shape[1]
    noise = rng.normal(size=(len(controls), side // block + 2, side // block + 2, *controls.shape[3:]))
    rows, columns = ((np.arange(side) + rng.integers(block)) // block for _ in range(2))
    return controls + size * noise[:, rows][:, :, columns]


def piecewise_linear(value: Array, knots: Array) -> Array:
    """The curve through evenly spaced knots over [0, 1]."""
    at = jnp.clip(value, 0, 1)[..., None] * (len(knots) - 1)
    return matmul(jnp.maximum(0, 1 - jnp.abs(at - np.arange(len(knots)))), knots)


def cubic_weights(at: Array, position: np.ndarray) -> Array:
    """Keys's cubic interpolation between unit steps, which blurs less than linear. Edge values continue outwards."""
    d = jnp.abs(jnp.clip(at, position[0], position[-1])[..., None] - position)
    weights = jnp.where(d < 1, (1.5 * d - 2.5) * d**2 + 1, jnp.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0))
    return weights / weights.sum(axis=-1, keepdims=True)


def sensor_frames(z: PyTree, tables: PyTree, signal: Array, black: Array) -> Array:
    """A camera's gamma, black level and saturation, for a signal and a black level in units of the tables' peak."""
    # signal^gamma, but linear near zero, and unchanged when the correction is zero.
    bent = signal * jnp.exp(0.3 * z["camera_gamma"] * jnp.log(jnp.abs(signal) + 0.01 * jnp.exp(z["camera_toe"])))
    frames = (bent + black) * tables["peak"]
    # Leaky saturation: a small gradient remains, so that a prediction above the ceiling can be corrected.
    return jnp.minimum(frames, tables["ceiling"] + 0.02 * (frames - tables["ceiling"]))


def ceiling_of(frames: np.ndarray) -> np.float32:
    """Where a camera saturates: at its frames' peak if that recurs, and otherwise at full scale."""
    peak = frames.max()
    return np.float32(peak if np.sum(frames == peak) > max(2, 1e-4 * frames.size) else 1 if peak <= 1 else 1e3 * peak)
