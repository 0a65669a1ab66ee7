"""Transfer functions of photonic neurons (Kirtas et al., 2023). Both are bounded and never negative."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike


def photonic_sigmoid(z: ArrayLike) -> Array:
    """1.005 + (0.060 − 1.005)/(1 + exp((z − 0.145)/0.033))."""
    return 0.060 + (1.005 - 0.060) * jax.nn.sigmoid((z - 0.145) / 0.033)


def sinusoidal(z: ArrayLike) -> Array:
    """A Mach–Zehnder modulator driven from off to on: sin²(π/2 · clip(z, 0, 1))."""
    return jnp.sin(jnp.pi / 2 * jnp.clip(z, 0, 1)) ** 2
