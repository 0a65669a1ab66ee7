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
from scipy.interpolate import make_interp_spline

from optisim.physics.numerics import einsum, pytree, static
from optisim.physics.platforms import on_cpu
from optisim.physics.waves import Wave

Field = Complex[Array, "_ _ _ _"]
# For each number in an FFT and each complex product outside one: the operations of a matrix product that take as long.
FFT_COST, PRODUCT_COST = 350, 120
MOST_WRITTEN_OUT = 64
# Tables are made in blocks of so many numbers, for a wave of so many terms.
BLOCK_ENTRIES, TERMS_ALLOWED_FOR = 2**20, 32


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
            if len(spectra) > MOST_WRITTEN_OUT or not on_cpu():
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
            for density, least in ((1.1, 16), (4, 48))
        )
        left, singular, right = np.linalg.svd(rest(y, x), full_matrices=False)
        terms = max(1, int(np.sum(np.cumsum(singular[::-1] ** 2) > error**2 * np.sum(singular**2))))
        scale = singular[:terms] ** -0.5
        to_u, to_v = right[:terms].conj().T * scale, left[:, :terms].conj() * scale
        u = make_interp_spline(fine_y, _in_blocks(lambda dy: rest(dy, x) @ to_u, fine_y, len(x)), k=5)
        v = make_interp_spline(fine_x, _in_blocks(lambda dx: rest(y, dx).T @ to_v, fine_x, len(y)), k=5)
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
        return _rounded(tables[0] if gain == 1 else gain * tables[0]), _rounded(tables[1])


def _by_lag(origin: Basis, target: Basis, factor: Any) -> np.ndarray:
    """A factor by (term, origin channel, target channel, target site − origin site from its lowest value)."""
    lag = np.arange(1 - len(origin.site_um), len(target.site_um))
    lag_um = lag * origin.pitch_um + target.site_um[0] - origin.site_um[0]
    within_um = target.offset_um[0] - origin.offset_um[0][:, None]

    def projected(lag_um: np.ndarray) -> np.ndarray:
        values = factor(lag_um[:, None, None] + within_um)
        return _rounded(np.einsum("labr,ma,pb->lrmp", values, origin.projection, target.projection, optimize=True))

    return np.moveaxis(_in_blocks(projected, lag_um, TERMS_ALLOWED_FOR * within_um.size), 0, -1)


def _by_site(origin: Basis, target: Basis, factor: Any, wavelength_um: float) -> np.ndarray:
    """A factor by (term, origin channel, target channel, origin site, target site)."""
    at_origin, at_target, nodes_um = origin.weights(wavelength_um), target.weights(wavelength_um), target.nodes_um

    def projected(sites: np.ndarray) -> np.ndarray:
        values = factor(nodes_um[sites, :, None, None] - origin.nodes_um)
        by_origin = at_origin @ values  # (target site, target node, origin site, origin channel, term)
        return _rounded(np.einsum("tpb,tbomr->trmpo", at_target[sites], by_origin, optimize=True))

    width = TERMS_ALLOWED_FOR * origin.nodes_um.size * nodes_um.shape[1]
    return np.moveaxis(_in_blocks(projected, np.arange(len(nodes_um)), width), 0, -1)


def _in_blocks(function: Any, rows: np.ndarray, width: int) -> np.ndarray:
    """A function of a few rows at a time, for each of which it holds `width` numbers."""
    step = max(1, BLOCK_ENTRIES // width)
    return np.concatenate([function(rows[start : start + step]) for start in range(0, len(rows), step)])


def _rounded(table: np.ndarray) -> np.ndarray:
    return table.astype(jnp.result_type(complex), copy=False)
