"""The surrogate of ring banks: the designed bank, with each ring's resonance and heater to be found."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from optisim.hardware.camera import Camera
from optisim.hardware.record import Capture
from optisim.hardware.surrogate import Surrogate, half_random_pixels
from optisim.layers.ring_chip import RingChip
from optisim.physics.microring import bank_weights
from optisim.physics.numerics import matmul


class RingSurrogate(Surrogate):
    """Fits each ring's resonance, heater efficiency, gain and offset, and the chip's crosstalk and temperature."""

    captures, frames_per_setting = 512, 4

    def __init__(self, chip: RingChip, kernel_shape: tuple[int, ...]) -> None:
        self.chip, self.kernel_shape = chip, kernel_shape

    def dithered(self, rng: np.random.Generator, controls: np.ndarray, size: float) -> np.ndarray:
        # The controls span several linewidths, and a ring only responds within about one.
        return super().dithered(rng, controls, size / 2)

    def probes(self, rng: np.random.Generator, inputs: np.ndarray) -> np.ndarray:
        """Replace half the images by random pixels, which unlike real images light the rings independently."""
        return half_random_pixels(rng, inputs)

    def __call__(self, z: PyTree, tables: PyTree, inputs: Array, controls: Array) -> Array:
        chip = self.chip
        heater_mw = (chip.heater_mw_for(controls) - chip.heater_bias_mw) * jnp.exp(0.2 * z["efficiency"])
        neighbours = np.eye(chip.rings, k=1) + np.eye(chip.rings, k=-1)
        heating = chip.heating + 0.1 * chip.heating[0, 0] * z["crosstalk"] * neighbours
        detuning = matmul(heater_mw, heating) + 2 * np.pi / chip.finesse * (z["resonance"] + z["temperature"])
        weights = bank_weights(chip.bank(), detuning) * jnp.exp(0.2 * z["gain"]) + 0.1 * z["offset"]
        return chip.frames(inputs, weights, self.kernel_shape) + 0.003 * z["black"]

    def start(self, key: PRNGKeyArray, camera: Camera, captures: list[Capture]) -> tuple[PyTree, PyTree]:
        by_ring = dict.fromkeys(("efficiency", "resonance", "gain", "offset"), captures[0].controls.shape)
        shapes = by_ring | {"crosstalk": (), "temperature": (), "black": self.kernel_shape[-1:]}
        return {name: jnp.zeros(shape) for name, shape in shapes.items()}, None
