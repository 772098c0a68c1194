"""Automatic optimisation: one backward pass for each batch, one update for each window."""

import inspect
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from treadle.errors import ConfigurationError
from treadle.hook_table import Hook
from treadle.loops import gradients
from treadle.loops.backward import backward
from treadle.loops.optimizers import gradients_of
from treadle.loops.update import Update

if TYPE_CHECKING:
    from treadle.loops.run import Run


class AutomaticUpdate(Update):
    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        hooks = run.hooks
        self._before_zero_grad = hooks.event("on_before_zero_grad", 1)
        self._own_zero_grad = hooks.method("optimizer_zero_grad", 3, "update")
        self._own_backward = hooks.method("backward", 3, "step")
        self._own_clipping = hooks.method("configure_gradient_clipping", 3, "update")
        self._own_step = hooks.method("optimizer_step", 4, "update")
        self._settings, self._connected = run.settings, run.strategy.connected
        self._warned_of_none = False
        self._may_evaluate_again = self._own_step is not None or any(
            map(_may_call_closure_again, self.optimizers)
        )

    def train(self, batch: Any, index: int, last: bool) -> dict[str, Any] | None:
        loss = output = self._forward(batch, index)
        if isinstance(output, Tensor):
            detached = {"loss": output.detach()}
        elif output is None:
            self._warn_of_none()
            self.window.admit(None, 1, last=last)
            return None
        else:
            detached = self._detached(output)
            loss = output.get("loss")
        if not isinstance(loss, Tensor) or loss.ndim:
            loss = as_scalar(loss)
        samples: Any = detached.get("batch_size")
        if samples is None:
            weighted = self._connected or self._settings.accumulate_grad_batches > 1
            samples = self._metrics.weight() if weighted else 1
        samples = float(samples)
        if samples:
            self.losses.add(loss.detach())
        if self._may_evaluate_again:
            self.window.batches.append((batch, index, samples, loss.detach()))
        self._backward(loss, samples, index, last)
        return detached

    def idle(self, borrowed: Any, index: int) -> None:
        with self._run.going_through_the_motions():
            loss = loss_in(self._forward(borrowed, index))
            self._backward(loss, None if loss is None else 0.0, index, last=False)
        if self._may_evaluate_again and loss is not None:
            self.window.batches.append((borrowed, index, 0.0, loss.detach()))

    def apply(self, index: int) -> bool:
        if not self.optimizers:
            return True
        if self._connected and not self.window.unit:
            self._zero_grad(index)  # Its hooks run on every rank, as they may change weights.
        updating = self._finish_gradients()
        if updating and self.loss_scale is not None:
            updating = not self._overflowed(self.optimizers, self.loss_scale)
        for place, optimizer in enumerate(self.optimizers if updating else ()):
            if self._before_step is not None:
                self._before_step(optimizer)
            self._clip(optimizer)
            closure = self._closure(place) if self._may_evaluate_again else None
            if self._own_step is not None:
                self._own_step(self._progress.epoch, index, optimizer, closure)
            else:
                self._step_optimizer(place, closure)
        self.window.batches.clear()
        return updating

    def _backward(self, loss: Any, samples: float | None, index: int, last: bool) -> None:
        if not self.optimizers:
            return
        opens_window = not self.window.unit
        factor = self.window.admit(samples, self._settings.accumulate_grad_batches, last=last)
        if factor is None:
            return
        if opens_window:
            self._zero_grad(index)
        if self._before_backward is not None:
            self._before_backward(loss)
        if self.loss_scale is not None:
            factor *= self.loss_scale.scale
            loss = loss.float()
        if factor != 1:
            loss = loss * factor
        if self._own_backward is None:
            backward(loss)
        else:
            self._own_backward(loss, self.optimizers[0], 0)
        if self._after_backward is not None:
            self._after_backward()

    def _zero_grad(self, index: int) -> None:
        for place, optimizer in enumerate(self.optimizers):
            if self._before_zero_grad is not None:
                self._before_zero_grad(optimizer)
            if self._own_zero_grad is not None:
                self._own_zero_grad(self._progress.epoch, index, optimizer)
            else:
                (self._fused[place] or optimizer).zero_grad()

    def _finish_gradients(self) -> bool:
        any_samples = self.window.close()
        if any_samples and self.loss_scale is not None:
            gradients.scale(gradients_of(self.optimizers), 1 / self.loss_scale.scale)
        return any_samples

    def _clip(self, optimizer: torch.optim.Optimizer) -> None:
        limit, algorithm = self._settings.gradient_clip_val, self._settings.gradient_clip_algorithm
        if self._own_clipping is not None:
            self._own_clipping(optimizer, limit, algorithm)
        elif limit:
            gradients.clip(optimizer, limit, algorithm)

    def _closure(self, place: int) -> Hook:
        """Its first call finds the work done. L-BFGS calls it again, at other weights."""
        first = [[(samples, loss) for _, _, samples, loss in self.window.batches]]

        def closure() -> Tensor:
            losses = first.pop() if first else self._evaluate_again(self.optimizers[place])
            counted = [(samples, loss) for samples, loss in losses if samples]
            total: Any = sum(samples * loss for samples, loss in counted)
            count = sum(samples for samples, _ in counted)
            if self._connected:  # Each rank's line search must take the same path.
                total, count = self._run.strategy.host_reduce([float(total), count])
            return torch.as_tensor(total / count)

        return closure

    @torch.enable_grad()
    def _evaluate_again(self, optimizer: torch.optim.Optimizer) -> list[tuple[float, Tensor]]:
        losses = []
        for batch, index, samples, _ in self.window.batches:
            with self._run.going_through_the_motions(own_batch=bool(samples)):
                loss = as_scalar(loss_in(self._forward(batch, index)))
                self._backward(loss, samples, index, last=False)
            losses.append((samples, loss.detach()))
        self._finish_gradients()
        self._clip(optimizer)
        return losses

    def _warn_of_none(self) -> None:
        if not self._warned_of_none:
            self._warned_of_none = True
            message = "training_step returned None, so its batch adds nothing to the update."
            warnings.warn(message, UserWarning, stacklevel=2)


def loss_in(output: Any) -> Any:
    return output.get("loss") if isinstance(output, dict) else output


def as_scalar(loss: Any) -> Tensor:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(())
    found = f"has the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is {loss!r}"
    raise ConfigurationError(
        f"The loss from training_step {found}. Return one number as a tensor, such as the mean "
        "over the batch, alone or under the key 'loss'."
    )


def _may_call_closure_again(optimizer: torch.optim.Optimizer) -> bool:
    if isinstance(optimizer, torch.optim.LBFGS):
        return True
    stock = type(optimizer).__module__.startswith("torch.optim.")
    return not stock and "closure" in inspect.signature(optimizer.step).parameters
