"""Choosing between ways to compute the same thing: one for a CPU, and one for a GPU or TPU.

A CPU wants pieces that stay in its cache, and XLA is slow there at some reductions. An accelerator wants few, large
operations.
"""

from contextlib import AbstractContextManager
from typing import TypeVar

import jax

T = TypeVar("T")
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

_platform = jax.make_user_context(default_value=None)


def tuned_for(platform: str) -> AbstractContextManager:
    """A context that traces for another platform than this machine's, as `jax.export` needs."""
    if platform not in PLATFORMS:
        raise ValueError(f"the platform must be one of {', '.join(PLATFORMS)}, not {platform!r}")
    return _platform(platform)


def on_cpu() -> bool:
    """Whether what is being traced will run on a CPU."""
    return (_platform.value or jax.default_backend()) == "cpu"


def by_platform(cpu: T, accelerator: T) -> T:
    return cpu if on_cpu() else accelerator
