"""Choosing the directions and corrections of a `PointSpread` for a bench, and making its tables."""

import math
from functools import cached_property
from typing import Literal

import jax.numpy as jnp
import numpy as np

from optisim.physics import quadrature
from optisim.physics.freespace import FreeSpace
from optisim.physics.grids import centred
from optisim.physics.point_spread import BoxFilters, FocusedTransform, PointSpread, Transform
from optisim.physics.regions import Regions

MARGIN = 10
LARGEST_ERROR = 0.01
# More detectors than this share their filters by rows and columns, as a camera's pixels can.
MOST_SEPARATE = 256
# The model is compared with the exact wave at so many points along each side of the layer.
PROBES = 12
# A layer is in focus if the phase across one aperture differs by fewer cycles than this between the layer's edges.
IN_FOCUS = 2e-3
# Light adds as fields over about λz/w of the layer, for boxes of width w. Paths matter over so many times that.
COHERENT_WIDTHS = 3

# Whose aberration multiplies the mask: nobody's, that on the axis, or each detector's in turn.
Correction = Literal["none", "axis", "each"]


def _grid(space: FreeSpace, counts: tuple[int, int]) -> np.ndarray:
    """(y, x) of the centres of so many even cells over the layer, by row and column."""
    axes = (centred(count, n * space.pitch_um / count) for count, n in zip(counts, space.shape, strict=True))
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)


class _Directions:
    """Regions as the layer sees them: their direction sines, widths in sine and wavefront curvatures."""

    def __init__(self, regions: Regions, distance_um: float, probes_um: np.ndarray, *, separate: bool) -> None:
        self.centre_um, self.distance_um = regions.centre_um[:, ::-1], distance_um
        self.path_um = np.sqrt(np.sum(self.centre_um**2, axis=1) + distance_um**2)
        sines = self.centre_um / self.path_um[:, None]
        slope = (1 - sines**2) / self.path_um[:, None]
        self.curvature = slope.mean(axis=0)
        # The mean direction over the layer, which coma makes a little smaller than that from its centre.
        spread = np.mean(probes_um**2, axis=(0, 1))
        sines = sines * (1 - (spread + spread.sum() / 2) / self.path_um[:, None] ** 2)
        self.mean_square_um2 = self.path_um**2 + spread.sum()  # of the paths to the whole layer
        self.index = [np.arange(len(regions)) if separate else axis.index for axis in regions.axes]
        self.sine, self.width = (
            [np.bincount(index, values[:, axis]) / np.bincount(index) for axis, index in enumerate(self.index)]
            for values in (sines, regions.width_um[:, ::-1] * slope)
        )

    def paths_um(self, regions: np.ndarray, at_um: np.ndarray) -> np.ndarray:
        """From some regions to points of the layer."""
        return np.sqrt(np.sum((self.centre_um[regions, None, None] - at_um) ** 2, axis=-1) + self.distance_um**2)

    def aberration_um(self, regions: np.ndarray, at_um: np.ndarray) -> np.ndarray:
        """Those paths, less the model's linear and quadratic terms."""
        sines = np.stack([sine[index[regions]] for sine, index in zip(self.sine, self.index, strict=True)])
        model_um = at_um**2 @ self.curvature / 2 - np.moveaxis(at_um @ sines, -1, 0)
        return self.paths_um(regions, at_um) - self.path_um[regions, None, None] - model_um

    def spherical_um(self, at_um: np.ndarray) -> np.ndarray:
        """The aberration on the axis."""
        square = np.sum(at_um**2, axis=-1)
        return np.sqrt(square + self.distance_um**2) - self.distance_um - square / (2 * self.distance_um)


class SmallAngles:
    """The choices for one layer, which hold at `wavelength_um` and at all longer wavelengths.

    Attributes:
      separate: whether each detector has filters of its own. Otherwise each row and each column of them has one.
      in_focus: whether every aperture sees the same angles, so that the transform is a plain Fourier one.
      views: for each axis, the direction in the middle of each PSF's lattice.
      coherent_share: of the layer's width, over which the light adds as fields.
    """

    def __init__(
        self, space: FreeSpace, wavelength_um: float, error: float, *, separate: bool, correction: Correction
    ) -> None:
        self.space, self.wavelength_um, self.separate, self.correction = space, wavelength_um, separate, correction
        self.probes_um = _grid(space, (PROBES, PROBES))
        self.sources = _Directions(space.sources, space.gaps_um[0], self.probes_um, separate=False)
        self.detectors = _Directions(space.detectors, space.gaps_um[1], self.probes_um, separate=separate)
        self.curvature = self.sources.curvature + self.detectors.curvature
        self.defocus = self.curvature - space.lens_per_um(1, 0) - space.lens_per_um(1, 2)
        self.width_um = space.aperture_width_um * (not space.point_apertures)
        self.bands = [count * space.pitch_um / wavelength_um for count in space.shape]
        blur = np.max(np.abs(self.defocus) * self.bands)  # the range of frequencies that the defocus adds
        self.in_focus = self.width_um * blur < IN_FOCUS

        self.views, self.lattices, self.cycles = [], [], []
        for axis, band in enumerate(self.bands):
            self.cycles.append([band * side.width[axis].min() for side in (self.sources, self.detectors)])
            step = 1 / (band * quadrature.sampling_rate(error, *self.cycles[-1]))
            source, detector, own = self.sources, self.detectors, self.detectors.sine[axis] * (correction == "each")
            low, high = (
                outermost(source.sine[axis] + sign * source.width[axis] / 2)
                + outermost(detector.sine[axis] - own + sign * detector.width[axis] / 2)
                for sign, outermost in ((-1, np.min), (1, np.max))
            )
            self.views.append((low + high) / 2 + (own if correction == "each" else np.zeros(1)))
            self.lattices.append(centred(2 * (math.ceil((high - low) / step / 2) + MARGIN + 1), step))
        is_sharp = space.pitch_um * blur < IN_FOCUS  # else the paths between neighbours differ by more
        self.coherent_share = min(1, COHERENT_WIDTHS / max(np.min(self.cycles), 1)) if is_sharp else 1
        (rows, columns), (down, across), self.fields = space.shape, map(len, self.lattices), len(self.views[0])
        self.cost = (2.0 if self.in_focus else 8.0) * self.fields * rows * across * (columns + down)

    @cached_property
    def error(self) -> float:
        """The rms error of T, relative to its mean, that the small-angle model has for a random mask."""
        rng, at_um, miss_um, dimming = np.random.default_rng(0), self.probes_um, 0.0, 0.0
        for side, falloff in ((self.sources, 1), (self.detectors, 2)):
            some = rng.permutation(np.resize(rng.permutation(len(side.path_um)), 1000))
            rms_um = np.sqrt(side.mean_square_um2[some, None, None])
            dimming += np.mean(((rms_um / side.paths_um(some, at_um)) ** falloff - 1) ** 2)
            if side is self.sources or self.correction != "each":
                miss_um += side.aberration_um(some, at_um) - side.spherical_um(at_um) * (self.correction != "none")
        miss_rad = 2 * np.pi * np.asarray(miss_um) / self.wavelength_um
        # Two bounds on the phase error between apertures whose fields add. The second is for wide boxes, behind which
        # only near neighbours do.
        between_any = 2 * np.var(miss_rad, axis=(1, 2)).mean()
        between_near = sum(
            quadrature.mean_square_frequency(*cycles) * np.mean((PROBES * np.gradient(miss_rad, axis=1 + axis)) ** 2)
            for axis, cycles in enumerate(self.cycles)
        )
        # Means over speckle average a small misfit away, but not one that moves the light elsewhere.
        contrast = max(0.25, math.prod(quadrature.speckle_contrast(*cycles) for cycles in self.cycles))
        return math.sqrt(min(between_any, between_near) + 2 * dimming) * contrast

    def bytes(self, surfaces: int) -> tuple[float, float]:
        """The memory of one wavelength's tables, and that of the work."""
        counts, apertures = list(map(len, self.lattices)), math.prod(self.space.shape)
        filters = [len(a) * len(b) for a, b in zip(self.sources.sine, self.detectors.sine, strict=True)]
        entries = len(self.space.sources) * len(self.space.detectors) if self.separate else math.prod(filters)
        making = max(130.0 * count * (count + rows) for count, rows in zip(counts, filters, strict=True))
        using = 24.0 * entries + (48.0 + 12 * self.fields) * math.prod(counts) + 12.0 * filters[0] * counts[1]
        tables = (
            self.fields * (sum(counts) + sum(self.space.shape)) if self.in_focus else np.dot(counts, self.space.shape)
        )
        return 8.0 * float(tables), making + surfaces * (using + 100.0 * apertures) + 12.0 * self.fields * apertures

    def shared(self) -> PointSpread:
        filters, source, detector = [], self.sources, self.detectors
        for axis, (band, lattice) in enumerate(zip(self.bands, self.lattices, strict=True)):
            centres = np.add.outer(detector.sine[axis] - self.views[axis], source.sine[axis])
            widths = np.broadcast_arrays(detector.width[axis][:, None], source.width[axis])
            weights = quadrature.lattice_weights(lattice, band, centres.ravel(), *map(np.ravel, widths))
            weights = weights[:, _outwards(len(lattice)).ravel()] if self.in_focus else weights
            filters.append(jnp.asarray(weights.reshape(*centres.shape, -1)))
        aberration_um = None if self.correction == "none" else jnp.asarray(self._aberration_um())
        return PointSpread(self.box_filters(), filters, aberration_um)

    def box_filters(self) -> BoxFilters:
        source, detector = self.sources, self.detectors
        falloff = 1 / source.mean_square_um2, (detector.distance_um / detector.mean_square_um2) ** 2
        in_source, in_detector = ([jnp.asarray(index) for index in side.index] for side in (source, detector))
        return BoxFilters(in_source, in_detector, list(map(jnp.asarray, falloff)), self.separate)

    @property
    def apertures_um(self) -> np.ndarray:
        return _grid(self.space, self.space.shape)

    def spherical_um(self, at_um: np.ndarray) -> np.ndarray:
        """The aberration on the axis, of both sides together."""
        return self.sources.spherical_um(at_um) + self.detectors.spherical_um(at_um)

    def _aberration_um(self) -> np.ndarray:
        at_um = self.apertures_um
        if self.correction == "axis":
            return self.spherical_um(at_um)[None]
        incoming_um, detector = self.sources.spherical_um(at_um), self.detectors
        each_um = (incoming_um + detector.aberration_um(np.array([i]), at_um) for i in range(self.fields))
        return np.concatenate([path_um.astype(jnp.result_type(float)) for path_um in each_um])

    def tables(self, wavelength_um: float, shifts_um: np.ndarray) -> list[Transform | FocusedTransform]:
        """One wavelength's tables, for the layer at each (y, x) off the axis."""
        one = self._focused if self.in_focus else self._defocused
        by_shift = ([one(axis, wavelength_um, by_um[axis]) for axis in (0, 1)] for by_um in shifts_um)
        if not self.in_focus:
            return [Transform(jnp.asarray(y), jnp.asarray(x), jnp.asarray(wavelength_um, float)) for y, x in by_shift]
        by_kind = ([list(map(jnp.asarray, pair)) for pair in zip(y, x, strict=True)] for y, x in by_shift)
        return [FocusedTransform(a, b, c, jnp.asarray(wavelength_um, float)) for a, b, c in by_kind]

    def _within(self, axis: int, wavelength_um: float, frequency: np.ndarray, centre_um: np.ndarray) -> np.ndarray:
        """The mean over the apertures at `centre_um` of the chirp, and of each frequency's wave about their centres."""
        defocus, width_um = self.defocus[axis], self.width_um
        cycles = width_um * (np.abs(frequency).max() + abs(defocus) * (centre_um[-1] + width_um) / wavelength_um)
        nodes, weights = quadrature.gauss_nodes(int(1.7 * cycles) + 4)
        chirp = np.exp(1j * np.pi * defocus * (centre_um + width_um * nodes[:, None]) ** 2 / wavelength_um)
        return (weights * np.exp(-2j * np.pi * np.multiply.outer(frequency, width_um * nodes))) @ chirp

    def _defocused(self, axis: int, wavelength_um: float, shift_um: float) -> np.ndarray:
        frequency = (self.views[axis] + self.lattices[axis] - shift_um * self.curvature[axis]) / wavelength_um
        centre_um = centred(self.space.shape[axis], self.space.pitch_um)
        within = self._within(axis, wavelength_um, frequency, centre_um)
        return within * np.exp(-2j * np.pi * np.outer(frequency, centre_um))

    def _focused(self, axis: int, wavelength_um: float, shift_um: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        middle, lattice = self.views[axis][:, None] - shift_um * self.curvature[axis], self.lattices[axis]
        centre_um = centred(self.space.shape[axis], self.space.pitch_um)
        before = np.exp(1j * np.pi * centre_um * (self.defocus[axis] * centre_um - 2 * middle) / wavelength_um)
        frequency = (middle[..., None] + lattice[_outwards(len(lattice))]) / wavelength_um
        step_rad = 2 * np.pi * (lattice[1] - lattice[0]) * self.space.pitch_um / wavelength_um
        return before, np.sinc(frequency * self.width_um) ** 2, np.asarray(step_rad)


def _outwards(count: int) -> np.ndarray:
    """The indices of the lower and the upper half of an even count, each from the middle."""
    return np.stack([np.arange(count // 2)[::-1], np.arange(count // 2, count)])


def small_angles(
    space: FreeSpace, wavelength_um: float, error: float, *, training: bool, tolerated: float = 0.0
) -> SmallAngles | None:
    """The cheapest choices for one layer whose error is under 1%, or None.

    A PSF for each detector is dear, so before that it accepts the `tolerated` error from one for all.
    """
    detectors = len(space.detectors)
    is_grid = math.prod(len(axis.centre_um) for axis in space.detectors.axes) <= 2 * detectors
    # Shared filters are several times cheaper, and their directions a little less exact.
    filters = [False] if detectors > MOST_SEPARATE else [False, True] if training and is_grid else [True]
    ways: list[tuple[bool, Correction, float]] = [(separate, "none", LARGEST_ERROR) for separate in filters]
    ways += [(separate, "axis", max(LARGEST_ERROR, tolerated)) for separate in filters]
    ways += [(True, "each", LARGEST_ERROR)] * (detectors <= MOST_SEPARATE)
    for separate, correction, largest in ways:
        choice = SmallAngles(
            space, wavelength_um, error if training else error / 4, separate=separate, correction=correction
        )
        if (choice.in_focus or correction != "each") and choice.error < largest:
            return choice
    return None
