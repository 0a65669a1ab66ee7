"""A warning from compiled code."""

import warnings

import jax
from jaxtyping import Array


def warn_if_any(count: Array, layer: str, message: str) -> None:
    """Warn with the count in the message's braces. The host is only called if the count is not zero."""

    def warn(count: Array) -> None:
        if count > 0:  # under vmap, both branches of a cond run
            warnings.warn(f"{layer}: {message.format(count)}", RuntimeWarning, stacklevel=1)

    jax.lax.cond(count > 0, lambda: jax.debug.callback(warn, count), lambda: None)
