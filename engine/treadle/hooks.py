"""The hooks that a module or a data module can override.

The loops pass arguments by position, and only as many as an override takes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.data.transfer import move_to_device
from treadle.hook_table import default_hooks


@default_hooks
class DataHooks:
    """Hooks of both modules and data modules. A data module's loaders and transfers win."""

    prepare_data_per_node: bool = True

    def prepare_data(self) -> None:
        """Download or write data. One process per node runs it, so it should assign nothing."""

    def setup(self, stage: str | None = None) -> None:
        """Build data sets for `fit`, `validate`, `test` or `predict`. Every rank runs it."""

    def teardown(self, stage: str | None = None) -> None:
        """Undo `setup`."""

    def train_dataloader(self) -> Any:
        """A loader, or a list or dict of `DataLoader`s to be drawn from together."""

    def val_dataloader(self) -> Any:
        """One loader, or a list of them."""

    def test_dataloader(self) -> Any:
        """One loader, or a list of them."""

    def predict_dataloader(self) -> Any:
        """One loader, or a list of them."""

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        return batch

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int = 0
    ) -> Any:
        """Move containers, dataclasses, graphs and whatever else has a `to` method."""
        return move_to_device(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        return batch

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add top-level keys to a checkpoint."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Read what `on_save_checkpoint` added."""


@default_hooks
class ModuleHooks:
    """Events of a run, as a module sees them. docs/engine-reference.md gives their order."""

    def configure_callbacks(self) -> Any:
        """Callbacks that this module needs. They replace the trainer's of the same type."""

    def configure_model(self) -> None:
        """Create layers, after `setup` and before weights are loaded. It runs for every run."""

    def on_fit_start(self) -> None: ...
    def on_fit_end(self) -> None: ...
    def on_exception(self, exception: BaseException) -> None: ...
    def on_epoch_start(self) -> None: ...
    def on_epoch_end(self) -> None: ...

    def on_train_start(self) -> None: ...
    def on_train_epoch_start(self) -> None: ...
    def on_train_batch_start(
        self, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> int | None:
        """Return -1 to skip the rest of the epoch."""
        return None

    def training_step_end(self, output: Any) -> Any:
        return output

    def on_before_zero_grad(self, optimizer: Optimizer) -> None: ...
    def on_before_backward(self, loss: Tensor) -> None: ...
    def on_after_backward(self) -> None: ...
    def on_before_optimizer_step(self, optimizer: Optimizer) -> None: ...
    def on_train_batch_end(
        self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None: ...
    def training_epoch_end(self, outputs: list[Any]) -> None: ...
    def on_train_epoch_end(self) -> None: ...
    def on_train_end(self) -> None: ...

    def on_validation_start(self) -> None: ...
    def on_validation_epoch_start(self) -> None: ...
    def on_validation_batch_start(
        self, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None: ...
    def validation_step_end(self, output: Any) -> Any:
        return output

    def on_validation_batch_end(
        self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None: ...
    def validation_epoch_end(self, outputs: list[Any]) -> None: ...
    def on_validation_epoch_end(self) -> None: ...
    def on_validation_end(self) -> None: ...

    def on_test_start(self) -> None: ...
    def on_test_epoch_start(self) -> None: ...
    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...
    def test_step_end(self, output: Any) -> Any:
        return output

    def on_test_batch_end(
        self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None: ...
    def test_epoch_end(self, outputs: list[Any]) -> None: ...
    def on_test_epoch_end(self) -> None: ...
    def on_test_end(self) -> None: ...

    def on_predict_start(self) -> None: ...
    def on_predict_epoch_start(self) -> None: ...
    def on_predict_batch_start(
        self, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None: ...
    def on_predict_batch_end(
        self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None: ...
    def on_predict_epoch_end(self) -> None: ...
    def on_predict_end(self) -> None: ...
