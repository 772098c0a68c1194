"""Summing gradients over ranks, in a few flat buffers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.distributed.strategy import Strategy
from treadle.errors import ConfigurationError

# Small enough that sending overlaps with the backward pass, large enough to amortise a message.
_BUCKET_BYTES = 16 * 2**20


class _Bucket:
    def __init__(self, parameters: list[Tensor], extra: int) -> None:
        self.parameters = parameters
        self.flat = parameters[0].new_zeros(sum(p.numel() for p in parameters) + extra)
        *parts, self.tail = self.flat.split([*(p.numel() for p in parameters), extra])
        # With each parameter's own strides, as fused optimizers need.
        self.views = [
            part.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for part, p in zip(parts, parameters, strict=True)
        ]
        self.awaited = len(parameters)

    def fill(self, scale: float) -> None:
        for parameter, view in zip(self.parameters, self.views, strict=True):
            gradient = parameter.grad
            if gradient is None or not scale:  # Zero times NaN would not be zero.
                view.zero_()
            else:
                torch.mul(gradient.to_dense() if gradient.is_sparse else gradient, scale, out=view)


class Reducer:
    """Gives each parameter the mean of the ranks' gradients, weighted by their samples."""

    def __init__(self, parameters: Sequence[Tensor], strategy: Strategy, *, overlap: bool) -> None:
        self._parameters, self._strategy = list(parameters), strategy
        groups = _grouped(self._parameters[::-1])  # Backward reaches the last layers first.
        # On the CPU the sample count, and who used what, ride along in the last message.
        last = groups[-1][0]
        self._rides = last.is_cpu and last.dtype in (torch.float32, torch.float64)
        extra = 1 + 2 * len(self._parameters) if self._rides else 0
        self._buckets = [_Bucket(group, extra * (group is groups[-1])) for group in groups]
        self._sent: list[Any] = []
        self._scale: float | None = None
        self._handles = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, bucket))
            for bucket in (self._buckets[:-1] if overlap else [])
            for parameter in bucket.parameters
        ]

    def send_during_backward(self, scale: float) -> None:
        """The next backward is the window's last, so finished buckets can leave early."""
        self._scale = scale
        for bucket in self._buckets:
            bucket.awaited = len(bucket.parameters)

    @torch.no_grad()
    def average(self, scale: float, weight: float) -> float:
        """`scale` turns this rank's gradients into sums over its `weight` samples.

        Returns the samples of all ranks. A parameter that no rank used keeps no gradient.
        """
        self._scale = None
        gradients = [p.grad if weight else None for p in self._parameters]
        used = [gradient is not None for gradient in gradients]
        sparse = [gradient is not None and gradient.is_sparse for gradient in gradients]
        counts: list[float] = [weight, *used, *sparse]
        if self._rides:
            self._buckets[-1].tail.copy_(torch.tensor(counts, dtype=torch.float64))
        while len(self._sent) < len(self._buckets):
            self._send(scale if weight else 0.0)
        if not self._rides:
            counts = self._strategy.host_reduce(counts)
        while self._sent:
            self._sent.pop(0).wait()
        total, *flags = self._buckets[-1].tail.tolist() if self._rides else counts
        views = [view for bucket in self._buckets for view in bucket.views][::-1]
        for bucket in self._buckets:
            bucket.flat.div_(total or 1)
        for place, (parameter, view) in enumerate(zip(self._parameters, views, strict=True)):
            was_sparse = flags[len(views) + place]
            parameter.grad = (view.to_sparse(1) if was_sparse else view) if flags[place] else None
        return float(total)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    @torch.no_grad()
    def _on_gradient(self, bucket: _Bucket, parameter: Tensor) -> None:
        if self._scale is None:
            return
        bucket.awaited -= 1
        if bucket.awaited < 0:
            raise ConfigurationError(
                "A parameter got its gradient twice in one backward pass, after it had been sent. "
                "Use activation checkpointing with use_reentrant=False."
            )
        # Always in the same order, whatever order this rank's gradients arrive in.
        while not self._buckets[len(self._sent)].awaited:
            self._send(self._scale)

    def _send(self, scale: float) -> None:
        bucket = self._buckets[len(self._sent)]
        bucket.fill(scale)
        self._sent.append(dist.all_reduce(bucket.flat, async_op=True))


def _grouped(parameters: list[Tensor]) -> list[list[Tensor]]:
    groups: list[list[Tensor]] = []
    size = 0
    for parameter in parameters:
        if not groups or size >= _BUCKET_BYTES or parameter.dtype != groups[-1][0].dtype:
            groups.append([])
            size = 0
        groups[-1].append(parameter)
        size += parameter.nbytes
    return groups
