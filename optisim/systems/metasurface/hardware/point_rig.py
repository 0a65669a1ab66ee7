"""A simulated phase modulator between point sources and point detectors, by a direct sum of spherical waves.

No surrogate has a term for the crosstalk between its pixels, their random offsets, or the source's shift.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from scipy.spatial.distance import cdist

from optisim.hardware.protocol import Shapes
from optisim.hardware.simulated import SimulatedRig, in_steps, sensed
from optisim.memory import require_memory
from optisim.physics.numerics import einsum, matmul

# With every source on and random phases, a detector reads this share of its full scale.
EXPOSURE = 0.3


def _intensity(waves: tuple[Array, Array], phase: Any, inputs: Any) -> Array:
    incoming, outgoing = waves
    field = einsum("sa,mda->smd", incoming, jnp.exp(1j * phase)[:, None] * outgoing).reshape(len(incoming), -1)
    return matmul(inputs, field.real**2 + field.imag**2)


class PointRig(SimulatedRig):
    """A phase modulator with hidden faults. A control from 0 to 1 nominally sets a phase from 0 to 2π."""

    def __init__(
        self,
        shapes: Shapes,
        source_um: np.ndarray,
        aperture_um: np.ndarray,
        detector_um: np.ndarray,
        wavelength_um: float,
        seed: int = 0,
        severity: float = 1.0,
    ) -> None:
        super().__init__(shapes, seed)
        rng, self.severity = np.random.default_rng(seed), severity
        source_um = source_um + severity * 0.01 * wavelength_um * np.append(rng.normal(size=2), 0)
        detector_um = detector_um + severity * wavelength_um * np.array([0.2, 0.2, 0.3]) * rng.normal(size=3)
        require_memory(40.0 * len(source_um) * len(aperture_um), "the simulated rig", "use fewer apertures")
        before, behind = (cdist(points, aperture_um) for points in (source_um, detector_um))
        incoming, outgoing = (np.exp(2j * np.pi * path / wavelength_um) / path for path in (before, behind))
        waves = jnp.asarray(incoming), jnp.asarray(outgoing * detector_um[:, 2:] / behind)

        # The backplane is not flat: a few long waves across it.
        across = aperture_um[:, :2] / max(np.ptp(aperture_um[:, 0]), wavelength_um)
        ripples = np.sin(across @ rng.normal(0, 3, (shapes.control_shape[0], 2, 4)) + rng.uniform(0, 2 * np.pi, 4))
        offset = severity * (0.4 * ripples.sum(axis=-1) + 0.05 * rng.normal(size=shapes.control_shape))
        lit, random = np.ones((1, len(source_um))), rng.uniform(0, 2 * np.pi, shapes.control_shape)
        gain = EXPOSURE / np.mean(_intensity(waves, random, lit))
        self.faults = {
            "waves": waves,
            "offset": jnp.asarray(offset),
            "gain": jnp.asarray(gain * np.exp(0.08 * severity * rng.normal(size=shapes.output_shape))),
        }

    def expected(self, faults: PyTree, inputs: Array, controls: Array) -> Array:
        drive = in_steps(controls, 8)
        drive += 0.01 * self.severity * (jnp.roll(drive, 1, axis=-1) - drive)
        phase = (
            2 * jnp.pi * (1 - 0.05 * self.severity) * (drive + 1e-4) ** (1 + 0.15 * self.severity) + faults["offset"]
        )
        light = _intensity(faults["waves"], phase, inputs.reshape(len(inputs), -1))
        return jnp.minimum(faults["gain"] * light.reshape(len(inputs), -1), 1)

    def add_noise(self, rng: np.random.Generator, frames: np.ndarray) -> np.ndarray:
        return sensed(rng, frames, full_well=1e7, read_noise=50, bits=16)
