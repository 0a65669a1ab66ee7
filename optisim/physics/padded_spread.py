"""The small-angle model in focus by padded FFTs, which is the fastest for training.

An FFT's directions scale with the wavelength, so each wavelength has box filters of its own. Before that scaling the
PSF of a thin phase mask changes little across a band, and a few transforms can stand for many wavelengths.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.fft import ifft, next_fast_len

from optisim.physics import quadrature
from optisim.physics.numerics import matmul, phasor, power, pytree, static
from optisim.physics.point_spread import BoxFilters
from optisim.physics.small_angles import SmallAngles
from optisim.physics.spectrum import Spectrum

# For each number in an FFT, the operations of a matrix product that take as long.
FFT_COST = 250
MOST_TABLE_BYTES = 5e8
# As a share of an aperture's own pattern, which is taken to be straight across them. That then costs under 1%.
WIDEST_BOXES = 0.15


@pytree
class WavelengthFilters:
    """One wavelength's weights for `BoxFilters`, and the share of each of the `node_um` in its PSF."""

    weights: list[Float[Array, "_ _ _"]]
    of_nodes: Float[Array, " nodes"]


@pytree
class PaddedSpread:
    """What all wavelengths share.

    Attributes:
      path_um: the defocus and the aberration.
      node_um: the wavelengths to interpolate between. With none, each is transformed itself.
      padded: the transform's rows and columns.
    """

    filters: BoxFilters
    path_um: Float[Array, "rows columns"]
    node_um: Float[Array, " nodes"]
    padded: tuple[int, int] = static()

    def transfer(
        self, tables: WavelengthFilters, masks_at: Callable[[Array], Array], wavelength_um: Array, weight: Array
    ) -> Float[Array, "surfaces sources detectors"]:
        """The weighted sum over some wavelengths, which are the first axis of `tables`."""

        def spread(wavelength_um: Array) -> Array:
            field = masks_at(wavelength_um)[:, 0] * jax.lax.complex(*phasor(2 * np.pi / wavelength_um * self.path_um))
            return power(jnp.fft.fft2(field, self.padded))

        spreads = jax.vmap(spread)(self.node_um if len(self.node_um) else wavelength_um)
        if len(self.node_um):
            spreads = matmul(tables.of_nodes, spreads.reshape(len(spreads), -1)).reshape(-1, *spreads.shape[1:])
        in_y, in_x = tables.weights
        return self.filters.applied(spreads, in_y * weight[:, None, None, None], in_x)


class PaddedAngles:
    """The choices of `small`, for a step that draws so many wavelengths of the spectrum.

    Only `thin` masks, whose phases are at most 2π and go as 1/λ, are interpolated.
    """

    fields = 1

    def __init__(self, small: SmallAngles, spectrum: Spectrum, drawn: int, error: float, *, thin: bool) -> None:
        self.small, self.space, longest_um = small, small.space, float(spectrum.wavelength_um.max())
        rates = (
            quadrature.sampling_rate(error, *np.multiply(c, small.wavelength_um / longest_um)) for c in small.cycles
        )
        down, across = (
            next_fast_len(math.ceil(n * r), real=True) for n, r in zip(self.space.shape, rates, strict=True)
        )
        self.padded, self.drawn = (down, across), drawn
        self.rows = [len(a) * len(b) for a, b in zip(small.sources.sine, small.detectors.sine, strict=True)]
        spread_um = longest_um + np.ptp(self._path_um(small.probes_um))
        rules = (spectrum.gauss_rule(count).wavelength_um for count in range(1, drawn if thin else 0))
        self.node_um = next(
            (um for um in rules if _interpolation_error(um, spectrum, spread_um) < error / 2), np.zeros(0)
        )
        second = len(self.space.sources) * len(self.space.detectors) if small.separate else math.prod(self.rows)
        transforms = (len(self.node_um) or drawn) / drawn
        self.cost = transforms * FFT_COST * down * across + 2.0 * down * (self.rows[1] * across + second)

    def _path_um(self, at_um: np.ndarray) -> np.ndarray:
        return at_um**2 @ self.small.defocus / 2 + self.small.spherical_um(at_um) * (self.small.correction != "none")

    def bytes(self, surfaces: int) -> tuple[float, float]:
        """The memory of one wavelength's tables, and that of the work."""
        tables = 4.0 * float(np.dot(self.rows, self.padded))
        using = self.drawn * (80.0 * math.prod(self.padded) + 3 * tables)
        return tables, 60 * tables + surfaces * (using + 24.0 * len(self.space.sources) * len(self.space.detectors))

    def shared(self) -> PaddedSpread:
        path_um = jnp.asarray(self._path_um(self.small.apertures_um))
        return PaddedSpread(self.small.box_filters(), path_um, jnp.asarray(self.node_um), self.padded)

    def tables(self, wavelength_um: float, shifts_um: np.ndarray) -> list[WavelengthFilters]:
        """One wavelength's tables, for the layer at each (y, x) off the axis."""
        of_nodes = jnp.asarray(_lagrange(self.node_um, np.array([wavelength_um]))[0])
        return [
            WavelengthFilters([jnp.asarray(self._weights(axis, wavelength_um, by[axis])) for axis in (0, 1)], of_nodes)
            for by in shifts_um
        ]

    def _weights(self, axis: int, wavelength_um: float, shift_um: float) -> np.ndarray:
        """Least-squares weights on the transform's samples. Its inverse is the mask's autocorrelation, by lag."""
        small, count, padded = self.small, self.space.shape[axis], self.padded[axis]
        scale, lag = self.space.pitch_um / wavelength_um, np.arange(-count, count + 1)
        source, detector = (scale * side.sine[axis] for side in (small.sources, small.detectors))
        detector = detector - scale * shift_um * small.curvature[axis]
        of_source, of_detector = (
            np.sinc(np.outer(scale * side.width[axis], lag)) for side in (small.sources, small.detectors)
        )
        boxes = of_detector[:, None] * of_source
        # An aperture's own pattern, and its slope across the boxes.
        below, above = (
            np.sinc(small.width_um / self.space.pitch_um * (np.add.outer(detector, source)[..., None] + by)) ** 2
            for by in (-1e-4, 1e-4)
        )
        wanted = boxes * (above + below) / 2 + np.gradient(boxes, axis=-1) * (0.5j / np.pi * (above - below) / 2e-4)
        wanted *= np.exp(-2j * np.pi * np.outer(detector, lag))[:, None] * np.exp(-2j * np.pi * np.outer(source, lag))

        def aliased(by_lag: np.ndarray) -> np.ndarray:
            total = np.zeros((*by_lag.shape[:-1], padded), by_lag.dtype)
            total[..., :count] += by_lag[..., count:-1]
            total[..., padded - count :] += by_lag[..., :count]
            return total

        pairs = count - np.abs(lag)
        return ifft(aliased(wanted * pairs) / np.maximum(aliased(pairs), 1)).real


def _lagrange(node_um: np.ndarray, wavelength_um: np.ndarray) -> np.ndarray:
    """Each node's share in the interpolation along 1/λ, by wavelength."""
    shares = np.ones((len(wavelength_um), len(node_um)))
    for own, other in zip(*np.nonzero(1 - np.eye(len(node_um))), strict=True):
        shares[:, own] *= (1 / wavelength_um - 1 / node_um[other]) / (1 / node_um[own] - 1 / node_um[other])
    return shares


def _interpolation_error(node_um: np.ndarray, spectrum: Spectrum, spread_um: float) -> float:
    """The rms error in the interference of two apertures, whose paths differ by up to `spread_um`."""
    exact, at_nodes = (
        np.exp(2j * np.pi * np.outer(1 / um, spread_um * quadrature.SHARES)) for um in (spectrum.wavelength_um, node_um)
    )
    miss = np.abs(_lagrange(node_um, spectrum.wavelength_um) @ at_nodes - exact)
    return math.sqrt(spectrum.weight @ miss**2 @ quadrature.POWER)


def cheaper(small: SmallAngles, spectrum: Spectrum, drawn: int, error: float, *, thin: bool, shifts: int) -> Any:
    """The padded FFTs if they hold and cost less, and otherwise `small`. Each of the `shifts` has its own tables."""
    widest = sum(max(width.max() for width in side.width) for side in (small.sources, small.detectors))
    if not small.in_focus or small.correction == "each" or widest * small.width_um / small.wavelength_um > WIDEST_BOXES:
        return small
    padded = PaddedAngles(small, spectrum, drawn, error, thin=thin)
    tables = padded.bytes(1)[0] * len(spectrum.weight) * shifts
    return padded if padded.cost < small.cost and tables < MOST_TABLE_BYTES else small
