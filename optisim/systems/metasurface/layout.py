"""Where a metasurface's sources, apertures and detectors are, and the plans for summing between them."""

import math
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from optisim import devices
from optisim.physics.diffraction import plan_geometry
from optisim.physics.grids import centred, filled_square, grid_points, square_side
from optisim.physics.propagation import TABLE_ENTRIES
from optisim.physics.stack import plan_stack
from optisim.systems.metasurface.settings import MetasurfaceSettings

SPECTRUM_STEP = 0.004
# A misaligned surface is planned in this many directions, and each draw takes one.
DIRECTIONS = 8


class Layout:
    """The positions for images of (height, width) pixels, and for `detectors` shared between the surfaces."""

    def __init__(self, config: MetasurfaceSettings, image_shape: tuple[int, ...], detectors: int) -> None:
        self.config, self.image_shape, self.detectors = config, image_shape, detectors
        self.width_um = square_side(config.apertures) * config.pitch_um
        self.source_pitch_um = self.width_um / max(image_shape)
        self.speckle_um = (
            config.wavelength_um * math.hypot(config.detector_distance_um, self.width_um / 2) / self.width_um
        )
        # A detector is sampled about twice for each grain of speckle.
        self.samples = 1 + math.ceil(2 * config.detector_size_um / self.speckle_um)
        self.wavelengths = config.wavelengths or 1 + math.ceil(config.bandwidth / SPECTRUM_STEP)

    @property
    def source_um(self) -> np.ndarray:
        return grid_points(self.image_shape, self.source_pitch_um, -self.config.source_distance_um)  # type: ignore[arg-type]

    @cached_property
    def aperture_um(self) -> np.ndarray:
        return filled_square(self.config.apertures, self.config.pitch_um)

    @property
    def detector_um(self) -> np.ndarray:
        """The detectors' positions, which are the same behind each surface."""
        config, count = self.config, self.detectors // self.config.surfaces
        return detector_pattern(count, config.detector_spread * self.width_um, config.detector_distance_um)

    @property
    def wavelength_ratios(self) -> np.ndarray:
        """Each sampled wavelength divided by the design wavelength."""
        return (1 + self.config.wavelength_error) * (
            1 + centred(self.wavelengths, self.config.bandwidth / self.wavelengths)
        )

    def plans(self) -> PyTree:
        """The geometry for each direction of misalignment and each wavelength, with an axis for either if several."""
        config = self.config
        within = grid_points((self.samples,) * 2, config.detector_size_um / self.samples)
        points = (self.detector_um[:, None] + within).reshape(-1, 3)

        def plan(angle: float, ratio: float) -> PyTree:
            aperture_um = self.aperture_um + config.misalignment_um * np.array([np.cos(angle), np.sin(angle), 0])
            arguments: Any = self.source_um, aperture_um, points, ratio * config.wavelength_um
            if not config.needs_stack:
                return plan_geometry(
                    *arguments, coherence=config.coherence, method="fft" if config.misalignment_um else "auto"
                )
            spacing_um = config.layer_spacing_um * (config.layers > 1)
            return plan_stack(*arguments, layer_spacing_um=spacing_um, aperture_area_um2=config.aperture_area_um2)

        angles = np.linspace(0, 2 * np.pi, DIRECTIONS if config.misalignment_um else 1, endpoint=False)
        return _stacked([_stacked([plan(angle, ratio) for ratio in self.wavelength_ratios]) for angle in angles])

    def training_bytes(self, batch_size: int) -> float:
        """Peak memory: a few fields for each detector over the apertures and sources, and the stored tables."""
        config, sources = self.config, math.prod(self.image_shape)
        fields = self.detectors * self.samples**2
        periods = math.gcd(square_side(config.apertures), max(self.image_shape))
        table = min(TABLE_ENTRIES, config.apertures * sources * min(1, 4 / periods**2))
        plans = self.wavelengths * (DIRECTIONS if config.misalignment_um else 1)
        working = 100.0 * fields * (config.apertures * config.layers + sources) + 500.0 * config.apertures
        partly_coherent = 40.0 * fields * sources * max(batch_size, 1000) * bool(config.coherence_length_um)
        return (
            working / devices.processes()
            + partly_coherent
            + 24.0 * plans * table
            + (plans - 1) * 32.0 * fields * config.apertures
        )


def _stacked(plans: list[PyTree]) -> PyTree:
    """One plan as it is, or several with a leading axis to map over."""
    return plans[0] if len(plans) == 1 else jax.tree.map(lambda *tables: jnp.stack(tables), *plans)


def detector_pattern(count: int, radius_um: float, z_um: float) -> np.ndarray:
    """Detector positions: one on the axis and the rest on a circle, as in the paper; above ten, a sunflower spiral."""
    index = np.arange(count)
    if count <= 10:
        radius, angle = radius_um * (index > 0), 2 * np.pi * (index - 1) / max(1, count - 1)
    else:
        radius, angle = radius_um * np.sqrt(index / (count - 1)), index * np.pi * (3 - np.sqrt(5))
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), np.full(count, z_um)], axis=1)
