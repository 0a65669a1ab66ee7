"""Optimisers that keep parameters non-negative."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from optisim.errors import OptisimError


def multiplicative(outer_rate: float = 0.01, inner_rate: float = 100.0) -> optax.GradientTransformation:
    """The multiplicative update of Kirtas et al. (2023), under which no parameter changes sign.

        θ ← θ − η_out · |θ| · tanh(η_in · ∂loss/∂θ)

    A parameter that is zero stays zero, so start them all positive.

    Args:
      outer_rate: η_out, the largest fraction by which a step changes a parameter. It lies strictly between 0 and 1.
      inner_rate: η_in. Gradients much larger than 1 / η_in all give that largest step.

    Returns:
      A stateless optax transformation, whose `update` needs the parameters.
    """
    if not 0 < outer_rate < 1:
        raise OptisimError(f"the multiplicative update's outer rate must lie between 0 and 1, not {outer_rate}")

    def update(gradients: PyTree, params: PyTree) -> PyTree:
        return jax.tree.map(
            lambda gradient, value: -outer_rate * jnp.abs(value) * jnp.tanh(inner_rate * gradient), gradients, params
        )

    return optax.stateless(update)


def clipped_sgd(learning_rate: float) -> optax.GradientTransformation:
    """Projected gradient descent onto non-negative parameters: the baseline for `multiplicative`.

        θ ← max(0, θ − η · ∂loss/∂θ)

    Args:
      learning_rate: η.

    Returns:
      An optax transformation, whose `update` needs the parameters.
    """
    return optax.chain(optax.sgd(learning_rate), optax.keep_params_nonnegative())
