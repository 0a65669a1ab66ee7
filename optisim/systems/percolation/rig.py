"""A simulated layer of faulty percolation grids.

No surrogate has a term for the light that leaks between neighbouring cells, or for the weight streams' curve.
"""

from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optisim.hardware.protocol import Shapes
from optisim.hardware.simulated import SimulatedRig, in_steps
from optisim.physics.numerics import salted
from optisim.physics.percolation import firing_probability


class PercolationRig(SimulatedRig):
    """Grids with hidden faults. A frame is each one's firing rate over `bits` trials, so it has sampling noise only.

    Its true gradient comes from `gradient_bits` trials.
    """

    def __init__(
        self,
        shapes: Shapes,
        wiring: Array,
        connectivity: int,
        bits: int,
        seed: int = 0,
        severity: float = 1.0,
        gradient_bits: int = 32,
    ) -> None:
        super().__init__(shapes, seed)
        self.connectivity, self.bits, self.severity, self.gradient_bits = connectivity, bits, severity, gradient_bits
        rng, cells = np.random.default_rng(seed), shapes.control_shape
        self.faults = {
            "wiring": wiring,
            "dead": jnp.asarray(rng.random(cells) < 0.06 * severity),
            "stuck_at": jnp.asarray(rng.random(cells) < 0.5, float),
            "stray": jnp.asarray(np.minimum(rng.exponential(0.03 * severity, (cells[0], 1, 1)), 1)),
            "sensitivity": jnp.asarray(np.exp(-rng.exponential(0.05 * severity, cells))),
        }

    def expected(self, faults: PyTree, inputs: Array, controls: Array, bits: int = 0) -> Array:
        heard = inputs.reshape(len(inputs), -1)[:, faults["wiring"]]
        weight = (in_steps(controls, 8) + 1e-4) ** (1 + 0.05 * self.severity)
        light = faults["sensitivity"] * (1 - heard - weight + 2 * heard * weight)
        light += (1 - light) * (faults["stray"] + 0.01 * self.severity * jnp.roll(light, 1, axis=-1))
        key = salted(salted(jax.random.key(self.seed), inputs), controls)
        p = jnp.where(faults["dead"], faults["stuck_at"], light)
        return firing_probability(key, p, bits=bits or self.gradient_bits, connectivity=self.connectivity)

    @cached_property
    def _expected(self) -> Any:
        return jax.jit(partial(self.expected, bits=self.bits))

    def add_noise(self, rng: np.random.Generator, frames: np.ndarray) -> np.ndarray:
        return frames
