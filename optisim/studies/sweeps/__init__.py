"""Training a grid of designs."""

from optisim.studies.sweeps.running import sweep

__all__ = ["sweep"]
