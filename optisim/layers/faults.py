"""The imperfections that any optics has."""

from dataclasses import dataclass

from optisim.errors import OptisimError
from optisim.layers.detector import Detector
from optisim.settings import imperfection


@dataclass(frozen=True, kw_only=True)
class Faults(Detector):
    """The imperfections of any optics whose controls run from 0 to 1."""

    subjects = {"control_levels": "imperfections"}

    control_levels: int = imperfection(0, "values that a control can take; 0 is continuous", at_least=0, at_most=2**24)
    control_noise: float = imperfection(0.0, "standard deviation of each control's error", at_least=0)
    stuck_fraction: float = imperfection(0.0, "share of the controls that are stuck at 0 or 1", at_least=0, at_most=1)

    def check(self) -> None:
        super().check()
        if self.control_levels == 1:
            raise OptisimError("control_levels must be 2 or more, or 0 for continuous controls")
