"""A published model, applied to prepared samples with its own preprocessing.

`python -m treadle_tasks.scoring CHECKPOINT OUT.npz` scores one on the project's test split.
"""

import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from treadle import Module, checkpoint
from treadle.errors import TreadleError
from treadle_tasks import layout, recipes
from treadle_tasks.data import Array, Prepared, Splits, columns
from treadle_tasks.errors import DataError
from treadle_tasks.recipes.card import load_model


@dataclass(frozen=True)
class Predictions:
    """One row for each sample, or for each node of a graph."""

    sample: Array
    """Which prepared sample each row belongs to."""
    values: Array
    """Probabilities by class, or values by output in the target's own units."""
    spread: Array | None = None
    """The standard deviation of `values` among an ensemble's members."""


class TrainedModel:
    """What a model.ckpt holds, ready to use."""

    def __init__(self, path: Path, *, use_gpu: bool = True) -> None:
        self.path = path
        self._saved, self.card = load_model(path)
        self.recipe = recipes.for_card(self.card)
        self.device = torch.device("cuda" if use_gpu and torch.cuda.is_available() else "cpu")

    @cached_property
    def module(self) -> Module:
        """The model with its trained weights."""
        module = self.recipe.module()
        module.configure_model()
        checkpoint.restore_module(module, self._saved)
        return module.eval()

    def predict(self, prepared: Prepared, rows: Array) -> Predictions:
        """The model's outputs for these samples, in full precision."""
        recipe = self.recipe
        if not isinstance(recipe, recipes.BuiltInRecipe):
            raise DataError("Only the built-in recipes score each sample.")
        if prepared.manifest["recipe"] != self.card.recipe:
            raise DataError(f"The model takes {self.card.recipe}, and the data is of another kind.")
        predictor = recipe.predictor(self.module).to(self.device).eval()
        size = recipe.evaluation_batch_size(prepared)
        batches = []
        with torch.inference_mode():
            for start in range(0, len(rows), size):
                inputs = recipe.inputs(prepared, rows[start : start + size])
                outputs = predictor(*(tensor.to(self.device) for tensor in inputs))
                batches.append([output.cpu().numpy() for output in outputs])
        return Predictions(prepared.owners(rows), *map(np.concatenate, zip(*batches, strict=True)))


def score(path: Path, prepared: Prepared, splits: Splits) -> dict[str, Array]:
    """Each test sample's identity, group, target and prediction. Classes go by their names."""
    model = TrainedModel(path)
    card, task = model.card, prepared.manifest.get("task")
    if card.task != task:
        raise DataError(f"The model in {path} is for {card.task}, and the data for {task}.")
    found = model.predict(prepared, splits.test)
    target, prediction = prepared["targets"][prepared.items(splits.test)], found.values
    if card.classes:
        # One spelling for each class, should the most frequent one have changed since.
        names = prepared.manifest["classes"]
        spelt = {columns.category_key(name): name for name in names} | {n: n for n in names}
        own = [
            spelt.get(name, spelt.get(columns.category_key(name), name)) for name in card.classes
        ]
        target, prediction = np.array(names)[target], np.array(own)[prediction.argmax(1)]
    elif prediction.shape[1] == 1:
        target, prediction = target[:, 0], prediction[:, 0]
    own_identity = splits.identity
    if card.recipe == "table":
        own_identity = columns.row_identities(prepared, card.preprocessing["columns"])
    return {
        "id": splits.identity[found.sample],
        "own_id": own_identity[found.sample],
        "group": splits.group[found.sample],
        "target": target,
        "prediction": prediction,
    }


if __name__ == "__main__":
    try:
        scores = score(Path(sys.argv[1]), Prepared(layout.PREPARED), Splits(layout.SPLITS))
        np.savez(sys.argv[2], allow_pickle=False, **scores)
    except (TreadleError, OSError) as error:
        sys.exit(f"error: {error}")
