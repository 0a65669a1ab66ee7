"""The surrogate of percolation grids: the nominal wiring, with each cell's floor and ceiling to be found."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from optisim.hardware.camera import Camera
from optisim.hardware.record import Capture
from optisim.hardware.surrogate import Surrogate, half_random_pixels
from optisim.layers.percolation import lit_probability
from optisim.physics.numerics import salted
from optisim.physics.percolation import firing_probability


class PercolationSurrogate(Surrogate):
    """Fits each cell's lowest and highest probability of being lit, and each grid's stray light."""

    caution = 0.0  # its few trials already make it noisier than the hardware
    captures, frames_per_setting = 8192, 32

    def __init__(self, wiring: Array, connectivity: int, bits: int) -> None:
        self.wiring, self.connectivity, self.bits = wiring, connectivity, bits

    def probes(self, rng: np.random.Generator, inputs: np.ndarray) -> np.ndarray:
        """Replace half the images by random pixels, which also switch the cells that real images never reach."""
        return half_random_pixels(rng, inputs)

    def __call__(self, z: PyTree, tables: PyTree, inputs: Array, controls: Array) -> Array:
        light = lit_probability(inputs.reshape(len(inputs), -1)[:, tables], controls)
        floor, ceiling = 0.5 * z["floor"] + 0.2 * z["stray"], 1 + 0.5 * z["ceiling"]
        key = salted(salted(jax.random.key(0), inputs), controls + floor)
        lit = floor + (ceiling - floor) * light
        return firing_probability(key, lit, bits=self.bits, connectivity=self.connectivity)

    def penalty(self, z: PyTree) -> Array:
        """Keeps both ends within [0, 1], beyond which they would have a gradient but no effect."""
        floor, ceiling = z["floor"], z["ceiling"]
        return jnp.mean(jnp.abs(floor - jnp.clip(floor, 0, 2)) + jnp.abs(ceiling - jnp.clip(ceiling, -2, 0)))

    def start(self, key: PRNGKeyArray, camera: Camera, captures: list[Capture]) -> tuple[PyTree, PyTree]:
        cells = jnp.zeros(self.wiring.shape)
        return {"floor": cells, "ceiling": cells, "stray": cells[:, :1, :1]}, None

    def plan(self, tables: PyTree) -> PyTree:
        return self.wiring
