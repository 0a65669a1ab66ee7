"""What an export says of ring banks: each ring's weight, and what drives its heater."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from optisim.layers.ring_chip import RingChip
from optisim.layers.weight_banks import Programmed
from optisim.output.tables import long_table

# The columns after `channel_um`, and the array of a layer that each comes from. Hardware runs lack some.
COLUMNS = {
    "target_weight": "target_weights",
    "ring_weight": "ring_weights",
    "bank_gain": "bank_gain",
    "heater_ma": "heater_ma",
    "heater_v": "heater_v",
    "scatter_rad": "scatter_rad",
}


def heater_drive(heater_mw: ArrayLike, heater_ohm: float) -> dict[str, np.ndarray]:
    """The heaters' powers, with the currents and voltages that give them in a constant resistance."""
    amperes = np.sqrt(1e-3 * np.maximum(np.asarray(heater_mw), 0) / heater_ohm)
    return {"heater_mw": np.asarray(heater_mw), "heater_ma": 1e3 * amperes, "heater_v": amperes * heater_ohm}


def layer_arrays(chip: RingChip, kernel: ArrayLike, banks: Programmed, layer: Any) -> dict[str, np.ndarray]:
    """A calibrated layer's arrays by (bank, ring), and the `kernel` that they apply."""
    target, gain = chip.targets(jnp.asarray(kernel))
    arrays = {
        **heater_drive(chip.stepped(banks.heater_mw), chip.heater_ohm),
        "target_weights": target,
        "ring_weights": banks.weights,
        "bank_gain": gain[:, 0],
        "scatter_rad": chip.scatter_rad(len(target), layer),
        "kernel": chip.as_realised(jnp.asarray(kernel), banks.weights),
    }
    return {name: np.asarray(array) for name, array in arrays.items()}


def chip_arrays(chip: RingChip) -> dict[str, np.ndarray]:
    """What all banks share. The crosstalk has a row for each ring, as the user's file does."""
    coupling_in, coupling_drop = chip.couplings
    by_ring = {"radius_um": chip.radii_um, "coupling_in": coupling_in, "coupling_drop": coupling_drop}
    return {"channel_um": chip.channel_um, **by_ring, "crosstalk_rad_per_mw": chip.heating.T}


def ring_table(chip: RingChip, layers: Mapping[str, Mapping[str, np.ndarray]]) -> dict[str, Any]:
    """A row for each ring of each layer, from the layers' exported arrays."""

    def columns(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        heater_mw = arrays["heater_mw"]
        own = {column: arrays[name].reshape(len(heater_mw), -1) for column, name in COLUMNS.items() if name in arrays}
        found = {"heater_mw": heater_mw, "channel_um": chip.channel_um, **own, "radius_um": chip.radii_um}
        return {column: np.broadcast_to(values, heater_mw.shape) for column, values in found.items()}

    return long_table({name: columns(arrays) for name, arrays in layers.items()}, "bank", "ring")
