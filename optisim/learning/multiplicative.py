"""Optimisers that keep parameters non-negative."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from optisim.errors import OptisimError


def multiplicative(outer_rate: float = 0.03, inner_rate: float = 100.0) -> optax.GradientTransformation:
    """θ ← θ − η_out·|θ|·tanh(η_in·∇) (Kirtas et al., 2023). No parameter changes sign, and zeros never move."""
    if not 0 < outer_rate < 1:
        raise OptisimError(f"the multiplicative update's outer rate must lie between 0 and 1, not {outer_rate}")

    def update(gradients: PyTree, params: PyTree) -> PyTree:
        return jax.tree.map(
            lambda slope, value: -outer_rate * jnp.abs(value) * jnp.tanh(inner_rate * slope), gradients, params
        )

    return optax.stateless(update)


def clipped_sgd(learning_rate: float) -> optax.GradientTransformation:
    """The baseline: θ ← max(0, θ − η·∇)."""
    return optax.chain(optax.sgd(learning_rate), optax.keep_params_nonnegative())
