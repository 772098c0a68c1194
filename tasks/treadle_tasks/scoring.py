"""A published model, applied to prepared samples with its own code and preprocessing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from treadle import DataModule, Module, checkpoint
from treadle_tasks import layout, recipes
from treadle_tasks.data import Array, Prepared, locked, own_code
from treadle_tasks.data.made_files import TrainingFiles
from treadle_tasks.data.project_code import ProjectCode
from treadle_tasks.errors import DataError, listing
from treadle_tasks.recipes import replay
from treadle_tasks.recipes.card import load_model, seal_of
from treadle_tasks.recipes.custom import CustomRecipe
from treadle_tasks.recipes.seal import SealError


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
    """What a model.ckpt holds, ready to use once it has answered its stored inputs as before."""

    def __init__(
        self,
        path: Path,
        home: Path = Path(),
        *,
        name: str | None = None,
        fetch_prepared: Callable[[], object] | None = None,
        use_gpu: bool = True,
    ) -> None:
        """`home` has the user's code and prepared data. A user's classes need `code.running()`."""
        self.path, self.name = path.resolve(), name or f"The model in {path}"
        self._saved, self.card = load_model(path)
        self.seal = seal_of(self._saved)
        self.recipe = recipes.for_card(self.card)
        self.device = torch.device("cuda" if use_gpu and torch.cuda.is_available() else "cpu")
        self.code = ProjectCode(home)
        self.training_files = TrainingFiles(
            self.code.home / layout.PREPARED / own_code.FILES,
            self.seal.made if self.seal else None,
            fetch_prepared or partial(locked.require_prepared, self.path, self.code.home),
        )
        self._check_code()
        self._is_replayed = False
        self.replay()

    @cached_property
    def module(self) -> Module:
        """The model with its trained weights."""
        with self.code.running():
            return self.recipe.restored(self._saved)

    def replay(self, data: DataModule | None = None, stage: str = "predict") -> None:
        """Run the stored inputs. A Module that cannot be built without `data` waits for it."""
        seal, recipe = self.seal, self.recipe
        if self._is_replayed or not (seal and seal.outputs) or (seal.needs_data and data is None):
            return
        try:
            if isinstance(recipe, recipes.BuiltInRecipe):
                outputs = replay.built_in_outputs(recipe.predictor(self.module).eval(), seal.inputs)
            else:
                assert isinstance(recipe, CustomRecipe)
                with self.code.running():
                    # A copy of its own, since a user's steps may change their Module.
                    outputs = replay.own_outputs(recipe.restored(self._saved, data, stage), seal)
        except MemoryError:
            raise
        except Exception as error:
            raise seal.failure(self.name, f"its stored inputs end in {error!r}") from None
        seal.check(outputs, self.name)
        self._is_replayed = True

    def restore(self, data: DataModule) -> None:
        """Give a DataModule the state that it had in training, as a Trainer does after `setup`."""
        checkpoint.restore_datamodule(data, self._saved)

    def predict(self, prepared: Prepared, rows: Array) -> Predictions:
        """The model's outputs for these samples, in full precision."""
        recipe = self.recipe
        if prepared.manifest["recipe"] != self.card.recipe:
            raise DataError(f"The model takes {self.card.recipe}, and the data is of another kind.")
        assert isinstance(recipe, recipes.BuiltInRecipe)
        predictor = recipe.predictor(self.module).to(self.device).eval()
        size = recipe.evaluation_batch_size(prepared)
        batches = []
        with torch.inference_mode():
            for start in range(0, len(rows), size):
                inputs = recipe.inputs(prepared, rows[start : start + size])
                outputs = predictor(*(tensor.to(self.device) for tensor in inputs))
                batches.append([output.cpu().numpy() for output in outputs])
        return Predictions(prepared.owners(rows), *map(np.concatenate, zip(*batches, strict=True)))

    def _check_code(self) -> None:
        home, changed = self.code.home, []
        if self.seal:
            changed = self.seal.changed_code(home)
        elif isinstance(self.recipe, CustomRecipe):
            then, ours = locked.inputs_of(self.path, home), self.recipe.code_files(home)
            changed = [one for one in ours if one in then and locked.md5(home / one) != then[one]]
        if isinstance(self.recipe, CustomRecipe):
            checked = [*self.recipe.code_files(home), *(self.seal.code if self.seal else ())]
            weights = self.recipe.model_options["init_from"]
            changed += locked.changed_inputs(self.path, home, but=[*checked, weights])
        if changed:
            raise SealError(
                f"{self.name} was trained with other code or settings than are now in "
                f"{listing(changed, 5)}, so its answers could be wrong. Put those back, or train "
                "again with `treadle run`. A registered version keeps its own: choose one with "
                "--model."
            )
