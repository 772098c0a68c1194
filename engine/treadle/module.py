"""`Module`: a network with its steps and its optimizers."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle import checkpoint
from treadle.attachment import Attached
from treadle.errors import ConfigurationError
from treadle.hook_table import default_hooks
from treadle.hooks import DataHooks, ModuleHooks
from treadle.hyperparameters import Hyperparameters

if TYPE_CHECKING:
    from treadle.loggers import Logger
    from treadle.loops.run import Run
    from treadle.loops.update import Update


@default_hooks
class Module(Attached, Hyperparameters, DataHooks, ModuleHooks, nn.Module):
    """Override `training_step` and `configure_optimizers`, and any other step or hook."""

    automatic_optimization: bool = True
    strict_loading: bool = True
    # Set only while a run is under way, so that a module and its run do not keep each other alive.
    _run: "Run | None" = None

    # The steps.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Take `(batch, batch_idx)`; return a loss, a dict with `loss`, or `None` to skip."""

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Take `(batch, batch_idx)`, and `dataloader_idx` if there are several loaders."""

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """As `validation_step`."""

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """As `validation_step`. By default it returns `self(batch)`."""
        return self(args[0] if args else kwargs["batch"])

    def configure_optimizers(self) -> Any:
        """Return the optimizers and their schedulers."""

    # Switches around evaluation. Without an override, each submodule gets its own mode back.

    def on_validation_model_eval(self) -> None:
        self.eval()

    def on_validation_model_train(self) -> None:
        self.train()

    def on_test_model_eval(self) -> None:
        self.eval()

    def on_test_model_train(self) -> None:
        self.train()

    def on_predict_model_eval(self) -> None:
        self.eval()

    def on_predict_model_train(self) -> None:
        self.train()

    # Logging.

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        *,
        sync_dist: bool = False,
        add_dataloader_idx: bool = True,
        batch_size: int | Tensor | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Record a number, a one-element tensor or a torchmetrics object."""
        run = self._run
        if run is None:
            warnings.warn("self.log does nothing outside a Trainer's run.", stacklevel=2)
            return
        request = (
            name,
            prog_bar,
            logger,
            on_step,
            on_epoch,
            reduce_fx,
            sync_dist,
            add_dataloader_idx,
            rank_zero_only,
        )
        run.metrics.log(request, value, batch_size)

    def log_dict(self, dictionary: Mapping[str, Any], *args: Any, **options: Any) -> None:
        """`log` each item of a mapping or a torchmetrics collection."""
        for name, value in dictionary.items():
            self.log(name, value, *args, **options)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on rank 0 only."""
        if self.global_rank == 0:
            print(*args, **kwargs)

    # Optimisation. The loops call the first five only where a subclass overrides them.

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Compute gradients. An `(optimizer, optimizer_idx)` after the loss is accepted."""
        loss.backward(*(() if args and isinstance(args[0], Optimizer) else args), **kwargs)

    def optimizer_step(
        self,
        epoch: int,
        batch_idx: int,
        optimizer: Optimizer,
        optimizer_closure: Callable[[], Any] | None = None,
    ) -> None:
        optimizer.step(closure=optimizer_closure)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        optimizer.zero_grad()

    def lr_scheduler_step(self, scheduler: Any, metric: Any = None) -> None:
        scheduler.step(*(() if metric is None else (metric,)))

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def clip_gradients(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip the gradients of an optimizer's parameters, by `"norm"` (default) or `"value"`."""
        self._update("clip_gradients").clip(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimizer, or a list of them. Stepping one counts towards `global_step`."""
        update = self._update("optimizers")
        optimizers = update.handles if use_pl_optimizer else update.optimizers
        return optimizers[0] if len(optimizers) == 1 else optimizers

    def lr_schedulers(self) -> Any:
        """The scheduler, a list of them, or `None`."""
        schedulers = [config.scheduler for config in self._update("lr_schedulers").schedulers]
        return schedulers[0] if len(schedulers) == 1 else schedulers or None

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """`loss.backward()` under manual optimisation, with loss scaling and other ranks."""
        self._update("manual_backward").manual_backward(loss, *args, **kwargs)

    def toggle_optimizer(self, optimizer: Optimizer) -> None:
        """Freeze the parameters that only the other optimizers hold."""
        self._update("toggle_optimizer").toggle(optimizer)

    def untoggle_optimizer(self, optimizer: Optimizer) -> None:
        """Undo `toggle_optimizer`."""
        self._update("untoggle_optimizer").untoggle()

    @contextmanager
    def toggled_optimizer(self, optimizer: Optimizer) -> Iterator[None]:
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    def freeze(self) -> None:
        """Stop all gradients, and switch to eval mode."""
        self.requires_grad_(False).eval()

    def unfreeze(self) -> None:
        self.requires_grad_(True).train()

    def _update(self, caller: str) -> "Update":
        if self._run is None or self._run.update is None:
            raise ConfigurationError(
                f"self.{caller}() works only during a fit. Afterwards, use trainer.optimizers."
            )
        return self._run.update

    # The run, as seen from the module.

    @property
    def device(self) -> torch.device:
        if self._run is not None:
            return self._run.strategy.root_device
        tensor = next(chain(self.parameters(), self.buffers()), None)
        return torch.device("cpu") if tensor is None else tensor.device

    @property
    def dtype(self) -> torch.dtype:
        dtypes = (p.dtype for p in self.parameters() if p.is_floating_point())
        return next(dtypes, torch.get_default_dtype())

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def current_epoch(self) -> int:
        return self.trainer.current_epoch if self.trainer else 0

    @property
    def global_step(self) -> int:
        return self.trainer.global_step if self.trainer else 0

    @property
    def global_rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def local_rank(self) -> int:
        return self.trainer.local_rank if self.trainer else 0

    @property
    def logger(self) -> "Logger | None":
        return self.trainer.logger if self.trainer else None

    @property
    def loggers(self) -> "list[Logger]":
        return self.trainer.loggers if self.trainer else []

    def all_gather(self, data: Any, sync_grads: bool = False) -> Any:
        """Every rank's tensors, stacked along a new first axis."""
        return self.trainer.strategy.all_gather(data, sync_grads=sync_grads)

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: str | torch.device | None = None,
        strict: bool | None = None,
        **overrides: Any,
    ) -> Self:
        """Build a module from saved hyperparameters and weights, on the CPU or `map_location`."""
        saved = checkpoint.load(checkpoint_path)
        name = saved.get("hparams_name") or "kwargs"
        module = cls._from_saved(saved.get("hyper_parameters", {}), name, overrides)
        module.configure_model()
        checkpoint.restore_module(module, saved, strict=strict)
        return module.to(map_location) if isinstance(map_location, str | torch.device) else module


LightningModule = Module


def modules_in(module: Module) -> list[Module]:
    """The module, and any that it holds: those can log and read the trainer too."""
    return [part for part in module.modules() if isinstance(part, Module)]
