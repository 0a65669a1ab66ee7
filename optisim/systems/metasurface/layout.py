"""Where a bench's sources, apertures and detectors are, how wide they are, and what light they get."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from optisim.physics.freespace import FreeSpace
from optisim.physics.grids import filled_square, grid_points
from optisim.physics.regions import Regions, pixels, rectangles
from optisim.systems.metasurface.settings import MetasurfaceSettings


class Layout:
    """The positions for images of (height, width) pixels, and for `detectors` shared between the surfaces."""

    def __init__(self, config: MetasurfaceSettings, image_shape: tuple[int, ...], detectors: int) -> None:
        self.config, self.image_shape, self.detectors = config, image_shape[:2], detectors
        self.width_um = max(config.surface_shape) * config.pitch_um
        filling_um = min(np.divide(config.surface_shape, self.image_shape)) * config.pitch_um
        self.source_pitch_um = config.pixel_um or float(filling_um)
        self.speckle_um = (
            config.wavelength_um * math.hypot(config.detector_distance_um, self.width_um / 2) / self.width_um
        )
        self.source_width_um = config.source_width * self.source_pitch_um * (not config.is_points)
        self.point_apertures = config.point_apertures or config.is_points

    @property
    def source_um(self) -> np.ndarray:
        return grid_points(self.image_shape, self.source_pitch_um, -self.config.source_distance_um)  # type: ignore[arg-type]

    @cached_property
    def aperture_um(self) -> np.ndarray:
        config = self.config
        if config.aperture_rows:
            return grid_points(config.surface_shape, config.pitch_um)
        return filled_square(config.apertures, config.pitch_um)

    @property
    def detector_um(self) -> np.ndarray:
        """The detectors' centres, which are the same behind each surface."""
        config, count = self.config, self.detectors // self.config.surfaces
        if config.regions_um:
            centre_um = np.reshape(config.regions_um, (-1, 4))[:, :3] * [1, 1, 0]
        elif config.camera_pixels:
            pitch_um = config.detector_pitch_um or config.detector_size_um or config.pitch_um
            centre_um = grid_points(config.camera_pixels, pitch_um)  # type: ignore[arg-type]
        elif config.detector_pitch_um:
            centre_um = filled_square(count, config.detector_pitch_um)
        else:
            centre_um = detector_pattern(count, config.detector_spread * self.width_um, 0)
        return centre_um + np.array([0, 0, config.detector_distance_um])

    @property
    def detector_width_um(self) -> np.ndarray:
        """One side for all, which is 0 for points, or the sides of each along x and y."""
        config = self.config
        if config.regions_um:
            sides_um = np.reshape(config.regions_um, (-1, 4))[:, 2:]
            return sides_um if np.ptp(sides_um) else sides_um[0, 0]
        return np.asarray(
            config.detector_size_um or config.pitch_um * (not (config.point_detectors or config.is_points))
        )

    @property
    def detector_area_um2(self) -> np.ndarray:
        """Of each detector. A point counts as one pitch square."""
        sides_um = np.broadcast_to(self.detector_width_um, (self.detectors // self.config.surfaces, 2))
        return np.where(sides_um > 0, sides_um, self.config.pitch_um).prod(axis=1)

    @property
    def gaps_um(self) -> tuple[float, ...]:
        """From the image to the first layer, between the layers, and from the last to the detectors."""
        config = self.config
        between = config.gaps_um or (config.layer_spacing_um,) * (config.layers - 1)
        return config.source_distance_um, *between, config.detector_distance_um

    @property
    def reading_scale(self) -> float:
        """What multiplies intensities in µm⁻⁴, so that behind random phases a reading is about the image's mean."""
        config = self.config
        if not config.has_unit_readings:
            return 1.0
        lit = (config.apertures * math.prod(self.image_shape)) / (self.gaps_um[0] * self.gaps_um[-1]) ** 2
        fill, spread_um2 = config.aperture_width**2, config.wavelength_um * np.array(self.gaps_um[1:-1])
        return float(
            1 / lit / np.prod(np.minimum(fill, config.apertures * (config.aperture_area_um2 / spread_um2) ** 2))
        )

    def space(self, sources: Regions | None = None, detectors: Regions | None = None) -> FreeSpace:
        """The bench, with its own sources and detectors or with others."""
        config = self.config
        shape: Any = self.image_shape
        return FreeSpace(
            sources or pixels(shape, self.source_pitch_um, self.source_width_um),
            config.surface_shape,
            config.pitch_um,
            config.aperture_width * config.pitch_um,
            detectors or rectangles(self.detector_um, self.detector_width_um),
            self.gaps_um,
            config.focal_lengths_um * (config.coherence != "fully-incoherent"),
            self.point_apertures,
            config.misalignment_um,
        )

    @property
    def channel_powers(self) -> np.ndarray:
        """Each channel's share of a white pixel's power."""
        powers = np.array((self.config.spectrum_weights or (1, 1, 1)) if self.config.colour else (1,))
        return powers / powers.sum()


def detector_pattern(count: int, radius_um: float, z_um: float) -> np.ndarray:
    """Detector positions: one on the axis and the rest on a circle, as in the paper; above ten, a sunflower spiral."""
    index = np.arange(count)
    if count <= 10:
        radius, angle = radius_um * (index > 0), 2 * np.pi * (index - 1) / max(1, count - 1)
    else:
        radius, angle = radius_um * np.sqrt(index / (count - 1)), index * np.pi * (3 - np.sqrt(5))
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), np.full(count, z_um)], axis=1)


def grid_sites(aperture_um: np.ndarray, shape: Any, pitch_um: Any) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each aperture, which lies on or near a site of a centred grid."""
    row, column = np.rint(aperture_um[:, 1::-1] / pitch_um + np.subtract(shape, 1) / 2).astype(int).T
    return row, column


def on_sites(design: Mapping[str, np.ndarray], values: np.ndarray, empty: float) -> np.ndarray:
    """A value for each aperture of an exported design, by rows and columns, with `empty` where there is no aperture."""
    grid = np.full(design["surface_shape"], empty, float)
    grid[grid_sites(design["aperture_um"], grid.shape, design["pitch_um"])] = values
    return grid
