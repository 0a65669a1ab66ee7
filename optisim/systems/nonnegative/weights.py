"""A non-negative network's weights as optics give them, and the signed hardware to compare with."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from optisim.layers.chip_program import layer_number
from optisim.layers.nonnegative import signed_bias, two_rail_layer
from optisim.layers.on_banks import report_unreached
from optisim.layers.weight_banks import WeightBanks
from optisim.physics.numerics import rounded

# A drop port cannot go dark, since the neighbouring rings drop some of every channel.
DROP_FLOOR = 0.05


def _on_both_rails(params: PyTree, floor: float, transmit: Callable[[str, Array], Array]) -> PyTree:
    """Set each weight as a transmission from `floor` to 1, which `transmit` turns into what the optics give.

    The floor passes floor·x + floor·(α − x), a constant. So it only adds to the shift, and costs detector range.
    """
    realised = {}
    for name, layer in params.items():
        rails = jnp.stack([layer["direct"], layer["inverted"]])
        gain = jnp.maximum(rails.max(), 1e-20) / (1 - floor)
        direct, inverted = gain * transmit(name, floor + rails / gain)
        # Errors in the inverted rail are multiplied by α, so the bias is recomputed for the realised weights.
        realised[name] = two_rail_layer(direct, inverted, signed_bias(layer), layer["ceiling"])

    return realised


def on_attenuators(params: PyTree, extinction_db: float, bits: int) -> PyTree:
    """An array of attenuators with 2^bits even steps between their darkest and their clearest."""
    floor = 10 ** (-extinction_db / 10)
    return _on_both_rails(params, floor, lambda _, wanted: floor + rounded(wanted - floor, (1 - floor) / (2**bits - 1)))


def on_drop_ports(params: PyTree, chip: WeightBanks) -> PyTree:
    """Calibrated ring banks that are read at the drop port alone. Each layer also gets the sum of its `heater_mw`."""
    heater_mw = {}

    def transmit(name: str, wanted: Array) -> Array:
        target = chip.to_banks(chip.weight_range * wanted, fill=DROP_FLOOR)
        programmed = chip.program(target, chip.scatter_rad(len(target), layer_number((name,))), balanced=False)
        report_unreached(name, programmed.unreached)
        heater_mw[name] = programmed.heater_mw.sum()
        return chip.from_banks(programmed.weights, wanted.shape) / chip.weight_range

    realised = _on_both_rails(params, DROP_FLOOR / chip.weight_range, transmit)
    return {name: layer | {"heater_mw": heater_mw[name]} for name, layer in realised.items()}


def on_balanced_banks(params: PyTree, chip: WeightBanks) -> PyTree:
    """The signed network on banks with balanced detectors, written back in two-rail form to run the same way."""
    realised = {}
    for name, layer in params.items():
        kernel, programmed = chip.realise(layer["direct"] - layer["inverted"], layer_number((name,)))
        report_unreached(name, programmed.unreached)
        direct, inverted = jnp.maximum(kernel, 0), jnp.maximum(-kernel, 0)
        realised[name] = two_rail_layer(direct, inverted, signed_bias(layer), layer["ceiling"])
        realised[name]["heater_mw"] = programmed.heater_mw.sum()
    return realised
