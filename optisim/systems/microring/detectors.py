"""A layer as the light on each bank's two detectors, for counting its photons."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from optisim.layers.convolution import patches
from optisim.layers.ring_chip import RingChip
from optisim.layers.weight_banks import Programmed
from optisim.physics.microring import bank_fields
from optisim.physics.numerics import einsum, power


def passed_share(chip: RingChip, programmed: Programmed, layer: int) -> Float[Array, "banks rings"]:
    """How much of each channel leaves a calibrated bank by either port."""
    detuning = chip.detuning_rad(programmed.heater_mw, chip.scatter_rad(len(programmed.heater_mw), layer))
    through, drop = bank_fields(chip.bank(), detuning)
    return power(through) + power(drop)


def detected_product(
    chip: RingChip,
    passed: Array,
    gain: Float[Array, "banks 1"],
    measure: Callable[[Array], Array],
    x: Array,
    kernel: Array,
) -> Array:
    """A dense layer or same-size convolution, in which `measure` turns the light on all ports into readings."""
    outputs = kernel.shape[-1]
    taps = x if kernel.ndim == 2 else patches(x, kernel, (1, 1), "SAME", x.shape[1:-1])
    taps = jnp.pad(taps, [(0, 0)] * (taps.ndim - 1) + [(0, -taps.shape[-1] % chip.rings)])
    weights = chip.to_banks(kernel) / gain
    ports = jnp.maximum(jnp.stack([passed + weights, passed - weights]) / 2, 0).reshape(2, outputs, -1, chip.rings)
    light = measure(einsum("bxnr,pknr->bxpkn", taps.reshape(len(x), -1, *ports.shape[2:]), ports))
    return einsum("bxkn,kn->bxk", light[:, :, 0] - light[:, :, 1], gain.reshape(outputs, -1)).reshape(*x.shape[:-1], -1)
