"""One recipe for each system. Listing a recipe here gives it every command."""

from optisim.errors import unknown
from optisim.experiments.lightfield import LightFieldRecipe
from optisim.experiments.metasurface import MetasurfaceRecipe
from optisim.experiments.microring import MicroringRecipe
from optisim.experiments.nonnegative import NonNegativeRecipe
from optisim.experiments.percolation import PercolationRecipe
from optisim.experiments.recipe import Recipe

_RECIPES: list[type[Recipe]] = [
    MetasurfaceRecipe,
    LightFieldRecipe,
    MicroringRecipe,
    NonNegativeRecipe,
    PercolationRecipe,
]
RECIPES = {recipe.config_type.system: recipe for recipe in _RECIPES}


def recipe_for(system: str) -> type[Recipe]:
    if system not in RECIPES:
        raise unknown("system", system, RECIPES)
    return RECIPES[system]
