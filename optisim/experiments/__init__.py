"""One recipe for each system. Listing a recipe here gives it every command."""

from optisim.data import Dataset
from optisim.errors import unknown
from optisim.experiments.lightfield import LightFieldRecipe
from optisim.experiments.metasurface import MetasurfaceRecipe
from optisim.experiments.microring import MicroringRecipe
from optisim.experiments.nonnegative import NonNegativeRecipe
from optisim.experiments.percolation import PercolationRecipe
from optisim.experiments.recipe import Config, Recipe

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


def build(config: Config, data: Dataset | None = None) -> tuple[Recipe, Dataset]:
    """A recipe that is ready to train, and its data."""
    recipe_type = recipe_for(config.system)
    data = data or recipe_type.load_data(config)
    recipe = recipe_type(config, data.spec)
    recipe.prepare()
    return recipe, data
