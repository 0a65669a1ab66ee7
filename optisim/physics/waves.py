"""Spherical waves between points, with phases that stay exact over millions of wavelengths."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from optisim.physics.numerics import phasor


@dataclass(frozen=True)
class Wave:
    """The field `cos(θ)^obliquity · exp(2πi·r/λ) / r^falloff` at distance r and angle θ to the axis."""

    wavelength_um: float
    obliquity: int = 0
    falloff: int = 1
    has_phase: bool = True

    def __post_init__(self) -> None:
        if not self.wavelength_um > 0:
            raise ValueError(f"wavelength_um must be positive, not {self.wavelength_um}")

    def squared(self) -> "Wave":
        """The wave's intensity, as a wave without phase."""
        return Wave(self.wavelength_um, 2 * self.obliquity, 2 * self.falloff, has_phase=False)

    def in_wavelengths(self) -> tuple["Wave", Array]:
        """The wave with lengths in wavelengths, and the factor that restores its amplitude in micrometres.

        The wavelength is then an array and not a static field, so plans for several wavelengths can be stacked.
        """
        return replace(self, wavelength_um=1.0), jnp.asarray(self.wavelength_um**-self.falloff, float)

    def at(self, dx_um: np.ndarray, dy_um: np.ndarray, dz_um: np.ndarray | float) -> np.ndarray:
        """The field at the given offsets, in float64 on the host."""
        distance = np.sqrt(dx_um**2 + dy_um**2 + dz_um**2)
        cycles = distance / self.wavelength_um * self.has_phase
        amplitude = (np.abs(dz_um) / distance) ** self.obliquity / distance**self.falloff
        return amplitude * np.exp(2j * np.pi * (cycles - np.round(cycles)))

    def table(self, origin_um: np.ndarray, target_um: np.ndarray) -> np.ndarray:
        """The field of each origin at each target, computed in float64 and kept in JAX's precision."""
        table = np.empty((len(origin_um), len(target_um)), jnp.result_type(complex))
        rows = max(1, 2**20 // len(target_um))
        for start in range(0, len(origin_um), rows):
            block = origin_um[start : start + rows]
            table[start : start + rows] = self.at(*(target_um[:, i] - block[:, i, None] for i in range(3)))
        return table

    def split(self, position_um: np.ndarray) -> Float[Array, "points 2 3"]:
        """Positions in wavelengths, each as a rounded value and its remainder, for `between`."""
        exact = np.asarray(position_um, np.float64) / self.wavelength_um
        rounded = exact.astype(jnp.result_type(float))
        return jnp.asarray(np.stack([rounded, exact - rounded], axis=1))

    def between(
        self, origin: Float[Array, "origins 2 3"], target: Float[Array, "targets 2 3"]
    ) -> Complex[Array, "origins targets"]:
        """`table` on the compute device, from `split` positions. Each distance is carried in two floats."""
        offsets = []
        for axis in range(3):
            offset, error = _exact_sum(target[:, 0, axis], -origin[:, 0, axis, None])
            offsets.append(_exact_sum(offset, error + target[:, 1, axis] - origin[:, 1, axis, None]))
        distance = jnp.sqrt(sum(offset**2 for offset, _ in offsets))

        # One Newton step on r² = x² + y² + z² recovers what the square root rounded away.
        residual = jnp.zeros_like(distance)
        small = sum(2 * offset * error for offset, error in offsets)
        terms = [-term for term in _exact_square(distance)]
        for term in terms + [term for offset, _ in offsets for term in _exact_square(offset)]:
            residual, error = _exact_sum(residual, term)
            small = small + error
        cycles = distance - jnp.round(distance) + jax.lax.stop_gradient((residual + small) / (2 * distance))

        angle = 2 * jnp.pi * (cycles - jnp.round(cycles)) * self.has_phase
        cosine = jnp.abs(offsets[2][0]) / distance
        amplitude = cosine**self.obliquity / (distance * self.wavelength_um) ** self.falloff
        return jax.lax.complex(*(amplitude * part for part in phasor(angle)))


def _exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its rounding error (Knuth)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _exact_square(value: Array) -> tuple[Array, Array, Array]:
    """Three terms, each free of rounding, that add up to value² (Dekker)."""
    info = jnp.finfo(value.dtype)
    high = jax.lax.reduce_precision(value, info.nexp, (info.nmant - 1) // 2)
    low = value - high
    return high * high, 2 * high * low, low * low
