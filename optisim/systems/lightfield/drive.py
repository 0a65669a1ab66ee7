"""A light field's controls as the grey levels that its panels are driven with."""

from collections.abc import Mapping
from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from optisim.data.luts import TransmissionLut
from optisim.errors import OptisimError
from optisim.layers.optics import Writer
from optisim.output.panel import SUFFIXES, Panel
from optisim.physics.numerics import straight_through
from optisim.systems.lightfield.settings import LightFieldSettings


def through_lut(lut: TransmissionLut, controls: ArrayLike) -> tuple[Array, Array]:
    """The grey levels whose transmissions are nearest the controls' sin²(πp/2), and the controls that equal them."""
    grey, transmission = lut.levels
    order = np.argsort(transmission, kind="stable")
    between = (transmission[order][1:] + transmission[order][:-1]) / 2
    nearest = jnp.asarray(order)[jnp.searchsorted(between, jnp.sin(jnp.pi / 2 * controls) ** 2)]
    made = jnp.asarray(2 / np.pi * np.arcsin(np.sqrt(transmission)))[nearest]
    return jnp.asarray(grey)[nearest], straight_through(jnp.asarray(controls), made)


def picture_writers(config: LightFieldSettings) -> dict[str, Writer]:
    """A picture has the run's own drive levels, or else the look-up table's or those of its bits."""

    def levels(panel: Panel) -> int:
        own = config.drive_bits
        return 2**own * bool(own) if config.lut else 2 ** min(own or panel.depth(), panel.depth())

    return {suffix: Writer(partial(_pictures, config.lut, suffix), levels, Panel) for suffix in SUFFIXES}


def _pictures(
    lut: TransmissionLut, suffix: str, design: Mapping[str, np.ndarray], levels: int, panel: Panel
) -> dict[str, bytes]:
    """A row of tiles for each layer with a tile for each panel or, given the panel's size, a file for each tile."""
    bits = panel.depth(lut.bits if lut else 0)
    if levels > 2**bits and not lut:
        raise OptisimError(f"a picture of {bits} bits holds at most {2**bits} drive levels, not {levels}")
    grey = design["grey"] if lut else np.rint((2**bits - 1) * design["controls"])
    if not panel.shape:
        return {"": panel.encode(np.concatenate([np.concatenate(layer, axis=1) for layer in grey]), bits, suffix)}
    tiles = np.ndindex(*grey.shape[:2])
    return {f"layer{i + 1}-panel{j + 1}": panel.encode(grey[i, j], bits, suffix) for i, j in tiles}
