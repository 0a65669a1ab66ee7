"""A phase mask as the picture that a modulator shows."""

from functools import partial

import numpy as np

from optisim.errors import OptisimError
from optisim.layers.optics import Writer
from optisim.output.panel import SUFFIXES, Panel
from optisim.systems.metasurface.drawing import Design, phase_masks, require_phases_alone
from optisim.systems.metasurface.layout import on_sites
from optisim.systems.metasurface.settings import MetasurfaceSettings


def picture_writers(config: MetasurfaceSettings) -> dict[str, Writer]:
    """A picture has the levels that the run was trained for, or else the look-up table's or those of its bits."""

    def levels(panel: Panel) -> int:
        return config.phase_levels or (0 if config.lut else 2 ** panel.depth())

    return {suffix: Writer(partial(_pictures, config, suffix), levels, Panel) for suffix in SUFFIXES}


def _pictures(config: MetasurfaceSettings, suffix: str, design: Design, levels: int, panel: Panel) -> dict[str, bytes]:
    """Without a look-up table, the 2ᵇ grey levels are even steps of one turn."""
    require_phases_alone(config, suffix)
    for name in (name for name in ("atoms", "material", "train_apertures") if getattr(config, name)):
        raise OptisimError(f"a modulator cannot show a design with {name}: export a .gds or a .csv instead")
    bits = panel.depth(config.lut.bits if config.lut else 0)
    if levels > 2**bits and not config.lut:
        raise OptisimError(f"a picture of {bits} bits holds at most {2**bits} levels, not {levels}")
    grey = design["grey"] if config.lut else np.rint(design["phase_rad"] * 2**bits / (2 * np.pi)) % 2**bits
    masks = phase_masks(config, grey)
    return {name: panel.encode(on_sites(design, mask, 0), bits, suffix) for name, mask in masks.items()}
