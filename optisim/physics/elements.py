"""What an aperture can be made of: one of a table of elements, such as pillars or a modulator's grey levels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float, Int

# The circle of wanted phases is divided into so many bins, each of which has its element.
BINS = 4096
# The standard deviation of the wanted phases over which the gradient is smoothed.
SMOOTHING_RAD = 0.6
WINDOWS = 32


class Elements(NamedTuple):
    """Each element's label, its optical path and amplitude by wavelength, and the element for each wanted phase."""

    label: np.ndarray  # rising
    wavelength_um: np.ndarray
    path_um: np.ndarray  # (wavelengths, elements)
    amplitude: np.ndarray
    chosen: np.ndarray  # (BINS,)

    def choose(self, wanted_rad: ArrayLike) -> Int[Array, "..."]:
        """The element that is made for each wanted phase."""
        return jnp.asarray(self.chosen)[_bins(wanted_rad)]

    def phase_rad(self, wavelength_um: Any, bias: Any = None) -> Complex[Array, " elements"]:
        """Each element's complex phase φ, so that it transmits exp(iφ). `bias` is added to every label that is not 0.

        Paths and amplitudes are linear between the table's entries. Past its last wavelength both stay as they are
        there. Past its last label the path goes on straight.
        """
        place = jnp.interp(wavelength_um, self.wavelength_um, np.arange(len(self.wavelength_um), dtype=float))
        shares = jnp.maximum(1 - jnp.abs(np.arange(len(self.wavelength_um)) - place), 0)[:, None]
        path_um, amplitude = (jnp.sum(shares * table, axis=0) for table in (self.path_um, self.amplitude))
        if bias is not None:
            label = jnp.maximum(self.label + bias * (self.label != 0), 0)
            path_um = jnp.interp(label, self.label, path_um, "extrapolate", "extrapolate")
            amplitude = jnp.interp(label, self.label, amplitude)
        return 2 * jnp.pi * path_um / wavelength_um - 1j * jnp.log(jnp.maximum(amplitude, 1e-4))


def _bins(wanted_rad: ArrayLike) -> Array:
    return jnp.rint(jnp.mod(wanted_rad, 2 * jnp.pi) * (BINS / (2 * jnp.pi))).astype(int) % BINS


def plan_elements(label: Any, wavelength_um: Any, phase_rad: Any, amplitude: Any, design_um: float) -> Elements:
    """Choose the element for each wanted phase: the one that sends most field with that phase at the design wavelength.

    That passes over lossy elements, and gives the nearer end of a range that is short of 2π. Of a longer range, the
    best whole turn is used, since neighbouring phases from different turns would part at other wavelengths.

    Args:
      label: each element's size or grey level, rising.
      wavelength_um: the table's wavelengths, rising. With only one, a phase goes as 1/λ.
      phase_rad: unwrapped delays, of shape (wavelengths, elements).
      amplitude: field transmissions, which broadcast to that shape.
      design_um: the wavelength at which phases are wanted.
    """
    label, wavelength_um = np.asarray(label, float), np.asarray(wavelength_um, float)
    path_um = np.asarray(phase_rad) * wavelength_um[:, None] / (2 * np.pi)
    amplitude = np.broadcast_to(amplitude, path_um.shape)
    offered = np.unique(np.linspace(0, len(label) - 1, BINS).round().astype(int))
    path, size = (
        np.array([np.interp(design_um, wavelength_um, table[:, i]) for i in offered]) for table in (path_um, amplitude)
    )
    phase = 2 * np.pi * path / design_um

    def useful_field(start_rad: float, bins: int) -> np.ndarray:
        inside = (phase >= start_rad) & (phase <= start_rad + 2 * np.pi)
        return np.where(inside, size * np.cos(phase - np.linspace(0, 2 * np.pi, bins, endpoint=False)[:, None]), -2)

    starts = np.linspace(phase.min(), max(phase.min(), phase.max() - 2 * np.pi), WINDOWS)
    start_rad = starts[np.argmax([useful_field(start, 64).max(axis=1).mean().round(3) for start in starts])]
    return Elements(label, wavelength_um, path_um, amplitude, offered[useful_field(start_rad, BINS).argmax(axis=1)])


def as_made(
    elements: Elements,
    wanted_rad: Float[Array, "..."],
    made_rad: Float[Array, "..."],
    wavelength_um: Any,
    bias: Any = None,
) -> Complex[Array, "..."]:
    """The complex phase of the elements that are chosen for `made_rad`, which is `wanted_rad` or its nearest level.

    The choice is a staircase. So the gradient in `wanted_rad` is that of an ideal mask, times the elements' departure
    from it smoothed over `SMOOTHING_RAD`. It knows where they lose light, and leads across a gap in their range.
    """
    phase = elements.phase_rad(wavelength_um, bias)[elements.chosen]
    transmission, order = jnp.exp(1j * phase), np.fft.fftfreq(BINS, 1 / BINS)
    smoothing = np.exp(-0.5 * SMOOTHING_RAD**2 * (order - 1) ** 2)
    gradient = jnp.fft.ifft(jnp.fft.fft(transmission) * (order * smoothing))
    made, moved = _bins(made_rad), wanted_rad - jax.lax.stop_gradient(wanted_rad)
    return phase[made] + moved * jax.lax.stop_gradient(gradient[_bins(wanted_rad)] * (1 / transmission)[made])
