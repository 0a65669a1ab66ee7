"""What the simulated rigs share: hidden optics behind `capture`, and a noisy sensor."""

import zlib
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from optisim.errors import OptisimError
from optisim.hardware.protocol import Shapes
from optisim.physics.numerics import rounded

MOST_PIXELS = 2**23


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

    def noiseless(self, inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
        return np.asarray(self._expected(self.faults, inputs, controls))

    def capture(self, inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
        return self.add_noise(rng_for(self.seed, inputs, controls), self.noiseless(inputs, controls))


def rng_for(seed: int, inputs: np.ndarray, controls: np.ndarray) -> np.random.Generator:
    """The request seeds the noise, so that a resumed run or a repeated evaluation gets the same frames."""
    return np.random.default_rng([seed, zlib.crc32(inputs.tobytes()), zlib.crc32(controls.tobytes())])


class CameraPose:
    """A simulated camera that takes in a little more than a field of (y, x) half-widths.

    It is turned, off centre, distorted and not quite of its stated scale. With an even seed it is mirrored too.
    """

    def __init__(self, reach_um: np.ndarray, pixel_um: float, seed: int, severity: float) -> None:
        rng, self.pixel_um, self.reach_um = np.random.default_rng([seed, 1]), pixel_um, float(reach_um.max())
        self.shape = tuple(np.ceil(2 * reach_um * (1 + 0.07 * severity) * [1, 1.2] / pixel_um).astype(int).tolist())
        if min(self.shape) < 8 or self.shape[0] * self.shape[1] > MOST_PIXELS:
            raise OptisimError(
                f"with camera_pixel_um {pixel_um:g}, the simulated camera would have {self.shape} pixels"
            )
        turn, scale = np.radians(severity) * rng.choice([-1, 1]), 1 + 0.02 * severity * rng.uniform(-1, 1)
        self.linear = scale * np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
        self.linear[1] *= 1 if seed % 2 else -1
        self.offset_um, self.distortion = 0.02 * severity * reach_um * rng.uniform(-1, 1, 2), 0.002 * severity

    def place_um(self, step: int = 1) -> np.ndarray:
        """The (y, x) that every `step`th pixel looks at, up to one step past the last."""
        rows, columns = (np.arange(0, count + step - 1, step) - (count - 1) / 2 for count in self.shape)
        on_sensor = self.pixel_um * np.stack(np.meshgrid(rows, columns, indexing="ij"), axis=-1)
        bent = on_sensor * (1 + self.distortion * np.sum(on_sensor**2, axis=-1, keepdims=True) / self.reach_um**2)
        return bent @ self.linear + self.offset_um


def in_steps(value: Array, bits: int) -> Array:
    """Quantise a value in [0, 1] to so many bits, with a straight-through estimator for its gradient."""
    return rounded(value, 1 / (2**bits - 1))


def sensed(rng: np.random.Generator, light: np.ndarray, full_well: float, read_noise: float, bits: int) -> np.ndarray:
    """Light in [0, 1] as a detector of this full well and read noise (in electrons) reports it, with no black level.

    Shot noise is taken as Gaussian, which it nearly is wherever it exceeds the read noise.
    """
    light, top = np.maximum(light, 0, dtype=np.float32), np.float32(2**bits - 1)
    deviation = np.sqrt(light / np.float32(full_well) + np.float32(read_noise / full_well) ** 2)
    return np.rint(np.clip(light + deviation * rng.standard_normal(light.shape, np.float32), 0, 1) * top) / top
