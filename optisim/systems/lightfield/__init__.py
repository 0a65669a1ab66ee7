"""Light-field neuron arrays, trained through the simulator or on hardware."""

from optisim.systems.lightfield.config import LightFieldConfig
from optisim.systems.lightfield.optics import LightFieldOptics

__all__ = ["LightFieldConfig", "LightFieldOptics"]
