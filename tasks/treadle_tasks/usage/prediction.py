"""A table of predictions for new inputs, in their order."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from treadle import storage
from treadle.errors import ConfigurationError
from treadle_tasks import readers
from treadle_tasks.data import Array, Prepared, own_code
from treadle_tasks.errors import DataError
from treadle_tasks.params import Data
from treadle_tasks.recipes import Card
from treadle_tasks.recipes.custom import CustomRecipe
from treadle_tasks.recipes.probing import as_array
from treadle_tasks.scoring import Predictions, TrainedModel
from treadle_tasks.usage import new_input, refitting, tables
from treadle_tasks.usage.new_input import Columns


def predict(
    model: TrainedModel,
    source: str,
    output: str,
    learnt: Sequence[str] = (),
    converted: Sequence[str] = (),
    refit: bool = False,
    **reading: str | None,
) -> int:
    """Write the predictions for `source` to `output`, and return the number of rows.

    `reading` overrides how the training data was read: encoding, sheet, decimal, date_order.
    """
    write = tables.writer_for(output)
    if Path(output).resolve() == Path(source).resolve():
        raise ConfigurationError(f"{output} is the input. Choose another --output.")
    card = model.card
    with tempfile.TemporaryDirectory(prefix="treadle-") as scratch:
        local = _fetch(source, Path(scratch, "source"))
        if isinstance(model.recipe, CustomRecipe):
            local = local.absolute()
            with model.code.running():
                rows = sum(card.sizes.values())

                def apply(use: Callable[..., Columns], source: Path) -> Columns:
                    using = partial(use, model, model.recipe)
                    return new_input.apply(model, source, using, rows, learnt, converted)

                columns = apply(_own_predictions, local)
                if not refit:
                    refitting.check(local, lambda part: apply(_own_samples, part)["id"])
        else:
            given = {key: value for key, value in reading.items() if value is not None}
            # Dates may be spelt otherwise than in training; the order learnt then settles doubt.
            options = Data.model_validate(card.params["data"] | {"date_order": "auto"} | given)
            reader, folder = readers.for_recipe(card.recipe), Path(scratch, "data")
            prepared = reader.prepare_inputs(local, options, card.preprocessing, folder)
            found = model.predict(prepared, np.arange(len(prepared)))
            columns = _origins(prepared, found.sample) | _results(card, found)
    with storage.writing(output) as file:
        write(columns, file)
    return len(next(iter(columns.values())))


def _fetch(source: str, folder: Path) -> Path:
    if not storage.is_remote(source):
        return Path(source).expanduser()
    if not storage.exists(source):
        raise DataError(f"There is nothing at {source}.")
    names = [entry.name for entry in storage.walk(source)]
    for name in names:
        if ".." not in name.split("/"):
            storage.copy(storage.join(source, name), folder / name.lstrip("/"))
    if names:
        return folder
    storage.copy(source, folder / Path(source).name)
    return folder / Path(source).name


def _origins(prepared: Prepared, samples: Array) -> dict[str, Array]:
    columns = {}
    recipe, rows = prepared.manifest["recipe"], prepared["row"][samples]
    if recipe != "table" or len(prepared.files) > 1:
        columns["file"] = np.array(prepared.files, object)[prepared["file"][samples]]
    if recipe == "graphs":
        columns["cloud"] = np.maximum(rows - 1, 0)
        columns["node"] = np.arange(len(samples)) - prepared["offsets"][samples]
    elif rows.any():
        columns["row"] = rows
    return columns


def _results(card: Card, found: Predictions) -> dict[str, Array]:
    if not card.classes:
        assert found.spread is not None
        return _by_column("prediction", found.values) | _by_column("spread", found.spread)
    best = found.values.argmax(1)
    columns = {
        "prediction": np.array(card.classes, object)[best],
        "confidence": found.values.max(1),
    }
    if found.spread is not None:
        columns["spread"] = found.spread[np.arange(len(best)), best]
    names = [f"probability_{name}" for name in card.classes]
    return columns | dict(zip(names, found.values.T, strict=True))


def _by_column(name: str, values: Array) -> dict[str, Array]:
    values = values.reshape(len(values), -1)
    if values.shape[1] == 1:
        return {name: values[:, 0]}
    return {f"{name}_{at}": column for at, column in enumerate(values.T)}


def _own_samples(model: TrainedModel, recipe: CustomRecipe, files: Path) -> Columns:
    """A hash of each sample that the Module would get."""
    data = recipe.datamodule(files, "predict")
    model.restore(data)
    return {"id": refitting.hashes(data.predict_dataloader())}


def _own_predictions(model: TrainedModel, recipe: CustomRecipe, files: Path) -> dict[str, Array]:
    """What `predict_step` returns, as columns: a tensor, or a dict or tuple of tensors or lists."""
    data = recipe.datamodule(files, "predict")
    if not own_code.overrides(data, "predict_dataloader"):
        raise ConfigurationError(
            f"{type(data).__name__} needs a predict_dataloader that reads the files in data_dir."
        )
    model.replay(data)
    parts: dict[str, list[Array]] = {}
    trainer = recipe.trainer(model.device.type)
    for batch in trainer.predict(recipe.module(), datamodule=data, ckpt_path=str(model.path)) or []:
        if isinstance(batch, tuple):
            batch = {f"output_{at}": value for at, value in enumerate(batch)}
        for name, value in (batch if isinstance(batch, Mapping) else {"prediction": batch}).items():
            parts.setdefault(str(name), []).append(as_array(value))
    columns: dict[str, Array] = {}
    for name, values in parts.items():
        columns |= _by_column(name, np.concatenate(values))
    if len({len(column) for column in columns.values()}) != 1:
        raise ConfigurationError("predict_step should return one row of each output for a sample.")
    return columns
