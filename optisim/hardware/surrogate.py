"""What functional learning asks of a surrogate."""

from abc import ABC, abstractmethod

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from optisim.hardware.camera import Camera, Capture
from optisim.physics.numerics import matmul


class Surrogate(ABC):
    """A model `g(z)(inputs, controls)` of the hardware. `z` is fitted; `tables` are its constants."""

    learning_rate = 0.03
    # The noise added while the controls train on the surrogate, in units of its mean absolute error.
    # For Gaussian errors, 1.25 of these is one standard deviation.
    caution = 1.25

    @abstractmethod
    def start(self, key: PRNGKeyArray, camera: Camera, captures: list[Capture]) -> tuple[PyTree, PyTree]:
        """The first `z` and the tables, from the warm-up captures and any further ones that it takes."""

    @abstractmethod
    def __call__(self, z: PyTree, tables: PyTree, inputs: Array, controls: Array) -> Array: ...

    def dithered(self, rng: np.random.Generator, controls: np.ndarray, size: float) -> np.ndarray:
        """The controls with Gaussian dither, since captures at one setting say almost nothing about the gradient."""
        return controls + size * rng.normal(size=controls.shape)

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
