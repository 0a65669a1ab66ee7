"""The light of one image over the whole detector plane, for a picture."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from optisim.physics import diffraction, real_light
from optisim.physics.grids import grid_points
from optisim.physics.numerics import einsum, power, safe_sqrt
from optisim.physics.regions import pixels, rectangles
from optisim.physics.spectrum import lines
from optisim.systems.metasurface.areas import on_grid
from optisim.systems.metasurface.layout import Layout

POINT_PIXELS, AREA_PIXELS = 224, 96
# Of an image with more lit pixels, so many are drawn at random, in proportion to their light.
MOST_SOURCES = 256
MOST_OPERATIONS = 2e11


def detector_plane(layout: Layout, design: dict[str, np.ndarray], image: np.ndarray) -> tuple[np.ndarray, float, str]:
    """The intensity behind the first surface at the design wavelength, the side that it spans, and what it shows."""
    reach_um = np.abs(design["detector_um"][:, :2]) + design["detector_width_um"] / 2
    width_um = max(layout.width_um, 2.2 * float(reach_um.max()))
    brightness = image.reshape(-1, image.shape[-1]).mean(axis=1)
    lit = np.flatnonzero(brightness >= min(brightness.max(), np.finfo(np.float32).tiny))
    if layout.config.is_points:
        return _from_points(layout, design, lit, brightness[lit], width_um)
    return _from_areas(layout, design, lit, brightness[lit], width_um)


def _from_points(layout: Layout, design: Any, lit: np.ndarray, brightness: np.ndarray, width_um: float) -> Any:
    config = layout.config
    # The plane's pixels are a whole number of apertures apart, which keeps the sum a convolution.
    pixel_um = min(config.pitch_um * math.ceil(width_um / config.pitch_um / POINT_PIXELS), layout.width_um)
    side = min(32 if config.train_apertures else POINT_PIXELS, max(2, round(width_um / pixel_um)))
    pixel_um = width_um / side if config.train_apertures else pixel_um
    plane = diffraction.plan_plane(
        layout.source_um[lit],
        design["aperture_um"],
        grid_points((side, side), pixel_um, config.detector_distance_um),
        config.wavelength_um,
        coherence=config.coherence,
        layer_spacing_um=config.layer_spacing_um * (config.layers > 1),
    )
    absorption = -1j * np.log(np.maximum(design["amplitude"][0], 1e-9)) if "amplitude" in design else 0
    behind = jax.jit(diffraction.plane_intensity)(plane, design["phase_rad"][0] + absorption, brightness)
    return np.asarray(behind).reshape(side, side), side * pixel_um, "from point sources"


def _from_areas(layout: Layout, design: Any, lit: np.ndarray, brightness: np.ndarray, width_um: float) -> Any:
    config, side = layout.config, AREA_PIXELS
    is_coherent, is_real = config.coherence == "coherent", config.coherence == "fully-incoherent"
    choices: dict[str, Any] = {"samples": 1, "method": "rough", "moving_apertures": config.train_apertures}
    choices["reads"] = "field" if is_coherent else "real" if is_real else "intensity"

    def planned(lit: np.ndarray) -> real_light.Planner:
        space = layout.space(
            rectangles(layout.source_um[lit], layout.source_width_um), pixels((side,) * 2, width_um / side)
        )
        return real_light.Planner(replace(space, misalignment_um=0.0), lines(config.wavelength_um), **choices)

    cost = planned(lit).cost / MOST_OPERATIONS
    if is_coherent:  # a field starts from each of the picture's pixels
        side = max(4, min(side, int(side / cost**0.5)))
    elif (most := max(8, min(MOST_SOURCES, int(len(lit) / cost)))) < len(lit):
        counts = np.random.default_rng(0).multinomial(
            most, (brightness + 1e-30) / np.sum(brightness + 1e-30, dtype=float)
        )
        lit, brightness = lit[counts > 0], counts[counts > 0].astype(float)
    masks = design.get("amplitude", 1.0) * np.exp(1j * design["phase_rad"])
    masks = on_grid(layout, (np.abs(masks) ** 2 if is_real else masks)[:1].reshape(1, config.layers, -1))
    moves = {}
    if config.train_apertures:
        moves["aperture_move_um"] = on_grid(layout, (design["aperture_um"] - layout.aperture_um)[:, :2], 0)

    @jax.jit
    def intensity(plan: real_light.LightPlan, masks: Any, moves: Any) -> Any:
        if is_coherent:
            fields = real_light.source_fields(plan, masks, jax.random.key(0), **moves)[:, 0]
            return power(einsum("s,asp->ap", safe_sqrt(brightness), fields)).sum(axis=0)
        return einsum("s,sp->p", brightness, real_light.transfer_matrix(plan, masks, jax.random.key(0), **moves)[0])

    behind = np.asarray(intensity(planned(lit).plan(), masks, moves)).reshape(side, side)
    return behind, width_um, f"{'coherent' if is_coherent else 'incoherent'}, from sampled points"
