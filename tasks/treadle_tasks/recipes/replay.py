"""Storing a few inputs with a model's outputs, and running them again. Both use the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from ruamel.yaml import YAML
from torch import Tensor, nn

from treadle import DataModule, Module, seed_everything
from treadle.randomness import generators_preserved
from treadle_tasks import dependencies, layout
from treadle_tasks.data import Json, Prepared, Splits, made_files, own_code
from treadle_tasks.data.project_code import imported_files
from treadle_tasks.errors import listing
from treadle_tasks.recipes import probing, seal
from treadle_tasks.recipes.base import BuiltInRecipe
from treadle_tasks.recipes.custom import CustomRecipe
from treadle_tasks.recipes.seal import SAMPLES, Seal

_USUAL_BYTES = 1 << 18
_MOST_BYTES = 1 << 25


@contextmanager
def repeatably() -> Iterator[None]:
    """With fixed draws, and one thread: sums, and so the stored bytes, follow the thread count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with generators_preserved(torch.device("cpu")), torch.no_grad():
            seed_everything(0, verbose=False)
            yield
    finally:
        torch.set_num_threads(threads)


def built_in_outputs(predictor: nn.Module, inputs: list[Tensor]) -> dict[str, Tensor]:
    """What a built-in recipe's predictor, or its export, gives."""
    with repeatably():
        return dict(zip(("prediction", "spread"), predictor(*inputs), strict=False))


def own_outputs(module: Module, stored: Seal) -> dict[str, Tensor]:
    """What a user's Module now gives for each stored output."""
    found: dict[str, Tensor] = {}
    for name in probing.CALLS:
        if any(key.startswith(name) for key in stored.outputs):
            with repeatably():
                found |= probing.call(module, name, stored.inputs)
    return {name: found[name] for name in stored.outputs}


def seal_built_in(recipe: BuiltInRecipe, saved: Json, prepared: Prepared, splits: Splits) -> Seal:
    """The seal of a built-in recipe's weights, with samples from all over the test split."""
    size = sum(one.nbytes for one in recipe.inputs(prepared, splits.test[:1]))
    count = min(SAMPLES, max(2, _USUAL_BYTES // size))
    inputs = list(recipe.inputs(prepared, splits.test[:: -(-len(splits.test) // count)]))
    outputs = built_in_outputs(recipe.predictor(recipe.restored(saved)).eval(), inputs)
    scale = max(recipe.card.preprocessing.get("targets", {}).get("deviation", [1.0]))
    imported = [] if recipe.model_options.get("backbone", "cnn") == "cnn" else ["torchvision"]
    return Seal(seal.packages(imported), inputs, outputs, dict.fromkeys(outputs, scale))


def seal_own(recipe: CustomRecipe, saved: Json, prepared: Prepared, data: DataModule) -> Seal:
    """The seal of a user's Module. It replays whichever of its calls work on stored samples."""
    code = {*recipe.code_files(), *imported_files(Path.cwd())}
    if unlisted := sorted(code - {*recipe.code_files(), *made_files.matching(code, _declared())}):
        print(
            f"The model imports {listing(unlisted, 5)} as it runs. Add that to the deps of fit in "
            "dvc.yaml, or a change there will start no training."
        )
    imported = {
        one.partition(".")[0] for name in code for one in dependencies.imports(Path(name), Path())
    }
    own = {part for name in code for part in Path(name).with_suffix("").parts}
    stored = Seal(
        seal.packages(sorted(imported - own)),
        code={name: seal.digests(Path(name)) for name in sorted(code)},
        made=prepared.manifest.get("made", {}),
        outside=prepared.manifest.get("outside", []),
    )
    cause: object = "neither forward, predict_step nor validation_step gave the same numbers twice"
    try:
        module = recipe.restored(saved, data, "validate")
        for batch in _batches(module, data):
            if outputs := _repeatable_outputs(module, batch):
                stored = replace(stored, inputs=batch, outputs=outputs)
                needs_data = own_code.overrides(module, "setup") and not _stands_alone(
                    recipe, saved, stored
                )
                return replace(stored, needs_data=needs_data)
    except Exception as error:  # Whatever the user's code raises, the training must be kept.
        cause = repr(error)
    print(f"No samples are stored for a replay, so a changed package will go unnoticed: {cause}.")
    return stored


def _declared() -> list[str]:
    if not layout.PIPELINE.exists():
        return []
    return list(
        dependencies.read_pipeline(Path(), YAML(typ="safe"))["stages"]["fit"].get("deps", [])
    )


def _stands_alone(recipe: CustomRecipe, saved: Json, stored: Seal) -> bool:
    with suppress(Exception):
        stored.check(own_outputs(recipe.restored(saved), stored), "")
        return True
    return False


def _batches(module: Module, data: DataModule) -> Iterator[Any]:
    """The first samples of a loader, and failing that the Module's own example."""
    hook = "val_dataloader" if own_code.overrides(data, "val_dataloader") else "train_dataloader"
    batch = None
    with suppress(Exception), repeatably():
        loaders = getattr(data, hook)()
        loader = loaders[0] if isinstance(loaders, list | tuple) else loaders
        batch = probing.first_samples(next(iter(loader)), SAMPLES)
    if (size := sum(getattr(one, "nbytes", 0) for one in probing.columns(batch))) > _USUAL_BYTES:
        batch = probing.first_samples(batch, max(2, SAMPLES * _USUAL_BYTES // size))
    if batch is not None and size <= _MOST_BYTES:
        yield batch
    if all(isinstance(one, Tensor) for one in probing.example_of(module)):
        yield [one.detach().cpu() for one in probing.example_of(module)]


def _repeatable_outputs(module: Module, batch: Any) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name in probing.CALLS:
        if name == "validation_step" and found:  # What it logs need not be the model's answer.
            break
        with suppress(Exception):
            with repeatably():
                first = probing.call(module, name, batch)
            with repeatably():
                again = probing.call(module, name, batch)
            if sum(one.nbytes for one in first.values()) <= _MOST_BYTES:
                found |= {k: v for k, v in first.items() if not seal.difference(v, again[k], 0)}
    return found
