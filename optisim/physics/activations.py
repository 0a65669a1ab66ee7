"""Transfer functions of photonic neurons (Kirtas et al., 2023). Both are bounded and never negative."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike


def photonic_sigmoid(z: ArrayLike) -> Array:
    """The sigmoid of an all-optical neuron: 1.005 + (0.060 − 1.005)/(1 + exp((z − 0.145)/0.033)).

    It rises from 0.060 to 1.005, and is halfway at z = 0.145. Input and output are normalised intensities.
    """
    return 0.060 + (1.005 - 0.060) * jax.nn.sigmoid((z - 0.145) / 0.033)


def sinusoidal(z: ArrayLike) -> Array:
    """The transmission of a Mach–Zehnder modulator, sin²(π/2 · clip(z, 0, 1)): off at z = 0 and fully on at z = 1."""
    return jnp.sin(jnp.pi / 2 * jnp.clip(z, 0, 1)) ** 2
