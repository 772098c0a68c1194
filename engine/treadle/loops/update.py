"""From a batch to new weights: what automatic and manual optimisation share."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from treadle.containers import map_tensors
from treadle.errors import ConfigurationError
from treadle.hook_table import Hook
from treadle.loops import gradients, optimizers
from treadle.loops.fused import fused_form, match_strides
from treadle.loops.losses import LossWatch
from treadle.loops.precision import LossScale, overflowed

if TYPE_CHECKING:
    from treadle.loops.run import Run


class Update(ABC):
    """Owns a fit's optimizers. The loop calls `train` for each batch, `apply` for each window."""

    def __init__(self, run: "Run") -> None:
        self._run, self._metrics, self._progress = run, run.metrics, run.progress
        automatic = run.module.automatic_optimization
        given = run.hooks.require("configure_optimizers")()
        self.optimizers, self.schedulers = optimizers.parse(given, automatic=automatic)
        self.handles: list[Any] = self.optimizers
        self.losses = LossWatch(run.progress, run.strategy)
        self.loss_scale = LossScale() if run.precision == "16-mixed" else None
        self.window = gradients.Window(self.optimizers, run.strategy, run.ranks_are_coupled)
        self._fused = [fused_form(optimizer) for optimizer in self.optimizers]
        self._frozen_by_toggle: list[Tensor] = []
        for optimizer in self.optimizers:
            # Skipped and fused updates would make schedulers warn that they were stepped first.
            vars(optimizer)["_opt_called"] = True
        self._step = run.step("training_step", 2, cache_casts=automatic)
        self._step_end = run.hooks.method("training_step_end", 1)
        self._before_backward = run.hooks.event("on_before_backward", 1)
        self._after_backward = run.hooks.event("on_after_backward")
        self._before_step = run.hooks.event("on_before_optimizer_step", 1)

    @abstractmethod
    def train(self, batch: Any, index: int, last: bool) -> dict[str, Any] | None:
        """Run the step on a batch, the `last` of its window or not. Returns its detached output."""

    @abstractmethod
    def idle(self, borrowed: Any, index: int) -> None:
        """Take part, with no weight, in a step for which this rank has no batch."""

    @abstractmethod
    def apply(self, index: int) -> bool:
        """End the window. True if the weights were updated."""

    def release(self) -> None:
        """Drop all that refers to the run, keeping what a later checkpoint needs."""
        self.window.release()
        kept = ("optimizers", "schedulers", "loss_scale", "losses", "window")
        self.__dict__ = {name: vars(self)[name] for name in kept}

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        raise ConfigurationError("manual_backward needs self.automatic_optimization = False.")

    def clip(self, optimizer: Optimizer, limit: float | None, algorithm: str | None) -> None:
        settings = self._run.settings
        limit = settings.gradient_clip_val if limit is None else limit
        gradients.clip(optimizer, limit, algorithm or settings.gradient_clip_algorithm)

    def toggle(self, optimizer: Optimizer) -> None:
        self.untoggle()
        own = set(optimizers.parameters_of([optimizer]))
        others = (p for p in optimizers.parameters_of(self.optimizers) if p not in own)
        self._frozen_by_toggle = [p.requires_grad_(False) for p in others if p.requires_grad]

    def untoggle(self) -> None:
        while self._frozen_by_toggle:
            self._frozen_by_toggle.pop().requires_grad_(True)

    def _forward(self, batch: Any, index: int) -> Any:
        output = self._step(batch, index)
        return output if self._step_end is None else self._step_end(output)

    def _detached(self, output: Any) -> dict[str, Any]:
        """A step's dict as hooks get it."""
        if not isinstance(output, dict):
            raise ConfigurationError(
                f"training_step returned a {type(output).__name__}. Return a loss tensor, a dict "
                "with 'loss', or None."
            )
        detached: dict[str, Any] = map_tensors(output, Tensor.detach)
        if isinstance(loss := detached.get("loss"), Tensor) and loss.numel() == 1:
            self._metrics.note_loss(loss.reshape(()))
        return detached

    def _step_optimizer(self, place: int, closure: Hook | None, **options: Any) -> Any:
        fused, optimizer = self._fused[place], self.optimizers[place]
        if fused is not None and not options:
            return fused.step()
        if optimizer.defaults.get("fused"):
            match_strides(optimizer)
        return optimizer.step(**options, **({} if closure is None else {"closure": closure}))

    def _overflowed(self, stepping: list[Optimizer], loss_scale: LossScale) -> bool:
        found = self._run.strategy.any(overflowed(optimizers.gradients_of(stepping)))
        loss_scale.record(found)
        return found
