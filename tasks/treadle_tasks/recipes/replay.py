"""Storing a few inputs with a model's outputs, and running them again. Both use the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle import DataModule, Module, seed_everything
from treadle.randomness import generators_preserved
from treadle_tasks import dependencies
from treadle_tasks.data import Json, Prepared, Splits, own_code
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
    code = [Path(name) for name in recipe.code_files()]
    imported = {
        one.partition(".")[0] for path in code for one in dependencies.imports(path, Path())
    }
    stored = Seal(
        seal.packages([name for name in imported if not dependencies.own_code([name], Path())]),
        code={path.as_posix(): seal.digests(path) for path in code},
        made=prepared.manifest.get("made", {}),
    )
    cause: object = "neither forward, predict_step nor validation_step gave the same numbers twice"
    for beside in (None, data):
        try:
            module = recipe.restored(saved, beside)
            for batch in _batches(module, data):
                if outputs := _repeatable_outputs(module, batch):
                    return replace(stored, inputs=batch, outputs=outputs, needs_data=bool(beside))
        except Exception as error:  # Whatever the user's code raises, the training must be kept.
            cause = repr(error)
    print(f"No samples are stored for a replay, so a changed package will go unnoticed: {cause}.")
    return replace(stored, needs_data=True)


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
