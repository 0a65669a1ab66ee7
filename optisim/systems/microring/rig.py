"""A simulated chip of ring banks that was never calibrated.

No surrogate has a term for its rings' unequal couplings, its bus lengths' errors or its modulators' curve.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optisim.hardware.protocol import Shapes
from optisim.hardware.simulated import SimulatedRig, in_steps, sensed
from optisim.layers.ring_chip import RingChip
from optisim.physics.microring import bank_weights
from optisim.physics.numerics import matmul


def _heating_with_more_crosstalk(chip: RingChip, share: float) -> np.ndarray:
    if not chip.crosstalk_matrix:
        return chip.replace(heater_crosstalk=min(0.9, chip.heater_crosstalk + share)).heating
    neighbours = np.eye(chip.rings, k=1) + np.eye(chip.rings, k=-1)
    return chip.heating + share * np.diag(chip.heating)[:, None] * neighbours


class RingRig(SimulatedRig):
    """Ring banks with hidden errors in their resonances, couplings, heaters and laser powers."""

    def __init__(
        self, shapes: Shapes, chip: RingChip, kernel_shape: tuple[int, ...], seed: int = 0, severity: float = 1.0
    ) -> None:
        super().__init__(shapes, seed)
        self.chip, self.kernel_shape, self.severity = chip, kernel_shape, severity
        rng, bank = np.random.default_rng(seed), chip.bank()

        def spread(size: float, shape: tuple[int, ...]) -> Array:
            return jnp.asarray(severity * size * rng.normal(size=shape))

        rings, linewidth_rad = (chip.rings,), 2 * np.pi / chip.finesse
        self.faults = {
            "bank": replace(
                bank,
                coupling_in=jnp.minimum(bank.coupling_in * jnp.exp(spread(0.03, rings)), 1),
                coupling_drop=jnp.minimum(bank.coupling_drop * jnp.exp(spread(0.03, rings)), 1),
                drop_bus=bank.drop_bus * jnp.exp(1j * spread(0.05, (*rings, 1))),
            ),
            "heating": jnp.asarray(_heating_with_more_crosstalk(chip, 0.02 * severity)),
            "efficiency": jnp.exp(spread(0.05, shapes.control_shape)),
            "resonance_rad": linewidth_rad * (0.3 * severity + spread(0.25, shapes.control_shape)),
            "laser": jnp.exp(spread(0.05, rings)),
        }

    def expected(self, faults: PyTree, inputs: Array, controls: Array) -> Array:
        above_bias_mw = faults["efficiency"] * (in_steps(controls, 12) - 0.5) * self.chip.window_mw
        weights = bank_weights(faults["bank"], matmul(above_bias_mw, faults["heating"]) + faults["resonance_rad"])
        light = inputs + 0.05 * self.severity * inputs * (1 - inputs)
        return jnp.clip(self.chip.frames(light, weights * faults["laser"], self.kernel_shape), 0, 1)

    def add_noise(self, rng: np.random.Generator, frames: np.ndarray) -> np.ndarray:
        return sensed(rng, frames, full_well=1e7, read_noise=1000, bits=14)
