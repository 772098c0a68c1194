"""Starting from an earlier model's weights, where they mean the same in the new one."""

from dataclasses import replace
from pathlib import Path

from treadle_tasks import recipes
from treadle_tasks.data import Json
from treadle_tasks.data.columns import column_key
from treadle_tasks.recipes.card import Card, load_model


def warm_start(card: Card, path: Path) -> tuple[Card, Json | None]:
    """The card to train under, and the weights to start from if those in `path` fit."""
    saved, earlier = load_model(path)
    # A table's bins and scales follow its data, and weights hold only for those they learnt with.
    heir = replace(card, preprocessing=earlier.preprocessing) if card.recipe == "table" else card
    if (earlier.recipe, earlier.task, earlier.classes) != (card.recipe, card.task, card.classes):
        difference = "has another recipe or other classes"
    elif _columns(earlier) != _columns(card):
        difference = "has other columns"
    elif _categories(card) - _categories(earlier):
        difference = "lacks categories that the data now has"
    elif _shapes(saved["state_dict"]) != _shapes(recipes.for_card(heir).module().state_dict()):
        difference = "has other layers"
    else:
        print(f"Starting from the weights in {path}.")
        return heir, saved["state_dict"]
    print(f"Starting from fresh weights: the model in {path} {difference}.")
    return card, None


def _columns(card: Card) -> set[tuple[str, str]]:
    return {(column_key(c["name"]), c["kind"]) for c in card.preprocessing.get("columns", ())}


def _categories(card: Card) -> set[tuple[str, str]]:
    columns = card.preprocessing.get("columns", ())
    return {(column_key(c["name"]), name) for c in columns for name in c.get("categories", ())}


def _shapes(weights: Json) -> Json:
    return {key: getattr(value, "shape", None) for key, value in weights.items()}
