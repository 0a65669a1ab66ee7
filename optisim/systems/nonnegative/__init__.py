"""Networks with no negative weight, bias or signal."""

from optisim.systems.nonnegative.config import NonNegativeConfig
from optisim.systems.nonnegative.optics import TwoRails

__all__ = ["NonNegativeConfig", "TwoRails"]
