"""Microring weight banks, and a pruned CNN on them."""

from optisim.systems.microring.config import MicroringConfig
from optisim.systems.microring.optics import CalibratedBanks, HeaterBanks

__all__ = ["CalibratedBanks", "HeaterBanks", "MicroringConfig"]
