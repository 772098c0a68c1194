"""What the stages ask of a recipe."""

import copy
import math
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from treadle import Module, checkpoint
from treadle_tasks.data import Array, Json, Prepared, Splits
from treadle_tasks.recipes.batches import Batches, batch_starts
from treadle_tasks.recipes.card import Card


class Recipe(ABC):
    """Builds the model that a card describes, and feeds it."""

    least_per_rank: ClassVar[int] = 1
    """The fewest samples that a rank's part of a batch may have."""

    sets_batch_size = True

    def __init__(self, card: Card) -> None:
        self.card = card
        self.model_options = card.params["model"]

    @property
    def monitor(self) -> tuple[str | None, str]:
        """The logged value that picks the best epoch, and `min` or `max`."""
        return "val_loss", "min"

    @property
    def batch_size(self) -> int:
        """Samples in a batch, over all ranks."""
        given = self.card.params["trainer"]["batch_size"]
        return self.default_batch_size() if given == "auto" else int(given)

    @property
    def max_epochs(self) -> int:
        """The length of training."""
        given = self.card.params["trainer"]["max_epochs"]
        return self.default_epochs() if given == "auto" else int(given)

    @abstractmethod
    def default_batch_size(self) -> int:
        """What `batch_size: auto` means."""

    @abstractmethod
    def default_epochs(self) -> int:
        """What `max_epochs: auto` means."""

    @abstractmethod
    def module(self) -> Module:
        """The model, with fresh weights."""

    def restored(self, saved: Json) -> Module:
        """The model with a checkpoint's weights, on the CPU and ready to answer."""
        module = self.module()
        module.configure_model()
        return self._with_weights(module, saved)

    def _with_weights(self, module: Module, saved: Json) -> Module:
        # A user's `on_load_checkpoint` may change what it is given.
        checkpoint.restore_module(module, saved | {"state_dict": copy.copy(saved["state_dict"])})
        return module.eval()

    def load_pretrained(self, module: Module, weights: bool | str) -> None:  # noqa: B027
        """Take the weights that `model.pretrained` names, where the recipe has any."""

    def curve_point(self, logged: Json) -> Json:
        """What the curves keep of an epoch's logged values."""
        # The solver logs the training loss once more, under the name of its one condition.
        return {name: value for name, value in logged.items() if name != "data_loss"}

    @abstractmethod
    def fit_data(self, prepared: Prepared, splits: Splits, ranks: int) -> dict[str, Any]:
        """The arguments that give `Trainer.fit` its data."""


class BuiltInRecipe(Recipe):
    """A recipe whose samples are rows of prepared arrays."""

    batch_size_range: ClassVar[tuple[int, int]]
    epoch_range: ClassVar[tuple[int, int]]
    wanted_steps: ClassVar[int]

    def default_batch_size(self) -> int:
        """A power of two that gives an epoch some sixteen steps, within the recipe's range."""
        low, high = self.batch_size_range
        return min(high, max(low, 1 << (self.card.sizes["train"] // 32).bit_length()))

    def default_epochs(self) -> int:
        low, high = self.epoch_range
        steps = math.ceil(self.card.sizes["train"] / self.batch_size)
        return min(high, max(low, math.ceil(self.wanted_steps / steps)))

    @property
    def total_steps(self) -> int:
        """The updates in a fit that does not stop early."""
        batches = len(batch_starts(self.card.sizes["train"], self.batch_size))
        window: int = self.card.params["trainer"]["accumulate_grad_batches"]
        return self.max_epochs * math.ceil(batches / window)

    @abstractmethod
    def predictor(self, module: Module) -> nn.Module:
        """From `inputs` to a pair: probabilities or values in the target's units, and their spread.

        It holds all of the preprocessing, and only tensor operations, so that it can be exported.
        """

    @abstractmethod
    def inputs(self, prepared: Prepared, rows: Array) -> tuple[Tensor, ...]:
        """These samples as the predictor takes them, whatever data set they are part of."""

    @abstractmethod
    def example_inputs(self) -> tuple[Tensor, ...]:
        """Two samples' worth of `inputs`, of which only the shapes and types matter."""

    @abstractmethod
    def batch(self, prepared: Prepared, rows: Array) -> Any:
        """These samples as the module's steps take them."""

    @abstractmethod
    def evaluation_batch_size(self, prepared: Prepared) -> int:
        """How many samples to pass through the model at once, when no gradient is needed."""

    def fit_data(self, prepared: Prepared, splits: Splits, ranks: int) -> dict[str, Any]:
        cut = partial(self.batch, prepared)
        shuffle = self.card.params["trainer"]["shuffle"]
        size = self.evaluation_batch_size(prepared) * ranks
        train = Batches(cut, splits.train, self.batch_size, shuffle=shuffle)
        train.batch_size = self.batch_size * len(prepared["inputs"]) // (len(prepared) * ranks)
        return {
            "train_dataloaders": train,
            "val_dataloaders": Batches(cut, splits.validation, size, shuffle=False),
        }
