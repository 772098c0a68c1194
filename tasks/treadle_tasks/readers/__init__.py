"""Readers turn what users have into prepared data, for training or for a model to predict on."""

import importlib
from pathlib import Path
from typing import Protocol

from treadle_tasks.data import Json, Prepared
from treadle_tasks.params import Data


class Reader(Protocol):
    """What each recipe's module in this package provides."""

    def prepare(self, source: Path | None, options: Data, folder: Path) -> Prepared:
        """Write labelled samples into `folder`."""

    def prepare_inputs(
        self, source: Path, options: Data, preprocessing: Json, folder: Path
    ) -> Prepared:
        """Write samples into `folder` as a model of a built-in recipe takes them."""


def for_recipe(recipe: str) -> Reader:
    """The reader of a recipe, imported only now because each has heavy imports of its own."""
    reader: Reader = importlib.import_module(f"{__name__}.{recipe}")
    return reader
