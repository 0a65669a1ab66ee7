"""A trained bench as arrays and as a table, which make sense without optisim."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optisim.errors import OptisimError
from optisim.physics import diffraction
from optisim.systems.metasurface import making
from optisim.systems.metasurface.layout import Layout
from optisim.systems.metasurface.settings import MetasurfaceSettings

# A spectrum is written as at most this many wavelengths.
SPECTRUM_ROWS = 101


def by_layer(config: MetasurfaceSettings, part: Literal["phase", "amplitude"], values: Any, otherwise: int) -> Array:
    """A part of the masks by (surface, layer, aperture), with `otherwise` on the layers that do not train it."""
    shape, layers = (config.surfaces, config.layers, config.apertures), config.layers_with(part)
    if values is None:
        return jnp.full(shape, otherwise, float)
    values = jnp.reshape(values, (config.surfaces, len(layers), config.apertures))
    return values if values.shape == shape else jnp.full(shape, otherwise, values.dtype).at[:, layers].set(values)


def in_levels(config: MetasurfaceSettings, params: PyTree, levels: int) -> PyTree:
    """The parameters with phases and amplitudes that each take only so many values."""
    if config.phase_levels not in (0, levels):
        raise OptisimError(f"this run was trained for {config.phase_levels} levels, not {levels}")
    rounded = {"amplitude": np.rint(params["amplitude"] * (levels - 1)) / (levels - 1)} if "amplitude" in params else {}
    if "phase_rad" in params:
        rounded["phase_rad"] = np.asarray(diffraction.in_levels(jnp.asarray(params["phase_rad"]), levels))
    return params | rounded


def arrays(layout: Layout, params: PyTree) -> dict[str, np.ndarray]:
    """The arrays of the `.npz` file."""
    config, phase = layout.config, params.get("phase_rad")
    phase = in_levels(config, params, config.phase_levels)["phase_rad"] if config.phase_levels else phase
    shape = (config.surfaces, *(config.layers,) * (config.layers > 1), config.apertures)
    phase = np.mod(np.asarray(by_layer(config, "phase", phase, 0), np.float64), 2 * np.pi).reshape(shape)

    def placed(name: str, planned_um: np.ndarray) -> np.ndarray:
        return planned_um + np.pad(params[name], ((0, 0), (0, 1))) if name in params else planned_um

    found = {name: getattr(config, name) for name in ("wavelength_um", "coherence", "pitch_um", "surface_shape")} | {
        "source_um": layout.source_um,
        "source_width_um": layout.source_width_um,
        "aperture_um": placed("aperture_move_um", layout.aperture_um),
        "aperture_width_um": config.aperture_width * config.pitch_um,
        "point_apertures": layout.point_apertures,
        "detector_um": placed("detector_move_um", layout.detector_um),
        "detector_width_um": layout.detector_width_um,
        "phase_rad": phase,
    }
    if config.layers > 1:
        found["layer_spacing_um"] = config.gaps_um or config.layer_spacing_um
    found |= {name: value for name in ("dispersion_per_um", "coherence_length_um") if (value := getattr(config, name))}
    if config.focal_lengths_um:
        found["focal_length_um"] = config.focal_lengths_um
    if "amplitude" in params:
        found["amplitude"] = by_layer(config, "amplitude", params["amplitude"], 1).reshape(shape)
    if config.has_other_wavelengths:
        wavelength_um, weight = np.stack([spectrum.binned(SPECTRUM_ROWS) for spectrum in config.spectra], axis=1)
        channels = slice(None) if config.colour else 0
        found |= {
            "spectrum_um": wavelength_um[channels],
            "spectrum_weight": (weight.T * layout.channel_powers).T[channels],
        }
    if index := config.dielectric_index:
        found |= {
            "index": index,
            "thickness_um": phase * float(diffraction.thickness_um(1.0, config.wavelength_um, index)),
        }
    found |= _as_made(config, found)
    return {name: np.asarray(value) for name, value in found.items()}


def _as_made(config: MetasurfaceSettings, design: dict[str, Any]) -> dict[str, Any]:
    """What a material, atoms or a look-up table make of the wanted phases, and how that changes with wavelength."""
    wanted, lit_um = design["phase_rad"], np.asarray(design.get("spectrum_um", [config.wavelength_um]))
    has_phases = np.isin(np.arange(config.layers), config.layers_with("phase"))[:, None]
    if elements := making.elements_of(config):
        chosen = np.asarray(elements.choose(wanted))
        phase = np.asarray(elements.phase_rad(config.wavelength_um), complex)[chosen] * has_phases
        by_wavelength = np.exp(1j * np.asarray(jax.vmap(elements.phase_rad)(lit_um.ravel())))
        label = elements.label if config.atoms else elements.label.astype(int)
        found = {
            "size_um" if config.atoms else "grey": label[chosen] * has_phases,
            "phase_rad": np.mod(phase.real, 2 * np.pi),
            "element": np.where(has_phases, chosen, -1),
            "element_transmission": by_wavelength.reshape(*lit_um.shape, -1),
        }
    elif config.material:
        phase = wanted * (config.material.index_at(config.wavelength_um) - 1) / (config.dielectric_index - 1)
        found = {"spectrum_index": config.material.index_at(lit_um)}
    else:
        return {}
    return found | ({"amplitude": design.get("amplitude", 1) * np.exp(-phase.imag)} if phase.imag.any() else {})


def table(layout: Layout, params: PyTree) -> dict[str, Any]:
    """The columns of the `.csv` file, with a row for each aperture."""
    config, design = layout.config, arrays(layout, params)
    surface, layer, aperture = np.indices((config.surfaces, config.layers, config.apertures)).reshape(3, -1)
    x_um, y_um, _ = design["aperture_um"][aperture].T
    made: dict[str, Any] = {
        name: design[name].ravel()
        for name in ("phase_rad", "thickness_um", "amplitude", "size_um", "grey")
        if name in design
    }
    return {"surface": surface, "layer": layer, "x_um": x_um, "y_um": y_um, **made}
