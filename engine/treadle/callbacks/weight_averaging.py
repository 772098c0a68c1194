"""`WeightAveraging`: a running average of the weights, used for validation and kept at the end."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treadle.callbacks.base import Callback
from treadle.checkpoint.shards import divided_like, local_part
from treadle.checkpoint.weights import plain_key
from treadle.errors import ConfigurationError
from treadle.loops.state import TRAINING_WEIGHTS


class WeightAveraging(Callback):
    """An exponential average with `decay`; an equal one without, as in Lightning.

    `avg_fn` and `multi_avg_fn` are those of `torch.optim.swa_utils`. A checkpoint's `state_dict`
    is the average, and its `current_model_state` holds the weights that training goes on from.
    """

    def __init__(
        self,
        device: torch.device | str | None = None,
        use_buffers: bool = True,
        *,
        decay: float | None = None,
        avg_fn: Callable[..., Tensor] | None = None,
        multi_avg_fn: Callable[..., None] | None = None,
    ) -> None:
        if sum(one is not None for one in (decay, avg_fn, multi_avg_fn)) > 1:
            raise ConfigurationError("Give only one of decay, avg_fn and multi_avg_fn.")
        if decay is not None and not 0 <= decay <= 1:
            raise ConfigurationError(f"decay={decay}: give a number from 0 to 1, such as 0.999.")
        self.device, self.use_buffers = device, use_buffers
        self.decay, self._avg_fn, self._multi_avg_fn = decay, avg_fn, multi_avg_fn
        self._forget()

    def _forget(self) -> None:
        self.n_averaged = self._step_seen = 0
        # The averages; while the module holds those, the weights of training.
        self._other: dict[str, Tensor] = {}
        self._swapped = False

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Asked after each update, with its index, and after each epoch. Override it at will."""
        return step_idx is not None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._forget()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *batch_and_more: Any) -> None:
        step, seen = trainer.global_step, self._step_seen
        self._step_seen = step
        if step > seen and self.should_update(step_idx=step - 1):
            self._update(pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # A stream's last update follows its last batch.
        self.on_train_batch_end(trainer, pl_module)
        if trainer.current_run.is_last_batch and self.should_update(
            epoch_idx=trainer.current_epoch
        ):
            self._update(pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit":
            self._hold(pl_module, average=True)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit":
            self._hold(pl_module, average=False)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._hold(pl_module, average=True)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if not self._other:
            return
        live, other = checkpoint["state_dict"], copy.copy(checkpoint["state_dict"])
        for names, _ in self._tensors(pl_module):
            other.update({name: self._other[names[0]] for name in names if name in other})
        checkpoint["state_dict"], training = (live, other) if self._swapped else (other, live)
        if "optimizer_states" in checkpoint:
            checkpoint[TRAINING_WEIGHTS] = training

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if TRAINING_WEIGHTS in checkpoint:
            saved, self._swapped = checkpoint["state_dict"], False
            self._other = {
                names[0]: self._copy(divided_like(saved.get(names[0], live), live), live)
                for names, live in self._tensors(pl_module)
            }

    def state_dict(self) -> dict[str, Any]:
        return {"n_averaged": self.n_averaged, "latest_update_step": self._step_seen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._step_seen = state_dict["latest_update_step"]
        self.n_averaged = state_dict.get("n_averaged", self._step_seen)  # Lightning has no count.

    @torch.no_grad()
    def _update(self, module: nn.Module) -> None:
        averages, values = [], []
        for names, live in self._tensors(module):
            average = self._other.get(names[0])
            if average is None or not live.is_floating_point():
                self._other[names[0]] = self._copy(live, live)
            else:
                averages.append(local_part(average))
                values.append(local_part(live).to(average.device))
        if averages and self._multi_avg_fn is not None:
            self._multi_avg_fn(averages, values, torch.tensor(self.n_averaged))
        elif self._avg_fn is not None:
            for average, value in zip(averages, values, strict=True):
                average.copy_(self._avg_fn(average, value, torch.tensor(self.n_averaged)))
        elif averages:
            share = 1 / (self.n_averaged + 1) if self.decay is None else 1 - self.decay
            torch._foreach_lerp_(averages, values, share)
        self.n_averaged += 1

    @torch.no_grad()
    def _hold(self, module: nn.Module, *, average: bool) -> None:
        """Make the module hold the average, or the weights of training."""
        if self._other and self._swapped != average:
            self._swapped = average
            for names, live in self._tensors(module):
                other, self._other[names[0]] = self._other[names[0]], self._copy(live, live)
                live.copy_(other)

    def _copy(self, tensor: Tensor, live: Tensor) -> Tensor:
        return tensor.detach().to(self.device or live.device, copy=True)

    def _tensors(self, module: nn.Module) -> Iterator[tuple[list[str], Tensor]]:
        """Each tensor to average, with all its names: tied weights have several."""
        found: dict[int, tuple[list[str], Tensor]] = {}
        for path, part in module.named_modules(remove_duplicate=False):
            unsaved = part._non_persistent_buffers_set
            for name, tensor in {
                **part._parameters,
                **(part._buffers if self.use_buffers else {}),
            }.items():
                if tensor is not None and name not in unsaved:
                    key = plain_key(f"{path}.{name}" if path else name)
                    found.setdefault(id(tensor), ([], tensor))[0].append(key)
        return iter(found.values())


class EMAWeightAveraging(WeightAveraging):
    """An exponential average, updated every few steps from some step on."""

    def __init__(
        self,
        device: torch.device | str | None = None,
        use_buffers: bool = True,
        decay: float = 0.999,
        update_every_n_steps: int = 1,
        update_starting_at_step: int | None = None,
    ) -> None:
        super().__init__(device, use_buffers, decay=decay)
        self._every, self._first = update_every_n_steps, update_starting_at_step or 0

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        return step_idx is not None and step_idx >= self._first and not step_idx % self._every
