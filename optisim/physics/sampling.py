"""Choosing the points and modes of an `AreaSum` for a bench, and making its tables."""

import math
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from optisim.physics import quadrature
from optisim.physics.area_sum import AreaSum, Crossing, DirectStart
from optisim.physics.freespace import FreeSpace
from optisim.physics.grids import centred
from optisim.physics.hops import Basis, Gap, MatrixHop, SpectralHop
from optisim.physics.regions import Intervals
from optisim.physics.waves import Wave

# Samples of a lattice beyond the outermost region.
MARGIN = 8
# More nodes than this along one side of a region or an aperture are refused before any table is made.
MOST_NODES = 4000
# Fields are computed directly if their table would be larger than this. A test uses all of them, and so allows more.
LARGE_TABLE_BYTES, TEST_ALLOWANCE = 2e8, 3


class Request(NamedTuple):
    """What is asked of a sum.

    Attributes:
      error: the relative error allowed to each approximation: of one axis of one plane, or of one gap.
      samples: random points along each side of a near region in one call, or 0 for the whole quadrature.
      reads: as in `AreaSum`.
      moving_apertures, moving_detectors: whether calls will displace them.
    """

    error: float
    samples: int = 0
    reads: Literal["intensity", "field", "real"] = "intensity"
    moving_apertures: bool = False
    moving_detectors: bool = False


class Averaged(NamedTuple):
    """One axis of some regions: its basis, the weights by (region, channel, site), and the channels in one call."""

    basis: Basis
    weights: np.ndarray
    drawn: int


class Sampling:
    """The choices for one bench, which hold at `wavelength_um` and at all longer wavelengths."""

    def __init__(self, space: FreeSpace, wavelength_um: float, request: Request) -> None:
        self.space, self.wavelength_um, self.request = space, wavelength_um, request
        needs_backwards = request.reads == "field" or request.moving_detectors
        self.backwards = needs_backwards or len(space.detectors) <= len(space.sources)
        step = -1 if self.backwards else 1
        self.planes, (self.near, self.far) = (
            list(range(space.layers + 2))[::step],
            (space.sources, space.detectors)[::step],
        )
        self.starts = [self._nodes(0, 1, self.near.axes[axis], axis, request.samples) for axis in (0, 1)]
        self.ends = min(self._endings(), key=lambda ends: min(self._costs(self._gap(space.layers, ends), ends)))
        self.gaps = [self._gap(i, self.ends) for i in range(space.layers + 1)]
        costs = [self._costs(gap, self.ends if gap is self.gaps[-1] else None) for gap in self.gaps[1:]]
        self.spectral = [False, *(by_fft < by_matrix for by_matrix, by_fft in costs)]
        start_cost = 8 * self.gaps[0].terms(wavelength_um) * math.prod(basis.size for basis in self.gaps[0].target)
        self.fields = len(self.near) * self.starts[0].drawn * self.starts[1].drawn
        self.cost = self.fields * (start_cost + sum(map(min, costs)))

    @property
    def starts_directly(self) -> bool:
        most_bytes = LARGE_TABLE_BYTES * (1 if self.request.samples else TEST_ALLOWANCE)
        is_large = self.gaps[0].bytes(self.wavelength_um, spectral=False)[0] > most_bytes
        return self.request.moving_detectors or (is_large and self.request.reads != "real")

    def _cycles(self, here: int, neighbour: int, axis: int, width_um: float, *, intensity: bool = False) -> float:
        """The most cycles of the field or the intensity across a width, on one of `planes` and towards another."""
        sine = self.space.widest_cone if intensity else self.space.steepest
        cycles = sine(self.planes[here], self.planes[neighbour], axis) * width_um / self.wavelength_um
        if 1.6 * cycles > MOST_NODES:
            raise ValueError(
                f"a width of {width_um:g} µm would need over {MOST_NODES:,} points a side: make it smaller"
            )
        return cycles

    def _nodes(self, here: int, neighbour: int, regions: Intervals, axis: int, samples: int) -> Averaged:
        """Gauss nodes in each region or, where `samples` are fewer than those, even ones to draw from."""
        cycles = self._cycles(here, neighbour, axis, regions.width_um.max(), intensity=True)
        drawn = quadrature.gauss_count(cycles, self.request.error)
        nodes, weights = quadrature.gauss_nodes(drawn)
        if 0 < samples < drawn:
            count, drawn = 2 * drawn, samples
            nodes, weights = centred(count, 1 / count), np.full(count, 1 / count)
        basis = Basis(regions.centre_um, np.outer(regions.width_um, nodes), np.eye(len(nodes)))
        return Averaged(basis, weights, drawn)

    def _endings(self) -> list[list[Averaged]]:
        """The ways to average over the far regions: nodes in each, or a lattice of the apertures' pitch over all."""
        axes = list(enumerate(self.far.axes))
        if self.request.reads == "field":
            return [[self._field_mean(regions, axis) for axis, regions in axes]]
        within = [self._nodes(-1, -2, regions, axis, 2 * self.request.samples) for axis, regions in axes]
        has_width = all(regions.width_um.min() > self.space.pitch_um / 8 for _, regions in axes)
        lattice = [self._lattice(regions, axis) for axis, regions in axes] if has_width else [None]
        return [within] if None in lattice else [within, lattice]  # type: ignore[list-item]

    def _field_mean(self, regions: Intervals, axis: int) -> Averaged:
        nodes, weights = quadrature.gauss_nodes(int(1.6 * self._cycles(-1, -2, axis, regions.width_um.max())) + 3)
        return Averaged(Basis(regions.centre_um, np.outer(regions.width_um, nodes), weights[None]), np.ones(1), 1)

    def _lattice(self, regions: Intervals, axis: int) -> Averaged | None:
        """Sites at the apertures' pitch, each with evenly spaced channels. Its weights are left for `shared`."""
        pitch_um, narrowest_um, (low, high) = self.space.pitch_um, regions.width_um.min(), regions.span_um
        cycles = self._cycles(-1, -2, axis, 1.0, intensity=True)
        drawn = count = math.ceil(
            quadrature.sampling_rate(self.request.error, cycles * narrowest_um) * cycles * pitch_um
        )
        margin_um = MARGIN * max(pitch_um / count, 0.5 / cycles)
        if 0 < (wanted := math.ceil(1.9 * self.request.samples * pitch_um / narrowest_um)) < count:
            count, drawn, margin_um = max(count, 4 * wanted), wanted, 0
        sites = math.ceil((high - low + 2 * margin_um) / pitch_um - 1e-9)
        if sites * count > 4 * MOST_NODES:
            return None
        offset_um = centred(count, pitch_um / count)[None]
        basis = Basis((low + high) / 2 + centred(sites, pitch_um), offset_um, np.eye(count), pitch_um)
        return Averaged(basis, np.zeros(0), drawn)

    def _apertures(self, here: int, neighbour: int, axis: int) -> Basis:
        """A layer's Legendre modes, as the gap towards a neighbouring plane sees them."""
        space, error = self.space, self.request.error
        width_um = space.pitch_um if self.request.moving_apertures else self._aperture_um
        before, behind = (self._cycles(here, here + side, axis, width_um) for side in (-1, 1))
        modes = quadrature.mode_count(before, behind, error)
        if self.request.moving_apertures:
            modes = quadrature.resolving_mode_count(max(before, behind), error)
        own = before if neighbour < here else behind
        nodes, weights = quadrature.gauss_nodes(max(modes, math.ceil(modes / 2 + 1.7 * own + 1.5)) if width_um else 1)
        projection = np.stack(quadrature.legendre_modes(modes, nodes)) * weights
        lens_per_um = space.lens_per_um(self.planes[here], self.planes[neighbour])
        site_um = centred(space.shape[axis], space.pitch_um)
        return Basis(site_um, width_um * nodes[None], projection, space.pitch_um, lens_per_um)

    @property
    def _aperture_um(self) -> float:
        return 0.0 if self.space.point_apertures else self.space.aperture_width_um

    def _gap(self, here: int, ends: list[Averaged]) -> Gap:
        origin: Any = tuple(
            self._apertures(here, here + 1, axis) if here else self.starts[axis].basis for axis in (0, 1)
        )
        is_last = here == self.space.layers
        target: Any = tuple(ends[axis].basis if is_last else self._apertures(here + 1, here, axis) for axis in (0, 1))
        reach_um: Any = tuple(
            max(b.nodes_um.max() - a.nodes_um.min(), a.nodes_um.max() - b.nodes_um.min(), self.wavelength_um)
            + self.space.misalignment_um
            for a, b in zip(origin, target, strict=True)
        )
        return Gap(origin, target, self.space.gap_um(*self.planes[here : here + 2]), reach_um)

    def _costs(self, gap: Gap, ends: list[Averaged] | None) -> tuple[float, float]:
        """Of carrying one field by matrix products, and by FFT."""
        share: Any = tuple(end.drawn / len(end.basis.projection) for end in ends) if ends else (1.0, 1.0)
        by_fft = gap.cost(self.wavelength_um, spectral=True, share=share) if gap.is_convolution else math.inf
        return gap.cost(self.wavelength_um, spectral=False, share=share), by_fft

    @property
    def field_entries(self) -> int:
        padding = [4 if spectral else gap.terms(self.wavelength_um) for gap, spectral in self._routes[1:]]
        return int(
            max(math.prod(b.size for b in gap.origin) * p for gap, p in zip(self.gaps[1:], padding, strict=True))
        )

    @property
    def _routes(self) -> list[tuple[Gap, bool]]:
        return list(zip(self.gaps, self.spectral, strict=True))

    def bytes(self, surfaces: int) -> tuple[float, float]:
        """The memory of one wavelength's tables, and that of the work."""
        shares = [1.0] * self.space.layers + [math.prod(end.drawn / len(end.basis.projection) for end in self.ends)]
        each = [
            gap.bytes(self.wavelength_um, spectral=spectral, share=share)
            for (gap, spectral), share in zip(self._routes, shares, strict=True)
        ]
        if self.starts_directly:
            each[0] = 0.0, 24.0 * math.prod(basis.nodes_um.size for basis in self.gaps[0].target)
        nodes = self.starts[0].drawn * self.starts[1].drawn if self.request.reads == "field" else 1
        results = 32.0 * surfaces * len(self.near) * len(self.far) * nodes
        fields = 50.0 * self.field_entries * self.space.layers
        return sum(tables for tables, _ in each), sum(work for _, work in each) + results + fields

    def shared(self) -> AreaSum:
        far_weight = [self._far_weights(end, axis) for axis, end in enumerate(self.ends)]
        return AreaSum(
            near_index=[jnp.asarray(regions.index) for regions in self.near.axes],
            near_weight=[jnp.asarray(start.weights) for start in self.starts],
            far_index=[jnp.asarray(regions.index) for regions in self.far.axes],
            far_weight=list(map(jnp.asarray, far_weight)),
            near_drawn=tuple(start.drawn for start in self.starts),
            far_drawn=tuple(end.drawn for end in self.ends),
            backwards=self.backwards,
            reads=self.request.reads,
            cell_um=(float(self.space.pitch_um), float(self._aperture_um)),
            field_entries=self.field_entries,
        )

    def _far_weights(self, end: Averaged, axis: int) -> np.ndarray:
        (centre_um, width_um, _), (sites, channels) = self.far.axes[axis], end.basis.nodes_um.shape
        if end.weights.size:
            return np.eye(sites)[:, None] * end.weights[:, None]
        at_um, step_um = end.basis.nodes_um.ravel(), self.space.pitch_um / channels
        if end.drawn < channels:  # each sample stands for its own stretch, which keeps the weights positive
            inside_um = np.clip(width_um[:, None] / 2 + step_um / 2 - np.abs(at_um - centre_um[:, None]), 0, step_um)
            weights = inside_um / inside_um.sum(axis=1, keepdims=True)
        else:
            weights = quadrature.lattice_weights(
                at_um, self._cycles(-1, -2, axis, 1.0, intensity=True), centre_um, width_um
            )
        return weights.reshape(-1, sites, channels).swapaxes(1, 2)

    def tables(self, wavelength_um: float, shifts_um: np.ndarray) -> list[Crossing]:
        """One wavelength's tables, for the layers at each (y, x) off the axis."""
        by_gap: list[list[Any]] = []
        for i, (gap, spectral) in enumerate(self._routes):
            is_first, is_last = i == 0, i == self.space.layers
            wave = Wave(wavelength_um, obliquity=int(min(self.planes[i : i + 2]) > 0))
            gain = 1 + 0j if is_first or is_last else self.space.aperture_width_um**2 / (1j * wavelength_um)
            is_direct = is_first and self.starts_directly
            factors = (
                []
                if is_direct
                else gap.factors(wave.squared() if self.request.reads == "real" else wave, self.request.error / 2)
            )
            by_gap.append([])
            for shift_um in shifts_um:
                side = "origin" if is_first else "target"
                moved = {
                    side: tuple(basis.shifted(-by) for basis, by in zip(getattr(gap, side), shift_um, strict=True))
                }
                placed = replace(gap, **moved) if is_first or is_last else gap  # type: ignore[arg-type]
                if is_direct:
                    by_gap[-1].append(_direct_start(placed, wave))
                    continue
                y, x = map(jnp.asarray, placed.plan(factors, wavelength_um, gain, spectral=spectral))
                sites: Any = tuple(len(basis.site_um) for basis in gap.target)
                by_gap[-1].append(SpectralHop(y, x, sites) if spectral else MatrixHop(y, x))
        return [Crossing(start, hops) for start, *hops in zip(*by_gap, strict=True)]


def _direct_start(gap: Gap, wave: Wave) -> DirectStart:
    def split(nodes_um: np.ndarray, axis: int, z_um: float) -> Any:
        points = np.zeros((nodes_um.size, 3))
        points[:, 1 - axis], points[:, 2] = nodes_um.ravel(), z_um * axis
        return wave.split(points).reshape(*nodes_um.shape, 2, 3)

    return DirectStart(
        [split(basis.nodes_um.T, axis, gap.distance_um) for axis, basis in enumerate(gap.origin)],
        [split(basis.nodes_um, axis, 0.0) for axis, basis in enumerate(gap.target)],
        [jnp.asarray(basis.weights(wave.wavelength_um)) for basis in gap.target],
        jnp.asarray(wave.wavelength_um, float),
        wave.obliquity,
    )
