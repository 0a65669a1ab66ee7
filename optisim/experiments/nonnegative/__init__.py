"""Train a signed network, convert it, and go on training it without signs."""

from optisim.experiments.nonnegative.config import NonNegativeConfig
from optisim.experiments.nonnegative.recipe import NonNegativeRecipe

__all__ = ["NonNegativeConfig", "NonNegativeRecipe"]
