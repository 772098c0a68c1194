"""Weighting gradients by samples, so that a window over any ranks equals one batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.distributed.reducer import Reducer
from treadle.distributed.strategy import Strategy
from treadle.errors import ConfigurationError
from treadle.loops.optimizers import gradients_of, parameters_of


class Window:
    """The batches since the last update. The gradients hold Σ samples × gradient ÷ `unit`.

    `coupled` says that the ranks communicate inside forward and backward, so all of them must
    run both, with one `unit`.
    """

    def __init__(self, optimizers: Sequence[Optimizer], strategy: Strategy, coupled: bool) -> None:
        self._optimizers, self._strategy, self._coupled = optimizers, strategy, coupled
        self._reducers: dict[tuple[int, ...], Reducer] = {}
        self.samples = 0.0
        self.batches: list[tuple[Any, int, float, Tensor]] = []
        """Batch, index, samples and loss; kept for optimizers that evaluate the window again."""
        self.unit = 0.0
        """Zero until the window's first backward pass."""

    def admit(self, samples: float | None, batches: int, *, last: bool) -> float | None:
        """Add a batch (`None` samples: it has no loss). Returns the factor for its loss."""
        expected = samples
        if self._coupled:
            expected, losses = self._strategy.host_reduce([samples or 0, samples is not None])
            if 0 < losses < self._strategy.world_size:
                raise ConfigurationError(
                    "training_step returned None on some ranks only. With strategy='fsdp' or "
                    "sync_batchnorm the ranks share their backward pass: return a loss with "
                    "batch_size=0 instead."
                )
        if not expected or samples is None:
            return None
        # A full window of equal batches then needs no rescaling, and fp16 stays in range.
        self.unit = self.unit or expected * batches
        self.samples += samples
        if last and self._strategy.connected and not self._coupled:
            self._reducer(overlap=True).send_during_backward(self.unit)
        # FSDP takes the mean over ranks, where the sum is wanted.
        return samples / self.unit * (self._strategy.world_size if self._strategy.sharded else 1)

    def close(self) -> bool:
        """Turn the gradients into the mean over all samples. False if no rank had any."""
        samples, unit, self.samples, self.unit = self.samples, self.unit, 0.0, 0.0
        if self._strategy.connected and not self._strategy.sharded:
            return self._reducer(overlap=not self._coupled).average(unit, samples) > 0
        if self._strategy.sharded:
            samples = self._strategy.host_reduce([samples])[0]
        if samples and samples != unit:
            scale(gradients_of(self._optimizers), unit / samples)
        return samples > 0

    def average_now(self, samples: float) -> None:
        """After a manual backward. What earlier ones left is the same on all ranks, and stays."""
        self._reducer(overlap=False).average(samples, samples)

    def release(self) -> None:
        while self._reducers:
            self._reducers.popitem()[1].close()

    def _reducer(self, *, overlap: bool) -> Reducer:
        parameters = [p for p in parameters_of(self._optimizers) if p.requires_grad]
        key = tuple(map(id, parameters))
        if key not in self._reducers:
            if overlap or len(self._reducers) > len(self._optimizers):  # Layers were (un)frozen.
                self.release()
            self._reducers[key] = Reducer(parameters, self._strategy, overlap=overlap)
        return self._reducers[key]


@torch.no_grad()
def scale(gradients: list[Tensor], factor: float) -> None:
    if gradients:
        torch._foreach_mul_(gradients, factor)


def clip(optimizer: Optimizer, limit: float | None, algorithm: str | None) -> None:
    if not limit or not gradients_of([optimizer]):
        return
    if algorithm not in (None, "norm", "value"):
        raise ConfigurationError(f"gradient_clip_algorithm={algorithm!r}: give 'norm' or 'value'.")
    utils = torch.nn.utils
    clipper = utils.clip_grad_value_ if algorithm == "value" else utils.clip_grad_norm_
    clipper(parameters_of([optimizer]), limit)
