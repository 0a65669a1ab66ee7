"""One thin layer at small angles, where one point-spread function serves every source and every detector.

    T[s, p] = (z/r_p²)² / r_s² · PSF(x_s/r_s + x_p/r_p)        PSF(α) = |Σ_k t_k · ⟨exp(iπc·x²/λ − 2πi·α·x/λ)⟩_k|²

Here r is the distance to the layer's centre, c = 1/z₁ + 1/z₂ − 1/f the defocus, and ⟨⟩ the mean over aperture k. All
wavelengths are transformed onto one lattice of directions α and summed. Pixels and detectors are then box filters.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int

from optisim.physics import quadrature
from optisim.physics.freespace import FreeSpace
from optisim.physics.grids import centred
from optisim.physics.numerics import einsum, power, pytree, static
from optisim.physics.regions import Regions

MARGIN = 10
LARGEST_ERROR = 0.01
# More detectors than this share their filters by rows and columns, as a camera's pixels can.
MOST_SEPARATE = 256


@pytree
class Transform:
    """One wavelength's Fourier transform from apertures to directions, along y and x."""

    y: Complex[Array, "y_directions rows"]
    x: Complex[Array, "x_directions columns"]


@pytree
class PointSpread:
    """What all wavelengths share. Lists hold y and then x.

    Attributes:
      filters: the weight of each direction, by (detector or row of detectors, row of sources, direction).
      falloff: 1/r_s² for each source, and (z/r_p²)² for each detector.
    """

    filters: list[Float[Array, "_ _ _"]]
    source_index: list[Int[Array, " sources"]]
    detector_index: list[Int[Array, " detectors"]]
    falloff: list[Float[Array, " _"]]
    separate: bool = static()

    def at_wavelength(self, transform: Transform, masks: Array, *_: Any) -> Array:
        return power(einsum("vy,syu->svu", transform.y, einsum("syx,ux->syu", masks[:, 0], transform.x)))

    def finish(self, spread: Array) -> Array:
        (in_y, in_x), (row, column) = self.filters, self.source_index
        by_row = einsum("day,syx->sdax", in_y, spread)
        if self.separate:
            found = einsum("sdax,dbx->sabd", by_row, in_x)[:, row, column]
        else:
            found = einsum("sdax,ebx->sabde", by_row, in_x)[:, row, column][..., *self.detector_index]
        return self.falloff[0][:, None] * found * self.falloff[1]


class _Directions:
    """Regions as the layer's centre sees them: their direction sines, widths in sine and wavefront curvatures."""

    def __init__(self, regions: Regions, distance_um: float, *, separate: bool) -> None:
        self.centre_um, self.distance_um = regions.centre_um[:, ::-1], distance_um
        self.path_um = np.sqrt(np.sum(self.centre_um**2, axis=1) + distance_um**2)
        sines = self.centre_um / self.path_um[:, None]
        slope = (1 - sines**2) / self.path_um[:, None]
        self.curvature = slope.mean(axis=0)
        self.index = [np.arange(len(regions)) if separate else axis.index for axis in regions.axes]
        self.sine, self.width = (
            [np.bincount(index, values[:, axis]) / np.bincount(index) for axis, index in enumerate(self.index)]
            for values in (sines, regions.width_um[:, ::-1] * slope)
        )

    def misfit(self, space: FreeSpace, wavelength_um: float, falloff: int) -> float:
        """The mean square, over the layer and the regions, of the exact wave's relative departure from the model."""
        some = np.unique(np.random.default_rng(0).integers(len(self.path_um), size=2000))
        at_um = np.stack(np.meshgrid(*(centred(12, n * space.pitch_um / 12) for n in space.shape)), -1).reshape(-1, 2)
        path_um = np.sqrt(np.sum((self.centre_um[some, None] - at_um) ** 2, axis=-1) + self.distance_um**2)
        sines = np.stack([sine[index[some]] for sine, index in zip(self.sine, self.index, strict=True)], axis=1)
        miss_um = path_um + sines @ at_um.T - at_um**2 @ self.curvature / 2
        amplitude = (self.path_um[some, None] / path_um) ** falloff - 1
        return float(np.mean(np.var(2 * np.pi * miss_um / wavelength_um, axis=1)) + np.mean(amplitude**2))


class SmallAngles:
    """The choices for one layer, which hold at `wavelength_um` and at all longer wavelengths.

    Attributes:
      separate: whether each detector has filters of its own. Otherwise each row and each column of them has one.
      error: the rms error of T, relative to its mean, that the small-angle model has for a random mask.
    """

    def __init__(self, space: FreeSpace, wavelength_um: float, error: float, *, separate: bool) -> None:
        self.space, self.separate = space, separate
        self.sources = _Directions(space.sources, space.gaps_um[0], separate=False)
        self.detectors = _Directions(space.detectors, space.gaps_um[1], separate=self.separate)
        self.bands = [count * space.pitch_um / wavelength_um for count in space.shape]
        self.lattices, contrast = [], 1.0
        for axis, band in enumerate(self.bands):
            cycles = [band * side.width[axis].min() for side in (self.sources, self.detectors)]
            step = 1 / (band * quadrature.sampling_rate(error, *cycles))
            low = sum(np.min(side.sine[axis] - side.width[axis] / 2) for side in (self.sources, self.detectors))
            high = sum(np.max(side.sine[axis] + side.width[axis] / 2) for side in (self.sources, self.detectors))
            self.lattices.append((low - MARGIN * step, step, math.ceil((high - low) / step) + 2 * MARGIN + 1))
            contrast *= quadrature.speckle_contrast(*cycles)
        misfit = self.sources.misfit(space, wavelength_um, 1) + self.detectors.misfit(space, wavelength_um, 2)
        # Means over speckle average a small misfit away, but not one that moves the light elsewhere.
        self.error = math.sqrt(2 * misfit) * max(contrast, 0.25)
        (rows, columns), (down, across) = space.shape, (count for *_, count in self.lattices)
        self.cost, self.fields = 8.0 * rows * across * (columns + down), 1

    def _directions(self, axis: int) -> np.ndarray:
        start, step, count = self.lattices[axis]
        return start + step * np.arange(count)

    def bytes(self, surfaces: int) -> tuple[float, float]:
        """The memory of one wavelength's tables, and that of the work."""
        counts = [count for *_, count in self.lattices]
        filters = [len(a) * len(b) for a, b in zip(self.sources.sine, self.detectors.sine, strict=True)]
        entries = len(self.space.sources) * len(self.space.detectors) if self.separate else math.prod(filters)
        making = max(130.0 * count * (count + rows) for count, rows in zip(counts, filters, strict=True))
        using = surfaces * (24.0 * entries + 60.0 * math.prod(counts) + 12.0 * filters[0] * counts[1])
        return 8.0 * float(np.dot(counts, self.space.shape)), making + using

    def shared(self) -> PointSpread:
        filters, source, detector = [], self.sources, self.detectors
        for axis, band in enumerate(self.bands):
            centres = np.add.outer(detector.sine[axis], source.sine[axis])
            widths = np.broadcast_arrays(detector.width[axis][:, None], source.width[axis])
            weights = quadrature.lattice_weights(self._directions(axis), band, centres.ravel(), *map(np.ravel, widths))
            filters.append(jnp.asarray(weights.reshape(*centres.shape, -1)))
        falloff = source.path_um**-2.0, (detector.distance_um / detector.path_um**2) ** 2
        indices = ([jnp.asarray(index) for index in side.index] for side in (source, detector))
        return PointSpread(filters, *indices, list(map(jnp.asarray, falloff)), self.separate)  # type: ignore[call-arg, arg-type]

    def tables(self, wavelength_um: float, shifts_um: np.ndarray) -> list[Transform]:
        """One wavelength's tables, for the layer at each (y, x) off the axis."""
        return [Transform(*(self._transform(axis, wavelength_um, by[axis]) for axis in (0, 1))) for by in shifts_um]

    def _transform(self, axis: int, wavelength_um: float, shift_um: float) -> Array:
        space, curvature = self.space, self.sources.curvature[axis] + self.detectors.curvature[axis]
        defocus = curvature - space.lens_per_um(1, 0) - space.lens_per_um(1, 2)
        frequency = (self._directions(axis) - shift_um * curvature) / wavelength_um
        centre_um, width_um = (
            centred(space.shape[axis], space.pitch_um),
            space.aperture_width_um * (not space.point_apertures),
        )
        cycles = width_um * (np.abs(frequency).max() + abs(defocus) * (centre_um[-1] + width_um) / wavelength_um)
        nodes, weights = quadrature.gauss_nodes(int(1.7 * cycles) + 4)
        chirp = np.exp(1j * np.pi * defocus * (centre_um + width_um * nodes[:, None]) ** 2 / wavelength_um)
        within = (weights * np.exp(-2j * np.pi * np.outer(frequency, width_um * nodes))) @ chirp
        return jnp.asarray(within * np.exp(-2j * np.pi * np.outer(frequency, centre_um)))


def small_angles(space: FreeSpace, wavelength_um: float, error: float, *, training: bool) -> SmallAngles | None:
    """The choices for one layer, or None if the model's error would be 1% or more."""
    detectors = len(space.detectors)
    is_grid = math.prod(len(axis.centre_um) for axis in space.detectors.axes) <= 2 * detectors
    # Shared filters are several times cheaper, and their directions a little less exact.
    ways = [False] if detectors > MOST_SEPARATE else [False, True] if training and is_grid else [True]
    tried = (
        SmallAngles(space, wavelength_um, error if training else error / 4, separate=separate) for separate in ways
    )
    return next((choice for choice in tried if choice.error < LARGEST_ERROR), None)
