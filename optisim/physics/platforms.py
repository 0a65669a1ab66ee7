"""Choosing between ways to compute the same thing: one for a CPU, and one for a GPU or TPU.

A CPU wants pieces that stay in its cache, and XLA is slow there at some reductions. An accelerator wants few, large
operations.
"""

from typing import TypeVar

import jax

T = TypeVar("T")

# `with tuned_for("cuda"):` traces for another platform than this machine's, as `jax.export` needs.
tuned_for = jax.make_user_context(default_value=None)


def on_cpu() -> bool:
    """Whether what is being traced will run on a CPU."""
    return (tuned_for.value or jax.default_backend()) == "cpu"


def by_platform(cpu: T, accelerator: T) -> T:
    return cpu if on_cpu() else accelerator
