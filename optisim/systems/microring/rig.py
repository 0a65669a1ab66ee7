"""A simulated chip of ring banks that was never calibrated.

The fields are solved as one linear system of all the couplers, where the simulator and the surrogate fold closed forms
ring by ring. No surrogate has a term for the rings' unequal couplings, the bus lengths' errors or the modulators'
curve.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, PyTree

from optisim.hardware.protocol import Shapes
from optisim.hardware.simulated import SimulatedRig, in_steps, sensed
from optisim.layers.ring_chip import RingChip
from optisim.physics.numerics import matmul


def _heating_with_more_crosstalk(chip: RingChip, share: float) -> np.ndarray:
    if not chip.crosstalk_matrix:
        return chip.replace(heater_crosstalk=min(0.9, chip.heater_crosstalk + share)).heating
    neighbours = np.eye(chip.rings, k=1) + np.eye(chip.rings, k=-1)
    return chip.heating + share * np.diag(chip.heating)[:, None] * neighbours


def _guides(chip: RingChip, length_um: np.ndarray) -> Complex[np.ndarray, "lasers guides"]:
    """What guides of these lengths multiply each laser's field by."""
    laser_um, middle_um = chip.channel_um[:, None], chip.center_wavelength_um
    index = chip.n_group - (chip.n_group - chip.n_eff) * laser_um / middle_um
    return 10 ** (-chip.loss_db_cm * length_um / 2e5) * np.exp(2j * np.pi * index * length_um / laser_um)


def balanced_weights(faults: PyTree, detuning_rad: Float[Array, "banks rings"]) -> Float[Array, "banks lasers"]:
    """|drop|² − |through|². The unknowns are the fields inside each ring as they leave its two couplers."""
    half, rings = faults["half_ring"] * jnp.exp(0.5j * detuning_rad)[:, None], detuning_rad.shape[1]
    (passes_in, passes_drop), (crosses_in, crosses_drop) = (
        jnp.sqrt(1 - faults["coupling"]),
        1j * jnp.sqrt(faults["coupling"]),
    )
    # A field is a row of coefficients: of the unknowns, and last of the input.
    basis, blank = jnp.eye(2 * rings + 1), jnp.zeros((*half.shape[:2], 1))
    equations, through, drop = [], blank + basis[-1], blank * basis[-1]
    for ring in range(rings):
        returning = half[..., ring, None] * basis[rings + ring]
        equations.append(passes_in[ring] * returning + crosses_in[ring] * through - basis[ring])
        through = (passes_in[ring] * through + crosses_in[ring] * returning) * faults["through_bus"][:, ring, None]
    for ring in reversed(range(rings)):
        arriving, drop = half[..., ring, None] * basis[ring], drop * faults["drop_bus"][:, ring, None]
        equations.append(passes_drop[ring] * arriving + crosses_drop[ring] * drop - basis[rings + ring])
        drop = passes_drop[ring] * drop + crosses_drop[ring] * arriving
    system = jnp.stack(equations, axis=-2)
    inside = jnp.linalg.solve(system[..., :-1], -system[..., -1:])[..., 0]
    through, drop = (jnp.sum(port[..., :-1] * inside, axis=-1) + port[..., -1] for port in (through, drop))
    return drop.real**2 + drop.imag**2 - through.real**2 - through.imag**2


class RingRig(SimulatedRig):
    """Ring banks with hidden errors in their resonances, couplings, heaters and laser powers."""

    def __init__(
        self, shapes: Shapes, chip: RingChip, kernel_shape: tuple[int, ...], seed: int = 0, severity: float = 1.0
    ) -> None:
        super().__init__(shapes, seed)
        self.chip, self.kernel_shape, self.severity = chip, kernel_shape, severity
        rng, rings, linewidth_rad = np.random.default_rng(seed), chip.rings, 2 * np.pi / chip.finesse
        bus = _guides(chip, np.append(np.full(rings - 1, chip.bus_um), 0))

        def spread(size: float, *shape: int) -> np.ndarray:
            return severity * size * rng.normal(size=shape)

        faults = {
            "half_ring": _guides(chip, np.pi * chip.radii_um),
            "coupling": np.minimum(chip.couplings * np.exp(spread(0.03, 2, rings)), 1),
            "through_bus": bus,
            "drop_bus": bus * np.exp(1j * spread(0.05, rings)),
            "heating": _heating_with_more_crosstalk(chip, 0.02 * severity),
            "efficiency": np.exp(spread(0.05, *shapes.control_shape)),
            "resonance_rad": linewidth_rad * (0.3 * severity + spread(0.25, *shapes.control_shape)),
            "laser": np.exp(spread(0.05, rings)),
        }
        self.faults = {name: jnp.asarray(value) for name, value in faults.items()}

    def expected(self, faults: PyTree, inputs: Array, controls: Array) -> Array:
        above_bias_mw = faults["efficiency"] * (in_steps(controls, 12) - 0.5) * self.chip.window_mw
        weights = balanced_weights(faults, matmul(above_bias_mw, faults["heating"]) + faults["resonance_rad"])
        light = inputs + 0.05 * self.severity * inputs * (1 - inputs)
        if len(self.kernel_shape) == 4:  # each laser carries one pixel of the patch around a position
            (size, *_), (height, width) = self.kernel_shape, light.shape[1:]
            padded = jnp.pad(light, [(0, 0), *[((size - 1) // 2, size // 2)] * 2])
            light = jnp.stack([padded[:, y : y + height, x : x + width] for y, x in np.ndindex(size, size)], axis=-1)
        taps = light.shape[-1]
        by_neuron = (weights * faults["laser"]).reshape(self.kernel_shape[-1], -1)[:, :taps]
        return jnp.clip(0.5 + matmul(light, by_neuron.T) / (2 * taps), 0, 1)

    def add_noise(self, rng: np.random.Generator, frames: np.ndarray) -> np.ndarray:
        return sensed(rng, frames, full_well=1e7, read_noise=1000, bits=14)
