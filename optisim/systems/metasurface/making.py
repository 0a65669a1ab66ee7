"""From trained masks to those that are made: in levels, with errors, and of a material, pillars or grey levels."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from optisim.data.atoms import Atoms
from optisim.data.luts import PhaseLut
from optisim.physics import diffraction
from optisim.physics.elements import Elements, as_made, plan_elements
from optisim.physics.numerics import is_on
from optisim.systems.metasurface.settings import MetasurfaceSettings

# The imperfections that change the masks alone, so that a sweep of them needs no new plan.
FAULTS = ("phase_levels", "thickness_error_rad", "etch_bias_um")


def elements_of(config: MetasurfaceSettings) -> Elements | None:
    """The pillars or the grey levels that apertures are chosen from, if they are."""
    return _elements(config.atoms or config.lut, config.wavelength_um) if config.atoms or config.lut else None


@lru_cache(maxsize=8)
def _elements(table: Atoms | PhaseLut, design_um: float) -> Elements:
    wavelength_um = table.wavelength_um or (design_um,)
    if isinstance(table, Atoms):
        phase_rad, transmission = table.tables
        return plan_elements(table.size_um, wavelength_um, phase_rad, np.sqrt(transmission), design_um)
    grey, phase_rad = table.levels
    return plan_elements(grey, wavelength_um, phase_rad[None], 1.0, design_um)


def of_thickness(config: MetasurfaceSettings, phase_rad: Array, ratio: Any) -> Array:
    """The phase of a dielectric at a wavelength over the design's. Its imaginary part is absorption."""
    if config.material:
        change = config.material.index_at(ratio * config.wavelength_um, jnp) - config.dielectric_index
    elif config.has_other_wavelengths:
        change = config.dispersion_per_um * config.wavelength_um * (ratio - 1)
    else:
        return phase_rad
    return diffraction.phase_at(phase_rad, ratio, change / (config.dielectric_index - 1))


def phases(
    config: MetasurfaceSettings, trained_rad: Array, key: PRNGKeyArray, size: Callable[[str], Any], *, training: bool
) -> Callable[[Any], Array]:
    """One draw of the phases as they are made, at a wavelength over the design's. `size` gives each of `FAULTS`."""
    (levels, error_rad, bias_um), elements = map(size, FAULTS), elements_of(config)
    if training and config.phase_noise_rad:
        error_rad = (error_rad**2 + config.phase_noise_rad**2) ** 0.5
    made = diffraction.in_levels(trained_rad, levels) if is_on(levels) else trained_rad
    trains_levels = training and config.phase_levels and config.coherence != "fully-incoherent"
    error = error_rad * jax.random.normal(key, made.shape) if is_on(error_rad) else 0

    def at(ratio: Any) -> Array:
        if elements:
            bias = bias_um if is_on(bias_um) else None
            return as_made(elements, trained_rad, made, ratio * config.wavelength_um, bias) + error
        phase = of_thickness(config, made, ratio) + error
        return phase + diffraction.unrounded_gradient(trained_rad, trained_rad - made) if trains_levels else phase

    return at
