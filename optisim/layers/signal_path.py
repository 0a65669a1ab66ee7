"""A vector's way through a core: converter, modulators, banks, detectors and converter again."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from optisim.layers.ring_chip import ChipDraw
from optisim.physics.numerics import einsum, rounded, safe_sqrt

Vectors = Float[Array, "groups vectors inputs"]
Kernel = Float[Array, "groups inputs neurons"]
Gains = Float[Array, "groups banks neurons"]
Sums = Float[Array, "groups vectors neurons"]


def detected_sums(draw: ChipDraw, key: PRNGKeyArray, x: Vectors, kernel: Kernel, gain: Gains, *, fast: bool) -> Sums:
    """`x @ kernel` as the chip's cores give it, where `kernel` is what its rings and its banks' amplifiers apply.

    Electronics scale each vector to a largest value of 1. Its positive values pass first and any negative ones second.
    Each tile of `core_inputs` has a converter for each neuron, and their results are added digitally. The `fast` model
    has the plain product's gradient in the signals and weights, and adds the detectors' noise after the converters.
    """
    if fast:
        noisy = _read(draw, key, *jax.lax.stop_gradient((x, kernel, gain)), late_noise=True)
        plain = einsum("gvi,gin->gvn", x, kernel)
        return noisy + (plain - jax.lax.stop_gradient(plain))
    return _read(draw, key, x, kernel, gain, late_noise=False)


def _when(size: Any, changed: Array, unchanged: Array) -> Array:
    """A traced size of 0 is off too."""
    return jnp.where(size > 0, changed, unchanged) if isinstance(size, jax.Array) else changed


def _in_parts(values: Array, axis: int, size: int) -> Array:
    """The axis as two, the second of this size, with zeros after the last value."""
    padding = [(0, -length % size * (i == axis)) for i, length in enumerate(values.shape)]
    return jnp.pad(values, padding).reshape(*values.shape[:axis], -1, size, *values.shape[axis + 1 :])


def _read(draw: ChipDraw, key: PRNGKeyArray, x: Vectors, kernel: Kernel, gain: Gains, *, late_noise: bool) -> Sums:
    scale = jax.lax.stop_gradient(jnp.maximum(jnp.abs(x).max(axis=-1, keepdims=True), 1e-30))
    x = x / scale
    if draw.has("input_bits"):
        bits = draw.size("input_bits")
        x = _when(bits, rounded(x, 1 / (2.0 ** jnp.maximum(bits, 1) - 1)), x)
    first, second = jax.random.split(key)
    positive, one_pass = jnp.where(x >= 0, x, 0), partial(_one_pass, draw, kernel, gain, late_noise=late_noise)
    sums = one_pass(first, positive)

    def with_negatives() -> Array:
        return sums - jnp.any(x < 0, axis=-1, keepdims=True) * one_pass(second, positive - x)

    return scale * jax.lax.cond(jnp.any(x < 0), with_negatives, lambda: sums)


def _one_pass(
    draw: ChipDraw, kernel: Kernel, gain: Gains, key: PRNGKeyArray, light: Vectors, *, late_noise: bool
) -> Sums:
    chip, (lasers_key, detectors_key) = draw.chip, jax.random.split(key)
    buses = min(chip.core_buses, gain.shape[1])
    width = min(buses * chip.rings, kernel.shape[1])
    light, kernel = _in_parts(light, 2, width), _in_parts(kernel, 1, width)
    if draw.has("laser_noise"):  # a tile's buses share their lasers
        flicker = jax.random.normal(lasers_key, (*light.shape[:-1], chip.rings))
        light *= 1 + draw.size("laser_noise") * jnp.tile(flicker, buses)[..., :width]
    sums = einsum("gvti,gtin->gtvn", light, kernel)

    noise: Any = 0.0
    if draw.has("symbol_photons"):
        photons, squared_gain = draw.size("symbol_photons"), _in_parts(gain**2, 1, buses)
        counted = jnp.where(photons > 0, photons, 1)
        by_bank = _in_parts(jnp.maximum(light, 0), 3, chip.rings).sum(axis=-1) / counted
        variance = einsum("gvtb,gtbn->gtvn", by_bank + (draw.size("thermal_noise_e") / counted) ** 2, squared_gain)
        variance = variance.sum(axis=1) if late_noise else variance
        noise = (photons > 0) * safe_sqrt(variance) * jax.random.normal(detectors_key, variance.shape)
    sums = sums if late_noise else sums + noise

    if draw.has("output_bits"):
        # No light can give more than the positive weights' sum, or less than the negative ones'.
        most = (jnp.abs(kernel).sum(axis=2) + jnp.abs(kernel.sum(axis=2))) / 2
        full = jnp.minimum(draw.size("adc_range") * safe_sqrt(jnp.sum(kernel**2, axis=2)), most)[:, :, None] + 1e-30
        bits = draw.size("output_bits")
        sums = _when(bits, rounded(jnp.clip(sums, -full, full), full / (2.0 ** (jnp.maximum(bits, 2) - 1) - 1)), sums)
    return sums.sum(axis=1) + (noise if late_noise else 0)
