"""A classifier made of metasurfaces and detectors."""

from optisim.experiments.metasurface.config import MetasurfaceConfig
from optisim.experiments.metasurface.recipe import MetasurfaceRecipe

__all__ = ["MetasurfaceConfig", "MetasurfaceRecipe"]
