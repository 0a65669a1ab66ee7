"""A metasurface as a lithography mask and as a solid. Several surfaces or layers lie side by side along x."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from optisim.errors import OptisimError
from optisim.memory import require_memory
from optisim.physics.grids import centred
from optisim.systems.metasurface.layout import grid_sites

SPACING = 1.25  # between the centres of neighbouring surfaces, in their widths
CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2  # anticlockwise
# A file's coordinates must resolve this share of the narrowest feature.
RESOLUTION = 0.01
FINEST_UNIT_UM = 1e-4


def _surfaces(design: Mapping[str, np.ndarray], name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each surface's values, and how far along x it lies."""
    values, columns = design[name].reshape(-1, len(design["aperture_um"])), design["surface_shape"][1]
    return values, np.arange(len(values)) * SPACING * columns * design["pitch_um"]


def _extent_um(design: Mapping[str, np.ndarray]) -> float:
    """How far from the origin the drawing reaches."""
    last_um = _surfaces(design, "phase_rad")[1][-1]
    return float(last_um + np.abs(design["aperture_um"][:, :2]).max() + design["pitch_um"])


def _require_resolved(design: Mapping[str, np.ndarray], step_um: float, suffix: str) -> None:
    if "amplitude" in design:
        raise OptisimError(f"a {suffix} file holds thicknesses, and no amplitudes: export a .csv or an .npz instead")
    width_um = float(design["aperture_width_um"])
    feature_um = min(width_um, float(design["pitch_um"]) - width_um or width_um)
    if step_um > RESOLUTION * feature_um:
        raise OptisimError(
            f"over {_extent_um(design) / 1000:.4g} mm, a {suffix} file has steps of {step_um:.2g} µm, too coarse for "
            f"features of {feature_um:.2g} µm: export a .csv instead"
        )


def gds_bytes(design: Mapping[str, np.ndarray], levels: int) -> bytes:
    """A square for each aperture, on the layer whose number is its thickness level. Level 0 is an empty aperture."""
    try:
        import gdstk
    except ImportError as error:
        raise OptisimError(".gds needs the fab extra: pip install '.[fab]' in the checkout") from error
    if levels > 256:
        raise OptisimError(f"a mask has at most 256 layers, not {levels}")
    # Coordinates are 32-bit multiples of the database unit, and would wrap.
    unit_um = max(FINEST_UNIT_UM, 10 ** np.ceil(np.log10(_extent_um(design) / (2**31 - 1))))
    _require_resolved(design, unit_um, ".gds")
    library = gdstk.Library("optisim", unit=1e-6, precision=1e-6 * unit_um)
    cell, square = library.new_cell("metasurface"), CORNERS * design["aperture_width_um"]
    for phase, x_um in zip(*_surfaces(design, "phase_rad"), strict=True):
        level = np.rint(phase * levels / (2 * np.pi)).astype(int) % levels
        for number in np.unique(level):
            first, *others = design["aperture_um"][level == number, :2] + [x_um, 0]
            polygon = gdstk.Polygon(square + first, layer=int(number))
            if others:
                polygon.repetition = gdstk.Repetition(offsets=others - first)
            cell.add(polygon)
    with tempfile.TemporaryDirectory() as folder:
        library.write_gds(Path(folder, "mask.gds"))
        return Path(folder, "mask.gds").read_bytes()


def stl_bytes(design: Mapping[str, np.ndarray], levels: int) -> bytes:
    """A closed solid for each surface, in micrometres: a slab one pitch thick, with a pillar for each aperture."""
    if "thickness_um" not in design:
        raise OptisimError(
            f"a thickness needs a material, and none is known at {design['wavelength_um']:g} µm: train with its --index"
        )
    if design["aperture_width_um"] == design["pitch_um"]:
        raise OptisimError(
            "an .stl file draws separate pillars, and these apertures are gapless: export a .gds or .csv"
        )
    require_memory(4000.0 * design["thickness_um"].size, "this solid", "export a .gds instead")
    _require_resolved(design, float(np.spacing(np.float32(_extent_um(design)))), ".stl")
    solids = [
        _solid(design, thickness) + np.array([x_um, 0, 0])
        for thickness, x_um in zip(*_surfaces(design, "thickness_um"), strict=True)
    ]
    quads = np.concatenate(solids)
    triangles = np.concatenate([quads[:, [0, 1, 2]], quads[:, [0, 2, 3]]])
    normal = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    records = np.zeros(len(triangles), [("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
    records["normal"], records["corners"] = normal / np.linalg.norm(normal, axis=1, keepdims=True), triangles
    return b"optisim metasurface, in micrometres".ljust(80) + len(records).to_bytes(4, "little") + records.tobytes()


def _solid(design: Mapping[str, np.ndarray], thickness_um: np.ndarray) -> np.ndarray:
    """Quadrilaterals, anticlockwise from outside, that meet only along whole edges."""
    pitch_um, (rows, columns) = float(design["pitch_um"]), design["surface_shape"].tolist()
    row, column = grid_sites(design["aperture_um"], (rows, columns), pitch_um)
    site = np.stack(np.meshgrid(centred(columns), centred(rows)), axis=-1).reshape(-1, 2)
    centre_um, height_um = site * pitch_um, np.zeros(len(site))
    centre_um[row * columns + column] = design["aperture_um"][:, :2]
    # A pillar too low to tell from the slab would give faces of no area.
    height_um[row * columns + column] = np.where(thickness_um > 1e-5 * pitch_um, thickness_um, 0)

    def ring(xy_um: np.ndarray, z_um: np.ndarray | float) -> np.ndarray:
        return np.concatenate([xy_um, np.broadcast_to(np.reshape(z_um, (-1, 1, 1)), (*xy_um.shape[:2], 1))], axis=2)

    def band(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.stack([low, np.roll(low, -1, axis=1), np.roll(high, -1, axis=1), high], axis=2)

    cell, pillar = site[:, None] + CORNERS, centre_um[:, None] + CORNERS * design["aperture_width_um"]
    bottom, top, foot, head = (
        ring(cell * pitch_um, -pitch_um),
        ring(cell * pitch_um, 0),
        ring(pillar, 0),
        ring(pillar, height_um),
    )
    outermost = np.any(np.abs(cell + np.roll(cell, -1, axis=1)) == (columns, rows), axis=2)
    faces = bottom[:, ::-1], band(bottom, top)[outermost], band(top, foot), band(foot, head)[height_um > 0], head
    return np.concatenate([face.reshape(-1, 4, 3) for face in faces])
