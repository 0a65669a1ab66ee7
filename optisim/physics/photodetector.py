"""What a photodetector makes of the light that reaches it."""

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from optisim.physics.numerics import is_on, rounded, safe_sqrt, straight_through

PLANCK_C_PJ_UM = 1.986446e-7
# Counts of a smaller mean are drawn exactly. Above it, a skewed Gaussian is within 0.1% in every probability.
EXACT_BELOW = 20


def photon_energy_pj(wavelength_um: float) -> float:
    return PLANCK_C_PJ_UM / wavelength_um


def shot_noise(key: PRNGKeyArray, mean: Array) -> Array:
    """Poisson counts. The gradient is that of mean + √mean·ε, so training can see that more light is less noisy."""
    quantile = jax.random.uniform(key, mean.shape, minval=1e-7, maxval=1 - 1e-6)
    normal, small = ndtri(quantile), jax.lax.stop_gradient(jnp.minimum(mean, EXACT_BELOW))
    smooth = mean + safe_sqrt(mean) * normal

    def count_on(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, term, below = state
        return count + (below < quantile), term * small / k, below + term * small / k

    exact = jax.lax.fori_loop(1, 3 * EXACT_BELOW, count_on, (0 * small, jnp.exp(-small), jnp.exp(-small)))[0]
    return straight_through(smooth, jnp.where(mean < EXACT_BELOW, exact, jnp.round(smooth + (normal**2 - 1) / 6)))


def detect(
    key: PRNGKeyArray,
    electrons: ArrayLike,
    *,
    read_noise_e: float = 0.0,
    dark_e: float = 0.0,
    full_well_e: float = 0.0,
    adc_bits: int = 0,
) -> Array:
    """One reading, in electrons, of detectors that expect `electrons` from the light.

    Dark current adds `dark_e` and its shot noise. A `full_well_e` saturates, and is the converter's full scale.
    """
    shot, read = jax.random.split(key)
    reading = shot_noise(shot, jnp.asarray(electrons, float) + dark_e)
    if is_on(read_noise_e):
        reading = jnp.maximum(reading + read_noise_e * jax.random.normal(read, reading.shape), 0)
    if adc_bits and not full_well_e:
        raise ValueError("adc_bits needs a full_well_e, which is the converter's full scale")
    reading = jnp.minimum(reading, full_well_e) if full_well_e else reading
    return rounded(reading, full_well_e / (2**adc_bits - 1)) if adc_bits else reading
