"""The sizes at which `tolerance` tries each of a bench's imperfections."""

from typing import Any

import numpy as np

from optisim.errors import OptisimError
from optisim.layers.optics import PHOTONS, Imperfection
from optisim.systems.metasurface.layout import Layout
from optisim.systems.metasurface.settings import MetasurfaceSettings


def usual_sweeps(layout: Layout) -> dict[str, Imperfection]:
    """By name, scaled to the bench."""
    config = layout.config

    def width(name: str, values: Any) -> dict[str, Imperfection]:
        sizes = [float(f"{value:.4g}") for value in values]
        return {name: Imperfection(sizes, getattr(config, name), random=False, replan=True)}

    # A point sees the speckle move by a wavelength, and a whole pixel only what moves by a part of its width.
    scale_um = max(config.wavelength_um, layout.source_width_um)
    errors = [error for error in (0.001, 0.002, 0.005, 0.01, 0.02) if _is_covered(config, error)]
    faults = {"wavelength_error": Imperfection(errors, random=False, replan=True)} if errors else {}
    if config.layers_with("phase"):
        faults["thickness_error_rad"] = Imperfection((0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 1.0))
        faults["phase_levels"] = Imperfection((64, 32, 16, 12, 8, 4, 2), random=False)
    if config.atoms:
        biases_um = config.pitch_um / config.atoms_across * np.outer([0.004, 0.01, 0.02, 0.04, 0.08], [-1, 1])
        faults["etch_bias_um"] = Imperfection([float(f"{bias:.2g}") for bias in biases_um.ravel()], random=False)
    faults["misalignment_um"] = Imperfection([scale_um * s for s in (0.02, 0.05, 0.1, 0.2, 0.5)], replan=True)
    wider = [share for share in (0.1, 0.25, 0.5, 1.0) if share > config.source_width]
    faults |= width("source_width", wider or (0.75, 0.5, 0.25))
    if not layout.point_apertures and not config.atoms:
        faults |= width("aperture_width", config.aperture_width * np.array([0.9, 0.75]))
    if not config.placed_detectors:
        side_um = float(layout.detector_width_um)
        sides_um = side_um * np.array([1.5, 2, 3]) if side_um else layout.speckle_um * np.array([0.2, 0.45, 0.9, 1.4])
        faults |= width("detector_size_um", sides_um)
    return faults | {"photons": PHOTONS}


def _is_covered(config: MetasurfaceSettings, wavelength_error: float) -> bool:
    """Whether the material or the atoms are known at the wavelengths of this error."""
    try:
        return not (config.material or config.atoms) or bool(config.replace(wavelength_error=wavelength_error))
    except OptisimError:
        return False
