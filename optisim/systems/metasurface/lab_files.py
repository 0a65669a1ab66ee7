"""Whether a lab's spectrum, material, atoms and look-up table suit a bench and each other."""

from typing import Any

import numpy as np

from optisim.errors import OptisimError

# So much of the light may lie in a spectrum's tails past a table's wavelengths, where its last row stands for it.
MOST_OUTSIDE = 0.01
# A table of atoms at one wavelength serves for a design this far from it.
ONE_WAVELENGTH_REACH = 0.02


def check_lab_files(config: Any) -> None:
    """Refuse `MetasurfaceSettings` whose files do not fit."""
    if len(given := [name for name in ("material", "atoms", "lut") if getattr(config, name)]) > 1:
        raise OptisimError(f"{given[0]} and {given[1]} each say how the phases are made: give only one")
    if config.spectrum and config.colour:
        raise OptisimError("one measured spectrum cannot give red, green and blue: with colour, set spectrum_um")
    if material := config.material:
        _require_within(config, f"the material {material.file}", material.wavelength_um)
        if config.dielectric_index <= 1:
            raise OptisimError(
                f"{material.file} has an index of {config.dielectric_index:.3g} at {config.wavelength_um:g} µm, and a "
                "dielectric's is above the air's 1"
            )
    if config.atoms:
        _check_atoms(config)


def _require_within(config: Any, table: str, wavelength_um: tuple[float, ...]) -> None:
    low_um, high_um = wavelength_um[0] * (1 - 1e-6), wavelength_um[-1] * (1 + 1e-6)
    known = f"{table} is known from {low_um:.4g} to {high_um:.4g} µm"
    if not low_um <= config.wavelength_um <= high_um:
        raise OptisimError(f"{known}, and wavelength_um = {config.wavelength_um:g} is outside that range")
    for lit_um, weight in config.spectra:
        if (outside := weight[(lit_um < low_um) | (lit_um > high_um)].sum()) > MOST_OUTSIDE:
            raise OptisimError(
                f"{known}, and {outside:.1%} of the light, which runs from {lit_um[0]:.4g} to {lit_um[-1]:.4g} µm, "
                "is outside that range"
            )


def _check_atoms(config: Any) -> None:
    atoms, pitch_um = config.atoms, config.pitch_um
    if len(atoms.wavelength_um) > 1:
        _require_within(config, f"the table {atoms.file}", atoms.wavelength_um)
    elif atoms.wavelength_um and abs(config.wavelength_um / atoms.wavelength_um[0] - 1) > ONE_WAVELENGTH_REACH:
        raise OptisimError(
            f"{atoms.file} is for light of {atoms.wavelength_um[0]:g} µm, and wavelength_um is {config.wavelength_um:g}"
        )
    if config.aperture_width != 1 or config.train_apertures:
        raise OptisimError("atoms fill their cells, and stay in them: leave out aperture_width and train_apertures")
    period_um, largest_um = (*atoms.period_um, pitch_um)[0], atoms.size_um[-1]
    if not np.isclose(config.atoms_across * period_um, pitch_um, rtol=1e-3):
        raise OptisimError(
            f"{atoms.file} has a period of {period_um:g} µm: make pitch_um a whole number of that, not {pitch_um:g}"
        )
    if abs(config.etch_bias_um) > period_um / 4:
        raise OptisimError(f"etch_bias_um is in micrometres, and at most a quarter of the period, {period_um:g} µm")
    if not period_um / 3 < largest_um <= period_um * (1 + 1e-6):
        raise OptisimError(
            f"the largest pillar of {atoms.file} is {largest_um:g} µm wide, and their period {period_um:g} µm: "
            "set --pitch-um, or --atoms-period-um for several pillars in an aperture, or check --atoms-unit"
        )
