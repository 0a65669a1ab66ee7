"""A stepped metasurface as a solid. Several surfaces or layers lie side by side along x."""

import numpy as np

from optisim.errors import OptisimError
from optisim.memory import require_memory
from optisim.physics.grids import centred
from optisim.systems.metasurface import drawing
from optisim.systems.metasurface.drawing import CORNERS, Design
from optisim.systems.metasurface.layout import grid_sites
from optisim.systems.metasurface.settings import MetasurfaceSettings


def stl_bytes(config: MetasurfaceSettings, design: Design, levels: int) -> bytes:
    """A closed solid for each surface, in micrometres: a slab one pitch thick, with a pillar for each aperture."""
    drawing.require_phases_alone(config, ".stl")
    if config.atoms or config.lut:
        raise OptisimError("an .stl file holds thicknesses, which a design with atoms or a lut does not have")
    if "thickness_um" not in design:
        raise OptisimError(
            f"a thickness needs a material, and none is known at {design['wavelength_um']:g} µm: give --material"
        )
    if design["aperture_width_um"] == design["pitch_um"]:
        raise OptisimError(
            "an .stl file draws separate pillars, and these apertures are gapless: export a .gds or .csv"
        )
    require_memory(4000.0 * design["thickness_um"].size, "this solid", "export a .gds instead")
    reach_um, feature_um = (
        drawing.extent_um(design),
        min(config.aperture_width, 1 - config.aperture_width) * config.pitch_um,
    )
    drawing.require_resolved(float(np.spacing(np.float32(reach_um))), feature_um, reach_um, ".stl")
    solids = [
        _solid(design, thickness) + np.array([x_um, 0, 0])
        for thickness, x_um in zip(*drawing.side_by_side(design, "thickness_um"), strict=True)
    ]
    quads = np.concatenate(solids)
    triangles = np.concatenate([quads[:, [0, 1, 2]], quads[:, [0, 2, 3]]])
    normal = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    records = np.zeros(len(triangles), [("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
    records["normal"], records["corners"] = normal / np.linalg.norm(normal, axis=1, keepdims=True), triangles
    return b"optisim metasurface, in micrometres".ljust(80) + len(records).to_bytes(4, "little") + records.tobytes()


def _solid(design: Design, thickness_um: np.ndarray) -> np.ndarray:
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
