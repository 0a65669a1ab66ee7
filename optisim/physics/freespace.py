"""The geometry of a free-space bench: sources, thin layers of apertures with lenses against them, and detectors."""

from dataclasses import dataclass

import numpy as np

from optisim.physics.regions import Regions

# The far-field form of the Rayleigh–Sommerfeld integral is then within 0.3% of the whole in amplitude.
NEAREST_WAVELENGTHS = 2.0
STEEPEST_LENS = 0.5


@dataclass(frozen=True, eq=False)
class FreeSpace:
    """Planes along the axis. Plane 0 holds the sources, the next ones the layers, and the last the detectors.

    Attributes:
      sources: independent, isotropic emitters fill each.
      shape: each layer's (rows, columns) of square apertures, centred on the axis. It is opaque between them.
      pitch_um: the distance between apertures.
      aperture_width_um: their side.
      detectors: each averages the intensity over its area.
      gaps_um: from each plane to the next: one more than there are layers.
      focal_lengths_um: of an ideal, achromatic thin lens against each layer, exp(−iπ(x² + y²)/λf). 0 is no lens.
      point_apertures: whether each aperture's area acts from its centre alone.
      misalignment_um: the layers, with their lenses, may be this far off the axis.
    """

    sources: Regions
    shape: tuple[int, int]
    pitch_um: float
    aperture_width_um: float
    detectors: Regions
    gaps_um: tuple[float, ...]
    focal_lengths_um: tuple[float, ...] = ()
    point_apertures: bool = False
    misalignment_um: float = 0.0

    def __post_init__(self) -> None:
        if self.layers < 1 or not min(self.gaps_um) > 0:
            raise ValueError("gaps_um needs a positive distance before and behind each layer")
        if len(self.focal_lengths_um) not in (0, self.layers):
            raise ValueError(f"focal_lengths_um needs one value for each of the {self.layers} layers, or none")
        if min(self.shape) < 1 or not 0 < self.aperture_width_um <= self.pitch_um:
            raise ValueError("a layer needs apertures, whose width is positive and at most their pitch")

    @property
    def layers(self) -> int:
        return len(self.gaps_um) - 1

    def check_scalar(self, wavelength_um: float) -> None:
        """Refuse a bench on which the scalar sum fails at this wavelength, and might make light."""
        area_um2 = self.shape[0] * self.shape[1] * self.pitch_um**2
        source_um, nearest_um = self.gaps_um[0], min(self.gaps_um[1:])
        if source_um < wavelength_um or nearest_um < NEAREST_WAVELENGTHS * wavelength_um:
            raise ValueError(
                f"scalar optics does not hold in the near field: at {wavelength_um:.4g} µm, the image must be a "
                f"wavelength from the surface, and each gap behind a layer {NEAREST_WAVELENGTHS:g} wavelengths wide"
            )
        # The layers pass at most ∫|field|² dA over the open apertures. That is the power on them only near the axis.
        fill = (self.aperture_width_um / self.pitch_um) ** 2 if source_um >= self.pitch_um else 1
        if fill * np.log1p(area_um2 / (np.pi * source_um**2)) > 4:
            raise ValueError(
                "scalar optics does not hold at grazing angles, where it would give out more light than the source "
                f"emits: move the image further than {source_um:g} µm from a surface this wide"
            )
        for focal_um in filter(None, self.focal_lengths_um):
            if max(self.shape) * self.pitch_um / 2 > STEEPEST_LENS * abs(focal_um):
                raise ValueError(f"a thin lens of {focal_um:g} µm does not hold on a surface wider than that")

    def span_um(self, plane: int, axis: int) -> tuple[float, float]:
        """Where a plane begins and ends along y (axis 0) or x (axis 1), as seen from the layers."""
        if 0 < plane <= self.layers:
            return -self.shape[axis] * self.pitch_um / 2, self.shape[axis] * self.pitch_um / 2
        low, high = (self.detectors if plane else self.sources).axes[axis].span_um
        return low - self.misalignment_um, high + self.misalignment_um

    def gap_um(self, plane: int, neighbour: int) -> float:
        return self.gaps_um[min(plane, neighbour)]

    def reach_um(self, plane: int, neighbour: int, axis: int) -> float:
        """The largest offset along an axis between two planes."""
        return float(np.abs(np.subtract.outer(self.span_um(plane, axis), self.span_um(neighbour, axis))).max())

    def lens_per_um(self, plane: int, neighbour: int) -> float:
        """The part of a lens's power 1/f that is counted to one side. In focus, it collimates the light there."""
        if not (0 < plane <= len(self.focal_lengths_um) and self.focal_lengths_um[plane - 1]):
            return 0.0
        before, behind = self.gaps_um[plane - 1 : plane + 1]
        return before * behind / (before + behind) / self.gap_um(plane, neighbour) / self.focal_lengths_um[plane - 1]

    def _tilts(self, plane: int, neighbour: int, axis: int) -> np.ndarray:
        """The sines of rays along an axis, less the lens's deflection, by where they meet the plane."""
        here, there = (np.linspace(*self.span_um(which, axis), 33) for which in (plane, neighbour))
        offset = (here[:, None] - there)[..., None]
        across = np.array([0, self.reach_um(plane, neighbour, 1 - axis)])
        sines = offset / np.sqrt(offset**2 + across**2 + self.gap_um(plane, neighbour) ** 2)
        return sines.reshape(len(here), -1) - self.lens_per_um(plane, neighbour) * here[:, None]

    def steepest(self, plane: int, neighbour: int, axis: int) -> float:
        """The largest sine of the light between two planes, at the first: λ times its field's highest frequency."""
        return float(np.abs(self._tilts(plane, neighbour, axis)).max())

    def widest_cone(self, plane: int, neighbour: int, axis: int) -> float:
        """The largest range of sines at one spot of a plane: λ times its intensity's highest frequency."""
        return float(np.ptp(self._tilts(plane, neighbour, axis), axis=1).max())

    def path_spread_um(self) -> float:
        """A bound on how much the optical paths from one source to one detector differ."""

        def points(plane: int) -> np.ndarray:
            y, x = (np.linspace(*self.span_um(plane, axis), 5) for axis in (0, 1))
            return np.stack(np.meshgrid(y, x), axis=-1).reshape(-1, 2)

        total = 0.0
        for plane in range(self.layers + 1):
            here, there = points(plane)[:, None], points(plane + 1)
            path = np.sqrt(np.sum((here - there) ** 2, axis=-1) + self.gaps_um[plane] ** 2)
            path -= self.lens_per_um(plane, plane + 1) * np.sum(here**2, axis=-1) / 2
            path -= self.lens_per_um(plane + 1, plane) * np.sum(there**2, axis=-1) / 2
            total += np.ptp(path, axis={0: 1, self.layers: 0}.get(plane)).max()
        return float(total)
