"""What the files that draw a surface share: where several surfaces lie, and what coordinates can resolve."""

from collections.abc import Mapping

import numpy as np

from optisim.errors import OptisimError
from optisim.systems.metasurface.settings import MetasurfaceSettings

Design = Mapping[str, np.ndarray]
SPACING = 1.25  # between the centres of neighbouring surfaces, in their widths
CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2  # anticlockwise
# A file's coordinates must resolve this share of the narrowest feature.
RESOLUTION = 0.01


def side_by_side(design: Design, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each surface's or layer's values, and how far along x it lies."""
    values, columns = design[name].reshape(-1, len(design["aperture_um"])), design["surface_shape"][1]
    return values, np.arange(len(values)) * SPACING * columns * design["pitch_um"]


def extent_um(design: Design) -> float:
    """How far from the origin the drawing reaches."""
    last_um = side_by_side(design, "phase_rad")[1][-1]
    return float(last_um + np.abs(design["aperture_um"][:, :2]).max() + design["pitch_um"])


def phase_masks(config: MetasurfaceSettings, values: np.ndarray) -> dict[str, np.ndarray]:
    """The values of each layer that has phases, by a name such as "surface2-layer1". One alone has the name ""."""
    layers, by_layer = config.layers_with("phase"), values.reshape(config.surfaces, config.layers, -1)

    def name(surface: int, layer: int) -> str:
        return "-".join([f"surface{surface + 1}"] * (config.surfaces > 1) + [f"layer{layer + 1}"] * (len(layers) > 1))

    return {name(surface, layer): by_layer[surface, layer] for surface in range(config.surfaces) for layer in layers}


def require_phases_alone(config: MetasurfaceSettings, suffix: str) -> None:
    if config.layers_with("amplitude"):
        raise OptisimError(f"a {suffix} file holds phases, and no amplitudes: export a .csv or an .npz instead")


def require_resolved(step_um: float, feature_um: float, reach_um: float, suffix: str) -> None:
    if step_um > RESOLUTION * feature_um:
        raise OptisimError(
            f"over {reach_um / 1000:.4g} mm, a {suffix} file has steps of {step_um:.2g} µm, too coarse for "
            f"features of {feature_um:.2g} µm: export a .csv instead"
        )
