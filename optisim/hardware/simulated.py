"""What the simulated rigs share: hidden optics behind `capture`, and a noisy sensor."""

import zlib
from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optisim.hardware.protocol import Shapes
from optisim.physics.numerics import rounded
from optisim.physics.photodetector import detect

BLOCK = 2**14


class SimulatedRig(ABC):
    """Hardware with faults drawn from `seed`. Learners may only `capture`; `expected` is for judging them."""

    faults: PyTree

    def __init__(self, shapes: Shapes, seed: int) -> None:
        self.input_shape, self.control_shape, self.output_shape = shapes
        self.seed = seed

    @abstractmethod
    def expected(self, faults: PyTree, inputs: Array, controls: Array) -> Array:
        """The frames without noise. Its gradient is the rig's true gradient, which no real rig offers."""

    @abstractmethod
    def add_noise(self, rng: np.random.Generator, frames: np.ndarray) -> np.ndarray: ...

    @cached_property
    def _expected(self) -> Any:
        return jax.jit(self.expected)

    def capture(self, inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
        # The inputs and controls seed the noise, so that a resumed run or a repeated evaluation gets the same frames.
        rng = np.random.default_rng([self.seed, zlib.crc32(inputs.tobytes()), zlib.crc32(controls.tobytes())])
        return self.add_noise(rng, np.asarray(self._expected(self.faults, inputs, controls)))


def in_steps(value: Array, bits: int) -> Array:
    """Quantise a value in [0, 1] to so many bits, with a straight-through estimator for its gradient."""
    return rounded(value, 1 / (2**bits - 1))


@partial(jax.jit, static_argnums=(2, 3, 4))
def _camera(key: Array, electrons: Array, full_well: float, read_noise: float, bits: int) -> Array:
    """A sensor with no black level: its codes run from 0 to the full well, as a driver's frames must."""
    reading = detect(key, electrons, read_noise_e=read_noise, full_well_e=full_well)
    return rounded(jnp.maximum(reading, 0), full_well / (2**bits - 1))


def sensed(rng: np.random.Generator, light: np.ndarray, full_well: float, read_noise: float, bits: int) -> np.ndarray:
    """Light in [0, 1] as a detector of this full well and read noise (in electrons) reports it."""
    sensor = float(full_well), float(read_noise), bits
    # Every call has one shape, so that it compiles once for a sensor.
    blocks = np.resize(np.maximum(light, 0) * full_well, (-(-light.size // BLOCK), BLOCK)).astype(np.float32)
    readings = [_camera(jax.random.key(rng.integers(2**31)), block, *sensor) for block in blocks]
    return np.concatenate(readings)[: light.size].reshape(light.shape) / np.float32(full_well)
