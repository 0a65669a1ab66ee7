"""Percolation neurons on stochastic bit streams."""

from optisim.systems.percolation.config import PercolationConfig
from optisim.systems.percolation.optics import PercolationGrids

__all__ = ["PercolationConfig", "PercolationGrids"]
