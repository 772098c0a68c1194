"""A model's answers on the project's test split, as the nightly gate compares them.

`python -m treadle_tasks.usage.gate_scores REQUEST.json OUT.npz` carries out one request.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from treadle.errors import TreadleError
from treadle_tasks import garbage, layout, params
from treadle_tasks.data import Array, Json, Prepared, Splits, columns, own_code, read_json
from treadle_tasks.errors import DataError
from treadle_tasks.recipes import Card
from treadle_tasks.recipes.custom import CustomRecipe
from treadle_tasks.recipes.seal import SealError
from treadle_tasks.scoring import TrainedModel
from treadle_tasks.stages.prepare_data import local_source
from treadle_tasks.usage import new_input


def score(model: TrainedModel, prepared: Prepared, splits: Splits) -> dict[str, Array]:
    """Each test sample's identity, group, target and prediction. Classes go by their names."""
    card, task = model.card, prepared.manifest.get("task")
    if card.task != task:
        raise DataError(f"{model.name} is for {card.task}, and the data for {task}.")
    found = model.predict(prepared, splits.test)
    own_identity = splits.identity
    if card.recipe == "table":
        own_identity = columns.row_identities(prepared, card.preprocessing["columns"])
    scores = {
        "id": splits.identity[found.sample],
        "own_id": own_identity[found.sample],
        "group": splits.group[found.sample],
        "target": prepared["targets"][prepared.items(splits.test)],
        "prediction": found.values,
    }
    if card.classes:
        scores["target"] = np.array(prepared.manifest["classes"])[scores["target"]]
        scores["classes"] = np.array(card.classes)
    return scores


def score_own(model: TrainedModel, prepared: Prepared, splits: Splits) -> dict[str, Array]:
    """The same from a user's Module, with its own DataModule and what that has learnt."""
    recipe, seal = model.recipe, model.seal
    assert isinstance(recipe, CustomRecipe) and seal
    options, own_options = params.load().data, model.card.params["data"]
    is_same_code = own_options.items() <= prepared.options.items() and not seal.changed_code(Path())
    is_prepared_alike = seal.made == prepared.manifest.get("made", {}) and (
        is_same_code or not (options.converted or own_options["converted"])
    )

    def use(files: Path) -> dict[str, Array]:
        data = recipe.datamodule(files, "test", seed=splits.summary["split"]["seed"])
        model.replay(data, "test")
        scores = recipe.evaluate(model.path, data, "test", model.device.type).scores
        # Without a data_dir it reads what it finds among its own files, which need not be new.
        return scores and scores | {"is_tonights": np.array(own_code.takes(type(data), "data_dir"))}

    with tempfile.TemporaryDirectory() as scratch:
        source = local_source(options.source, Path(scratch)).absolute() if options.source else None
        with model.code.running():
            if is_prepared_alike and not seal.outside:
                return use(prepared.folder / own_code.FILES)
            return new_input.apply(model, source, use, model.card.sizes.get("test", 0))


def logged_names(wanted: str) -> dict[str, Array]:
    """What a user's test step logs, found with untrained weights; nothing if that fails."""
    settings, prepared = params.load(), Prepared(layout.PREPARED)
    recipe = CustomRecipe(Card.describe(settings, prepared, Splits(layout.SPLITS)))
    with suppress(Exception):
        for batches in (1, None):  # A name may be logged only for some batches.
            data = recipe.datamodule(prepared.folder / own_code.FILES, "test")
            names = list(recipe.evaluate(None, data, "test", "auto", batches).metrics)
            if wanted in (*names, "auto"):
                break
        return {"names": np.array(names, str)}
    return {}


def carry_out(request: Json) -> dict[str, Array]:
    """The arrays that a request asks for, or the reason as `broken` or `unscored`."""
    if "metric" in request:
        return logged_names(request["metric"])
    failure = "broken"
    try:
        model = TrainedModel(Path(request["model"]), Path(request["home"]), name=request["name"])
        if not request["score"]:
            return {}
        failure = "unscored"
        scorer = score_own if isinstance(model.recipe, CustomRecipe) else score
        return scorer(model, Prepared(layout.PREPARED), Splits(layout.SPLITS))
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except SealError as error:
        return {"broken": np.array(str(error))}
    except Exception as error:  # An old version's code may fail in any way on tonight's data.
        return {failure: np.array(_describe(error))}


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, TreadleError) else f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    garbage.collect_rarely()
    try:
        np.savez(sys.argv[2], allow_pickle=False, **carry_out(read_json(Path(sys.argv[1]))))
    except (TreadleError, OSError) as error:
        sys.exit(f"error: {error}")
