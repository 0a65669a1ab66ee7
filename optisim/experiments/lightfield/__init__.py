"""Light-field neuron arrays, trained through the simulator or on hardware."""

from optisim.experiments.lightfield.config import LightFieldConfig
from optisim.experiments.lightfield.recipe import LightFieldRecipe

__all__ = ["LightFieldConfig", "LightFieldRecipe"]
