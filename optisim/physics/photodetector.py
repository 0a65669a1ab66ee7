"""What a photodetector makes of the light that reaches it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erfinv
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from optisim.physics.numerics import is_on, safe_sqrt, stored, straight_through

PLANCK_C_PJ_UM = 1.986446e-7
# Counts of a smaller mean are drawn exactly. Above it, a skewed Gaussian is within 0.1% in every probability.
EXACT_BELOW = 20
MOST_COUNTED = 46  # past the highest quantile that is drawn at that mean
# The converter's black level, in standard deviations of the read noise.
BLACK_LEVEL = 5


def photon_energy_pj(wavelength_um: float) -> float:
    """The energy hc/λ of one photon in picojoules, for a wavelength in micrometres."""
    return PLANCK_C_PJ_UM / wavelength_um


def shot_noise(key: PRNGKeyArray, mean: Array) -> Array:
    """Photon shot noise: Poisson counts with the given mean, in its shape.

    Means of 20 or more are drawn from a skewed Gaussian approximation. The gradient is that of mean + √mean · ε for a
    standard normal ε, so training can see that more light is less noisy.
    """
    # Drawn flat, which XLA vectorises on a CPU.
    quantile = stored(jax.random.uniform(key, (mean.size,), minval=1e-7, maxval=1 - 1e-6)).reshape(mean.shape)
    normal, small = 2**0.5 * erfinv(2 * quantile - 1), jax.lax.stop_gradient(jnp.minimum(mean, EXACT_BELOW))
    smooth = mean + safe_sqrt(mean) * normal

    exact, term, left = 0 * small, jnp.exp(-small), quantile
    for count in range(1, MOST_COUNTED + 1):  # written out, it is one pass over the detectors
        left -= term
        exact, term = jnp.where(left > 0, count, exact), term * (small * (1 / count))
    return straight_through(smooth, jnp.where(mean < EXACT_BELOW, exact, jnp.round(smooth + (normal**2 - 1) / 6)))


def detect(
    key: PRNGKeyArray,
    electrons: ArrayLike,
    *,
    read_noise_e: ArrayLike = 0.0,
    dark_e: ArrayLike = 0.0,
    full_well_e: ArrayLike = 0.0,
    adc_bits: ArrayLike = 0,
) -> Array:
    """One noisy reading of photodetectors, with dark current, shot noise, read noise, saturation and quantisation.

        reading = ADC(min(Poisson(electrons + dark_e) + read_noise_e · ε, full_well_e))        ε ~ N(0, 1)

    A setting of 0 is off, and any may be traced.

    Args:
      key: a JAX random key.
      electrons: the mean number of photoelectrons in each detector.
      read_noise_e: the read noise's standard deviation, in electrons.
      dark_e: the mean dark charge in one exposure, in electrons. It is not subtracted.
      full_well_e: the saturation level, in electrons.
      adc_bits: the resolution of the analog-to-digital converter, which needs a full well. Its codes run from a black
        level of about five read noises below zero up to the full well, with one at zero.

    Returns:
      Readings in electrons, in the shape of `electrons`. Read noise has no bias, and can make them negative.

    Examples:
      >>> readings = jax.jit(detect)(jax.random.key(0), np.full(10_000, 100.0), read_noise_e=5.0)
      >>> round(np.asarray(readings).mean()), round(np.asarray(readings).std())  # 100 and √(100 + 5²)
      (100, 11)
    """
    settings = {"read_noise_e": read_noise_e, "dark_e": dark_e, "full_well_e": full_well_e, "adc_bits": adc_bits}
    known = {name: np.asarray(value) for name, value in settings.items() if not isinstance(value, jax.core.Tracer)}
    for name in (name for name, value in known.items() if not np.all(value >= 0)):
        raise ValueError(f"{name} must be at least 0, not {known[name].min()}")
    if np.any(known.get("adc_bits", 0)) and not np.all(known.get("full_well_e", 1)):
        raise ValueError("adc_bits needs a full_well_e, which is the converter's full scale")

    shot, read = jax.random.split(key)
    reading = shot_noise(shot, jnp.asarray(electrons, float) + dark_e)
    if is_on(read_noise_e):
        reading += read_noise_e * jax.random.normal(read, reading.shape)
    if is_on(full_well_e):
        reading = jnp.minimum(reading, jnp.where(jnp.greater(full_well_e, 0), full_well_e, jnp.inf))
    if is_on(adc_bits):
        digitised = _digitised(reading, *map(jnp.asarray, (read_noise_e, full_well_e, adc_bits)))
        reading = jnp.where(jnp.greater(adc_bits, 0), digitised, reading)
    return reading


def _digitised(reading: Array, read_noise_e: Array, full_well_e: Array, bits: Array) -> Array:
    """The nearest of 2^bits codes. It is NaN without a full well, which `detect` cannot check in traced settings."""
    steps, black_e = 2.0**bits - 1, BLACK_LEVEL * read_noise_e
    below_zero = jnp.minimum(jnp.round(steps * black_e / (full_well_e + black_e)), steps - 1)
    step = full_well_e / (steps - below_zero)
    return straight_through(reading, jnp.maximum(jnp.round(reading / step), -below_zero) * step)
