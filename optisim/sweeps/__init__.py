"""Training a grid of designs."""

from optisim.sweeps.running import sweep

__all__ = ["sweep"]
