"""A convolution as the light on each bank's two detectors, for counting its photons."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from optisim.layers.convolution import padded
from optisim.layers.ring_chip import Programmed, RingChip
from optisim.physics.microring import bank_fields
from optisim.physics.numerics import einsum, power


def passed_share(chip: RingChip, programmed: Programmed, layer: int) -> Float[Array, "banks rings"]:
    """How much of each channel leaves a calibrated bank by either port."""
    detuning = chip.detuning_rad(programmed.heater_mw, chip.scatter_rad(len(programmed.heater_mw), layer))
    through, drop = bank_fields(chip.bank(), detuning)
    return power(through) + power(drop)


def detected_convolution(
    chip: RingChip, passed: Array, gain: Float[Array, "banks 1"], measure: Callable[[Array], Array]
) -> Callable[..., Array]:
    """A product for `nn.Conv`, in which `measure` turns the light on all drop and through ports into readings."""

    def product(x: Array, kernel: Array, strides: Any, padding: Any, **_: Any) -> Array:
        (batch, height, width, _channels), kernels = x.shape, kernel.shape[-1]
        framed = padded(x, kernel, strides, padding)
        taps = jnp.concatenate([framed[:, i : i + height, j : j + width] for i, j in np.ndindex(kernel.shape[:2])], -1)
        taps = jnp.pad(taps, [(0, 0)] * 3 + [(0, -taps.shape[-1] % chip.rings)])
        weights = chip.to_banks(kernel) / gain
        ports = jnp.maximum(jnp.stack([passed + weights, passed - weights]) / 2, 0).reshape(2, kernels, -1, chip.rings)
        light = measure(einsum("bxnr,pknr->bxpkn", taps.reshape(batch, height * width, -1, chip.rings), ports))
        maps = einsum("bxkn,kn->bxk", light[:, :, 0] - light[:, :, 1], gain.reshape(kernels, -1))
        return maps.reshape(batch, height, width, kernels)

    return product
