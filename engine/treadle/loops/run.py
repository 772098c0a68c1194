"""`Run`: what the loops of one `fit`, `validate`, `test` or `predict` call share."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from treadle import hook_table
from treadle.containers import map_tensors
from treadle.data.transfer import move_to_device
from treadle.errors import ConfigurationError
from treadle.hook_table import Hook, HookTable
from treadle.loops.loaders import Loaders
from treadle.loops.modes import ModeChanges
from treadle.loops.precision import under_autocast
from treadle.loops.progress import Progress
from treadle.loops.signals import Signals
from treadle.metrics.store import Metrics, Scope
from treadle.randomness import derive, reseeder

if TYPE_CHECKING:
    from treadle.datamodule import DataModule
    from treadle.distributed.batchnorm import SharedBatchNorm
    from treadle.distributed.fsdp import Sharding
    from treadle.loops.resuming import Start
    from treadle.loops.saving import Saver
    from treadle.loops.update import Update
    from treadle.module import Module
    from treadle.settings import Settings
    from treadle.trainer import Trainer

_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)


class Run:
    """A finished run refers to nothing that refers to it, so dropping the trainer frees it all."""

    hooks: HookTable
    saver: "Saver"

    def __init__(
        self,
        trainer: "Trainer",
        module: "Module",
        datamodule: "DataModule | None",
        loaders: dict[str, Loaders],
        progress: Progress,
    ) -> None:
        self._trainer = weakref.ref(trainer)
        self.module, self.datamodule, self.loaders = module, datamodule, loaders
        self.strategy, self.precision = trainer.strategy, trainer.precision
        self.profiler, self.state = trainer.profiler, trainer.state
        self.progress = progress
        self.metrics = Metrics(module, self.strategy, progress)
        self.signals = Signals()
        self.update: Update | None = None
        self.sharding: Sharding | None = None
        self.batch_norm: SharedBatchNorm | None = None
        self.cleanup = ExitStack()
        self.start: Start | None = None
        self.held_state: dict[str, Any] | None = None
        """What a validation has set aside of the state of training."""
        self.seed = 0
        """For this run's draws. Data is always set up under the fit's, which `progress` has."""
        self.start_tallies()
        self.outputs: list[dict[str, Any]] = []
        self.modes = ModeChanges(module)
        self.is_last_batch = False
        self.step_is_open = False
        """An update was made, and its step values have not been dealt with."""
        self.final_state: dict[str, Any] | None = None
        """The loop's part of a checkpoint, fixed when training stopped."""
        self.earlier_seconds = 0.0
        self.shared_seconds: float | None = None
        self._started = monotonic()
        self._steps: dict[tuple[str, int], Hook] = {}

    @property
    def trainer(self) -> "Trainer":
        trainer = self._trainer()
        assert trainer is not None
        return trainer

    @property
    def settings(self) -> "Settings":
        return self.trainer

    @property
    def seconds(self) -> float:
        """Time spent in this call, as all ranks last agreed on it."""
        return self.own_seconds() if self.shared_seconds is None else self.shared_seconds

    def own_seconds(self) -> float:
        return monotonic() - self._started

    @property
    def ranks_are_coupled(self) -> bool:
        """Whether the ranks communicate inside forward and backward."""
        return self.strategy.sharded or bool(self.batch_norm and self.batch_norm.layers)

    @property
    def validates(self) -> bool:
        return (
            "val" in self.loaders
            and bool(self.settings.limit_val_batches)
            and hook_table.defines(self.module, "validation_step")
            and self.loaders["val"].is_defined(self)
            and (not self.loaders["val"].loaded or any(n != 0 for n in self.loaders["val"].counts))
        )

    @property
    def awaits_first_validation(self) -> bool:
        return self.validates and not self.progress.validated_at

    @property
    def reload_is_due(self) -> bool:
        every = self.settings.reload_dataloaders_every_n_epochs
        return bool(every) and self.progress.epoch - self.progress.loaded_at >= every

    @property
    def has_epoch_start_hooks(self) -> bool:
        return any(self.hooks.opening(name) for name in ("on_epoch_start", "on_train_epoch_start"))

    @property
    def has_epoch_end_hooks(self) -> bool:
        events = (self.hooks.opening(name) for name in ("on_train_epoch_end", "on_epoch_end"))
        return any(events) or hook_table.defines(self.module, "training_epoch_end")

    def may_log_at_epoch_end(self, name: str) -> bool:
        scopes = (self.batch_scope, self.epoch_scope)
        return self.strategy.any(
            self.has_epoch_end_hooks or any(name in scope.tally.labels for scope in scopes)
        )

    def start_tallies(self) -> None:
        self.batch_scope, self.epoch_scope = Scope(per_batch=True, training=True), Scope()

    def never_logged(self, name: str, watcher: str) -> ConfigurationError:
        return ConfigurationError(
            f"{watcher} monitors {name!r}, which was never logged. The logged names are "
            f"{sorted(self.metrics.latest)}. Monitor one of those, or call self.log({name!r}, ...)."
        )

    def reseed(self, purpose: str, batch: int | None = None) -> None:
        """Give a part of the run random draws that nothing before it can disturb."""
        progress, rank = self.progress, self.strategy.global_rank
        seed = derive(self.seed, purpose, rank, progress.epoch)
        self.reseed_batch(seed, progress.batch if batch is None else batch)

    @cached_property
    def reseed_batch(self) -> Hook:
        return reseeder(self.strategy.root_device)

    def step(self, name: str, offered: int, *, cache_casts: bool = True) -> Hook:
        """One of the module's steps, under this run's precision, compilation and sharding."""
        if (name, offered) not in self._steps:
            step = hook_table.find(self.module, name, offered)
            if step is None and name != "predict_step":
                raise hook_table.missing(self.module, name)
            step = step or self.module.predict_step
            step = under_autocast(
                step, self.precision, self.strategy.root_device, cache=cache_casts
            )
            step = step if self.sharding is None else self.sharding.entered(step)
            self._steps[name, offered] = self.profiler.timed("step", step)
        return self._steps[name, offered]

    @property
    def device_for_loading(self) -> torch.device:
        """Hooks that come before the transfer expect batches where the loader made them."""
        early = any(self._transfer_hook(name) for name in _TRANSFER_HOOKS[:2])
        return torch.device("cpu") if early else self.strategy.root_device

    @cached_property
    def transfer(self) -> Hook:
        """A function from a batch and its loader's index to the batch that the step gets."""
        before, own_move, after = (self._transfer_hook(name) for name in _TRANSFER_HOOKS)
        device, double = self.strategy.root_device, self.precision == "64-true"

        def transfer(batch: Any, loader_index: int) -> Any:
            if before is not None:
                batch = before(batch, loader_index)
            if own_move is None:
                batch = move_to_device(batch, device)
            else:
                batch = own_move(batch, device, loader_index)
            if double:
                batch = map_tensors(batch, _as_double)
            return batch if after is None else after(batch, loader_index)

        return self.profiler.timed("transfer", transfer)

    @contextmanager
    def going_through_the_motions(self, *, own_batch: bool = False) -> Iterator[None]:
        """Run a step that leaves no logged value: on a borrowed batch, or on one's own again."""
        if self.batch_norm is not None:
            self.batch_norm.counts_own_batch = own_batch
        try:
            with self.metrics.muted():
                yield
        finally:
            if self.batch_norm is not None:
                self.batch_norm.counts_own_batch = True

    def close_step(self) -> None:
        """After an update and its hooks: write the step's values if they are due, and drop them."""
        if self.step_is_open:
            self.step_is_open, row, every = False, self.metrics.row, self.settings.log_every_n_steps
            if every and not self.progress.global_step % every:
                self.write_row(self.metrics.merged(row))
            row.clear()

    def write_row(self, values: dict[str, Any], step: int | None = None) -> None:
        """Give the loggers numbers that are the same on all ranks, under the last update's step."""
        if values and self.strategy.is_global_zero:
            row = {key: float(value) for key, value in values.items()}
            row.setdefault("epoch", self.progress.epoch)
            step = max(self.progress.global_step - 1, 0) if step is None else step
            step = int(row.pop("step", step))  # A value logged as "step" sets the axis.
            for logger in self.trainer.loggers:
                logger.log_metrics(dict(row), step=step)

    def release(self) -> None:
        self.metrics.scope = self.metrics.batch = None
        for loaders in self.loaders.values():
            loaders.close()
        if self.update is not None:
            self.update.release()
        self.sharding = self.batch_norm = None
        self._steps.clear()
        for name in ("hooks", "saver", "transfer"):
            vars(self).pop(name, None)

    def _transfer_hook(self, name: str) -> Hook | None:
        offered = 3 if name == "transfer_batch_to_device" else 2
        own = hook_table.find(self.datamodule, name, offered)
        return own or hook_table.find(self.module, name, offered)


def _as_double(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
