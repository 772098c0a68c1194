"""Recipes: for each kind of data, the model and how batches reach it."""

import importlib

from treadle_tasks.recipes.base import BuiltInRecipe, Recipe
from treadle_tasks.recipes.card import Card

__all__ = ["BuiltInRecipe", "Card", "Recipe", "for_card"]


def for_card(card: Card) -> Recipe:
    """The recipe that builds the model which a card describes."""
    module = importlib.import_module(f"{__name__}.{card.recipe}")
    recipe: Recipe = getattr(module, f"{card.recipe.title()}Recipe")(card)
    return recipe
