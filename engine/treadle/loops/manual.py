"""Manual optimisation: the module calls backward and steps its optimizers itself."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from treadle.errors import ConfigurationError
from treadle.hook_table import Hook
from treadle.loops import gradients
from treadle.loops.optimizers import gradients_of
from treadle.loops.update import Update

if TYPE_CHECKING:
    from treadle.loops.run import Run


class OptimizerHandle:
    """What `self.optimizers()` gives: the optimizer, with `step` going through the engine."""

    def __init__(self, optimizer: Optimizer, step: Hook) -> None:
        vars(self).update(optimizer=optimizer, step=step)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.optimizer)  # So that isinstance holds, as schedulers require.

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["optimizer"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.optimizer, name, value)


class ManualUpdate(Update):
    """Between calls, gradients are always true ones: unscaled, and the mean over ranks."""

    def __init__(self, run: "Run") -> None:
        settings = run.settings
        if settings.gradient_clip_val or settings.accumulate_grad_batches > 1:
            raise ConfigurationError(
                "gradient_clip_val and accumulate_grad_batches need automatic optimisation. In "
                "training_step, call self.clip_gradients, or step every few batches."
            )
        if run.strategy.sharded:
            raise ConfigurationError("strategy='fsdp' needs automatic optimisation. Use 'ddp'.")
        super().__init__(run)
        self.handles = [
            OptimizerHandle(optimizer, run.profiler.timed("update", self._stepper(place)))
            for place, optimizer in enumerate(self.optimizers)
        ]
        self._own_backward = run.hooks.method("backward", 3, "step")
        self._stepped = self._borrowing = False

    def train(self, batch: Any, index: int, last: bool) -> dict[str, Any] | None:
        output = self._forward(batch, index)
        if isinstance(output, Tensor):
            return {"loss": output.detach()}
        return None if output is None else self._detached(output)

    def idle(self, borrowed: Any, index: int) -> None:
        self._borrowing = True
        with self._run.going_through_the_motions():
            self._forward(borrowed, index)
        self._borrowing = False

    def apply(self, index: int) -> bool:
        stepped, self._stepped = self._stepped, False
        return stepped

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        run, loss_scale = self._run, self.loss_scale
        if not self._borrowing:
            self.losses.add(loss.detach().sum() if loss.ndim else loss.detach())
        if self._before_backward is not None:
            self._before_backward(loss)
        samples = 0 if self._borrowing else self._metrics.weight()
        if loss_scale is not None:  # A power of two, so what is there already comes back exactly.
            gradients.scale(gradients_of(self.optimizers), loss_scale.scale)
            loss = loss.float() * loss_scale.scale
        if run.ranks_are_coupled:  # Gradients cross ranks inside backward, so weigh them first.
            loss = loss * (
                samples * run.strategy.world_size / run.strategy.host_reduce([samples])[0]
            )
            samples = 1
        with torch.autocast(run.strategy.root_device.type, enabled=False):
            if self._own_backward is None or args or kwargs:
                run.module.backward(loss, *args, **kwargs)
            else:
                self._own_backward(loss, self.optimizers[0], 0)
        if loss_scale is not None:
            gradients.scale(gradients_of(self.optimizers), 1 / loss_scale.scale)
        if run.strategy.connected:
            self.window.average_now(samples)
        if self._after_backward is not None:
            self._after_backward()

    def _stepper(self, place: int) -> Callable[..., Any]:
        optimizer = self.optimizers[place]

        def step(closure: Hook | None = None, **options: Any) -> Any:
            loss = None
            if closure is not None and isinstance(optimizer, LBFGS):
                closure = self._shared_between_ranks(closure)
            elif closure is not None and type(optimizer).__module__.startswith("torch.optim."):
                loss, closure = closure(), None  # As they would, but before the checks below.
            if self.loss_scale is not None and self._overflowed([optimizer], self.loss_scale):
                return loss
            if self._before_step is not None:
                self._before_step(optimizer)
            result = self._step_optimizer(place, closure, **options)
            self._stepped = True
            return loss if result is None else result

        return step

    def _shared_between_ranks(self, closure: Hook) -> Hook:
        """Each rank's line search must see the same loss."""
        if not self._run.strategy.connected:
            return closure

        def shared() -> Tensor:
            loss, samples = (
                float(closure().detach()),
                0 if self._borrowing else self._metrics.weight(),
            )
            total, count = self._run.strategy.host_reduce(
                [loss * samples if samples else 0, samples]
            )
            return torch.tensor(total / count, dtype=torch.float64)

        return shared
