"""Carrying fields from one set of points to another: by FFT between regular grids, else by a dense sum."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int
from scipy.fft import fft2, next_fast_len

from optisim.physics.grids import Axis, Grid, common_period, find_grid
from optisim.physics.numerics import einsum, matmul, pytree, static
from optisim.physics.platforms import by_platform
from optisim.physics.waves import Wave

# A table of more entries than this is not stored: the dense sum then recomputes it, chunk by chunk.
TABLE_ENTRIES = 160_000_000
# Points further than this many wavelengths from a grid's sites do not count as lying on it.
GRID_TOLERANCE = 1e-7


def chunk_entries() -> int:
    """The entries of a table that are computed at once."""
    return by_platform(2**20, 2**24)


@pytree
class FftPropagator:
    """A convolution between two grids whose pitches are in a ratio of whole numbers.

    Both grids split into interleaved sub-grids of their common period. Each pair of sub-grids is then an
    ordinary convolution, and the sum over the origin's sub-grids is taken on the spectra.
    """

    origin_index: Int[Array, "subgrids rows columns"]
    spectrum: Complex[Array, "fy fx subgrids target_subgrids"]
    target_index: Int[Array, " targets"]

    def __call__(self, field: Complex[Array, "fields origins"]) -> Complex[Array, "fields targets"]:
        subgrids = jnp.where(self.origin_index >= 0, field[:, self.origin_index], 0)
        spectra = jnp.fft.fft2(subgrids, self.spectrum.shape[:2])
        summed = einsum("cayx,yxat->ctyx", spectra, self.spectrum)
        return jnp.fft.ifft2(summed).reshape(len(field), -1)[:, self.target_index]


@pytree
class TablePropagator:
    """The dense sum, with the field of every origin at every target stored."""

    table: Complex[Array, "origins targets"]

    def __call__(self, field: Complex[Array, "fields origins"]) -> Complex[Array, "fields targets"]:
        return matmul(field, self.table)


@pytree
class ChunkedPropagator:
    """The dense sum in bounded memory: neither it nor its gradient holds more than one chunk of the table."""

    origin: Float[Array, "origins 2 3"]
    target: Float[Array, "targets 2 3"]
    wave: Wave = static()
    gain: Float[Array, ""]

    def __call__(self, field: Complex[Array, "fields origins"]) -> Complex[Array, "fields targets"]:
        size = min(len(self.origin), max(1, chunk_entries() // len(self.target)))
        padding = -len(self.origin) % size
        origins = jnp.pad(self.origin, ((0, padding), (0, 0), (0, 0)), mode="edge").reshape(-1, size, 2, 3)
        fields = jnp.pad(field, ((0, 0), (0, padding))).reshape(len(field), -1, size).swapaxes(0, 1)

        @jax.checkpoint
        def add(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
            return total + matmul(chunk[0], self.wave.between(chunk[1], self.target)), None

        empty = jnp.zeros((len(field), len(self.target)), jnp.result_type(field, self.origin))
        return self.gain * jax.lax.scan(add, empty, (fields, origins))[0]


Propagator = FftPropagator | TablePropagator | ChunkedPropagator


def plan_propagation(
    origin_um: np.ndarray, target_um: np.ndarray, wave: Wave, *, max_entries: int = TABLE_ENTRIES
) -> Propagator:
    """The fastest way to sum `wave` from the origins at the targets, within a table of `max_entries`."""
    tolerance = GRID_TOLERANCE * wave.wavelength_um
    origin, target = find_grid(origin_um, tolerance), find_grid(target_um, tolerance)
    if origin and target and (fft := _plan_fft(origin, target, wave, max_entries)):
        return fft
    return plan_dense(origin_um, target_um, wave, max_entries=max_entries)


def plan_dense(
    origin_um: np.ndarray, target_um: np.ndarray, wave: Wave, *, max_entries: int = TABLE_ENTRIES
) -> TablePropagator | ChunkedPropagator:
    """The direct sum for any positions: from a stored table if it fits in `max_entries`, or else in chunks."""
    if len(origin_um) * len(target_um) <= max_entries:
        return TablePropagator(jnp.asarray(wave.table(origin_um, target_um)))
    return ChunkedPropagator(wave.split(origin_um), wave.split(target_um), *wave.in_wavelengths())


class _Interleaving:
    """One axis of an origin and a target grid, split into sub-grids of their common period."""

    def __init__(self, origin: Axis, target: Axis, period: tuple[int, int]) -> None:
        self.origins, self.targets = period
        self.origin_periods = math.ceil(origin.count / self.origins)
        target_periods = math.ceil(target.count / self.targets)
        self.length = next_fast_len(self.origin_periods + target_periods - 1)
        self.target_period, self.target_subgrid = np.divmod(target.site, self.targets)

        lag = np.arange(self.length)
        self.lag_um = np.where(lag < target_periods, lag, lag - self.length) * self.origins * origin.pitch
        self.origin_um = origin.start + origin.pitch * np.arange(self.origins)
        self.target_um = target.start + target.pitch * np.arange(self.targets)

    def offsets_um(self, subgrids: slice = slice(None)) -> np.ndarray:
        """Target minus origin, by lag, origin sub-grid and target sub-grid."""
        return self.lag_um[:, None, None] - self.origin_um[subgrids, None] + self.target_um


def _plan_fft(origin: Grid, target: Grid, wave: Wave, max_entries: int) -> FftPropagator | None:
    tolerance = GRID_TOLERANCE * wave.wavelength_um
    period_y, period_x = (common_period(origin.y, target.y, tolerance), common_period(origin.x, target.x, tolerance))
    if period_y is None or period_x is None:
        return None
    y, x = _Interleaving(origin.y, target.y, period_y), _Interleaving(origin.x, target.x, period_x)
    shape = (y.length, x.length, y.origins, x.origins, y.targets, x.targets)
    if math.prod(shape) > min(max_entries, len(origin.y.site) * len(target.y.site) // 2):
        return None

    spectrum = np.empty(shape, jnp.result_type(complex))
    dx = x.offsets_um()[None, :, None, :, None, :]
    for row in range(y.origins):
        dy = y.offsets_um(slice(row, row + 1))[:, None, :, None, :, None]
        spectrum[:, :, row : row + 1] = fft2(wave.at(dx, dy, target.z - origin.z), axes=(0, 1))

    occupants = origin.occupants(y.origin_periods * y.origins, x.origin_periods * x.origins)
    by_subgrid = occupants.reshape(y.origin_periods, y.origins, x.origin_periods, x.origins).transpose(1, 3, 0, 2)
    target_index = np.ravel_multi_index(
        (y.target_subgrid, x.target_subgrid, y.target_period, x.target_period),
        (y.targets, x.targets, y.length, x.length),
    )
    return FftPropagator(
        jnp.asarray(by_subgrid.reshape(-1, y.origin_periods, x.origin_periods)),
        jax.device_put(spectrum.reshape(y.length, x.length, y.origins * x.origins, -1)),
        jnp.asarray(target_index),
    )
