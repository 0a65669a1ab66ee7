"""Carrying a field across one gap, between planes that are sampled along y and x separately.

A spherical wave is a short sum of products, K(dy, dx) = Σ_r u_r(dy)·v_r(dx): a single one in the Fresnel limit, and a
few dozen at wide angles. So every table has one axis of the plane, and is small. A field is an array of
(y channels, x channels, y sites, x sites), where a site's channels are its Legendre modes or its sample points.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex
from scipy.fft import fft, next_fast_len
from scipy.interpolate import CubicSpline

from optisim.physics.numerics import einsum, pytree, static
from optisim.physics.waves import Wave

Field = Complex[Array, "_ _ _ _"]
# For each number in an FFT and each complex product outside one: the operations of a matrix product that take as long.
FFT_COST, PRODUCT_COST = 350, 120
MOST_WRITTEN_OUT = 64


@dataclass(frozen=True, eq=False)
class Basis:
    """How a plane is sampled along one axis: channel c at site n is Σ_q projection[c, q]·field(site[n] + offset[n, q]).

    Attributes:
      offset_um: of shape (sites, nodes), or (1, nodes) if all sites have the same.
      pitch_um: the sites' spacing if it is the apertures', and otherwise 0.
      lens_per_um: the power of a lens that the field also passes.
    """

    site_um: np.ndarray
    offset_um: np.ndarray
    projection: np.ndarray
    pitch_um: float = 0.0
    lens_per_um: float = 0.0

    @property
    def size(self) -> int:
        return len(self.site_um) * len(self.projection)

    @property
    def nodes_um(self) -> np.ndarray:
        return self.site_um[:, None] + self.offset_um

    def weights(self, wavelength_um: float) -> np.ndarray:
        """The projection with the lens, by (site, channel, node)."""
        return np.exp(-1j * np.pi * self.lens_per_um * self.nodes_um**2 / wavelength_um)[:, None] * self.projection

    def shifted(self, by_um: float) -> "Basis":
        return replace(self, site_um=self.site_um + by_um)


@pytree
class MatrixHop:
    """Any two bases: for each term of the wave, a matrix product along x and one along y."""

    y: Complex[Array, "terms origin_y_channels target_y_channels origin_rows target_rows"]
    x: Complex[Array, "terms origin_x_channels target_x_channels origin_columns target_columns"]

    def __call__(self, field: Field) -> Field:
        return einsum("rmpyv,mryqw->pqvw", self.y, einsum("mnyx,rnqxw->mryqw", field, self.x))

    def from_point(self, row: Any, column: Any, y_channel: Any, x_channel: Any) -> Field:
        """The field of one channel of one site."""
        return einsum("rpv,rqw->pqvw", self.y[:, y_channel, :, row], self.x[:, x_channel, :, column])

    def ready(self) -> "MatrixHop":
        return self


@pytree
class SpectralHop:
    """Bases of one pitch and without a lens: a convolution from each channel to each, by FFT."""

    y: Complex[Array, "terms origin_y_channels target_y_channels y_frequencies"]
    x: Complex[Array, "terms origin_x_channels target_x_channels x_frequencies"]
    sites: tuple[int, int] = static()

    def ready(self) -> Any:
        """The function that carries a field. Its table has both axes, so it is made once for many fields."""
        table = jax.lax.collapse(einsum("rmpy,rnqx->mnpqyx", self.y, self.x), 0, 2)

        def back(spectra: Any) -> Array:
            return jnp.fft.ifft2(spectra)[..., : self.sites[0], : self.sites[1]]

        def carry(field: Array) -> Array:
            spectra = jax.lax.collapse(jnp.fft.fft2(field, table.shape[-2:]), 0, 2)
            if len(spectra) > MOST_WRITTEN_OUT:
                return back(einsum("ayx,apqyx->pqyx", spectra, table))
            # XLA's CPU reduction over a leading axis is several times slower than the sum written out.
            return back(sum(spectrum * part for spectrum, part in zip(spectra, table, strict=True)))

        return carry


@dataclass(frozen=True, eq=False)
class Gap:
    """Two planes' bases along y and x, `distance_um` apart, and offset by at most `reach_um` along y and x."""

    origin: tuple[Basis, Basis]
    target: tuple[Basis, Basis]
    distance_um: float
    reach_um: tuple[float, float]

    @property
    def is_convolution(self) -> bool:
        return all(basis.pitch_um and not basis.lens_per_um for basis in (*self.origin, *self.target))

    @property
    def _lags(self) -> list[int]:
        return [len(a.site_um) + len(b.site_um) - 1 for a, b in zip(self.origin, self.target, strict=True)]

    def _path_um(self, dy_um: Any, dx_um: Any) -> Any:
        return np.sqrt(dy_um**2 + dx_um**2 + self.distance_um**2)

    def terms(self, wavelength_um: float) -> float:
        """About how many products the wave needs: one for each cycle of the phase that does not separate."""
        (y, x), path = self.reach_um, self._path_um
        cycles = (path(y, 0) + path(0, x) - path(y, x) - path(0, 0)) / wavelength_um
        return float(1 + cycles + 2 * np.cbrt(abs(cycles)))

    def cost(self, wavelength_um: float, *, spectral: bool, share: tuple[float, float] = (1.0, 1.0)) -> float:
        """The operations to carry one field to a `share` of the target's channels along y and x."""
        if spectral:
            origins, targets = (math.prod(len(b.projection) for b in bases) for bases in (self.origin, self.target))
            targets = round(targets * math.prod(share))
            return float(math.prod(self._lags) * (FFT_COST * (origins + targets) + PRODUCT_COST * origins * targets))
        rows, columns = (basis.size * part for basis, part in zip(self.target, share, strict=True))
        return 8 * self.terms(wavelength_um) * self.origin[0].size * columns * (self.origin[1].size + rows)

    def bytes(self, wavelength_um: float, *, spectral: bool, share: float = 1.0) -> tuple[float, float]:
        """The memory of one wavelength's tables, and that of making and using them."""
        terms, pairs = self.terms(wavelength_um) + 3, list(zip(self.origin, self.target, strict=True))
        making = 600.0 * max(self._cycles(wavelength_um)) ** 2 + 1e8
        if spectral:
            sizes = [len(a.projection) * len(b.projection) * n for (a, b), n in zip(pairs, self._lags, strict=True)]
            return 8 * terms * sum(sizes), making + 12.0 * math.prod(sizes) * share
        sizes = [a.size * b.size for a, b in pairs]
        return 8 * terms * sum(sizes), making + 32 * terms * (max(sizes) + self.origin[0].size * self.target[1].size)

    def _cycles(self, wavelength_um: float) -> list[float]:
        """For each axis, a bound on the cycles of the wave's factors, once the phase along the axis itself is out."""
        cycles = []
        for reach, across in (self.reach_um, self.reach_um[::-1]):
            offset = np.linspace(0, reach, 200)
            rate = offset / self._path_um(offset, 0) - offset / self._path_um(offset, across)
            cycles.append(float(reach * (rate.max() / wavelength_um + 1 / self.distance_um)))
        return cycles

    def factors(self, wave: Wave, error: float) -> list[Any]:
        """u and v as functions from offsets to (*offsets, terms), by a singular value decomposition."""

        def along(offset_um: np.ndarray) -> np.ndarray:
            on_axis = wave.at(offset_um, np.zeros(()), self.distance_um)
            return on_axis / np.abs(on_axis)

        def rest(dy_um: np.ndarray, dx_um: np.ndarray) -> np.ndarray:
            return wave.at(dx_um, dy_um[:, None], self.distance_um) / np.outer(along(dy_um), along(dx_um))

        spans = list(zip(self.reach_um, self._cycles(wave.wavelength_um), strict=True))
        (y, x), (fine_y, fine_x) = (
            [np.linspace(0, reach, int(density * cycles) + least) for reach, cycles in spans]
            for density, least in ((1.5, 16), (12, 64))
        )
        left, singular, right = np.linalg.svd(rest(y, x), full_matrices=False)
        terms = max(1, int(np.sum(np.cumsum(singular[::-1] ** 2) > error**2 * np.sum(singular**2))))
        scale = singular[:terms] ** -0.5
        u = CubicSpline(fine_y, rest(fine_y, x) @ right[:terms].conj().T * scale)
        v = CubicSpline(fine_x, rest(y, fine_x).T @ left[:, :terms].conj() * scale)
        return [lambda offset, smooth=smooth: along(offset)[..., None] * smooth(np.abs(offset)) for smooth in (u, v)]

    def plan(self, factors: list[Any], wavelength_um: float, gain: complex, *, spectral: bool) -> tuple[Any, Any]:
        """The y and x tables of a `MatrixHop` or a `SpectralHop`, with the field multiplied by `gain`."""
        tables = []
        for origin, target, factor in zip(self.origin, self.target, factors, strict=True):
            origins, targets = len(origin.site_um), len(target.site_um)
            if spectral:
                by_lag = _by_lag(origin, target, factor)
                padding = [(0, 0)] * 3 + [(0, next_fast_len(by_lag.shape[-1]) - by_lag.shape[-1])]
                tables.append(fft(np.roll(np.pad(by_lag, padding), 1 - origins, axis=-1)))
            elif self.is_convolution:
                lag = np.arange(targets) - np.arange(origins)[:, None]
                tables.append(_by_lag(origin, target, factor)[..., lag + origins - 1])
            else:
                tables.append(_by_site(origin, target, factor, wavelength_um))
        return (gain * tables[0]).astype(jnp.result_type(complex)), tables[1].astype(jnp.result_type(complex))


def _by_lag(origin: Basis, target: Basis, factor: Any) -> np.ndarray:
    """A factor by (term, origin channel, target channel, target site − origin site from its lowest value)."""
    lag = np.arange(1 - len(origin.site_um), len(target.site_um))
    lag_um = lag * origin.pitch_um + target.site_um[0] - origin.site_um[0]
    values = factor(lag_um[:, None, None] + target.offset_um[0] - origin.offset_um[0][:, None])
    return np.einsum("labr,ma,pb->rmpl", values, origin.projection, target.projection, optimize=True)


def _by_site(origin: Basis, target: Basis, factor: Any, wavelength_um: float) -> np.ndarray:
    """A factor by (term, origin channel, target channel, origin site, target site), a few origins at a time."""
    at_origin, at_target, nodes_um = origin.weights(wavelength_um), target.weights(wavelength_um), origin.nodes_um
    step, blocks = max(1, 2**15 // (target.nodes_um.size * nodes_um.shape[1])), []
    for start in range(0, len(nodes_um), step):
        values = factor(target.nodes_um - nodes_um[start : start + step, :, None, None])
        by_target = at_target @ values  # (origin site, origin node, target site, target channel, term)
        blocks.append(np.einsum("oma,oatpr->rmpot", at_origin[start : start + step], by_target, optimize=True))
    return np.concatenate(blocks, axis=3)
