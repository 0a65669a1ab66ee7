"""A CNN that is trained digitally, pruned, fine-tuned through ring banks and tested on them."""

from optisim.experiments.microring.config import MicroringConfig
from optisim.experiments.microring.recipe import MicroringRecipe

__all__ = ["MicroringConfig", "MicroringRecipe"]
