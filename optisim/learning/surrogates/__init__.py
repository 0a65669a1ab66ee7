"""Differentiable stand-ins for hardware, fitted to its captures."""

from optisim.learning.surrogates.base import Surrogate

__all__ = ["Surrogate"]
