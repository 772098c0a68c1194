"""Batch norm over the samples of all ranks, on any device."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class SharedBatchNorm:
    """Overrides `forward` on each batch norm layer for one fit, leaving types and keys alone."""

    def __init__(self, module: nn.Module) -> None:
        self.counts_own_batch = True
        """False while this rank only goes through the motions on a borrowed batch."""
        self.layers = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
        for layer in self.layers:
            vars(layer)["forward"] = partial(self._forward, layer)

    def close(self) -> None:
        for layer in self.layers:
            del vars(layer)["forward"]

    def _forward(self, layer: Any, inputs: Tensor) -> Tensor:
        if not layer.training:
            return type(layer).forward(layer, inputs)  # type: ignore[no-any-return]
        values = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        axes, shape = [0, *range(2, inputs.ndim)], [1, -1] + [1] * (inputs.ndim - 2)
        share = float(self.counts_own_batch)
        own_count = values.new_tensor([values.numel() / values.shape[1]])
        totals = _Sum.apply(torch.cat([values.sum(axes), own_count]) * share)
        count = totals[-1].detach()
        mean = totals[:-1] / count
        centred = values - mean.view(shape)
        variance = _Sum.apply(centred.square().sum(axes) * share) / count
        if layer.track_running_stats:
            with torch.no_grad():
                layer.num_batches_tracked += 1
                rate = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
                layer.running_mean.lerp_(mean, rate)
                layer.running_var.lerp_(variance * count / (count - 1).clamp(min=1), rate)
        outputs = centred * (variance + layer.eps).rsqrt().view(shape)
        if layer.affine:
            outputs = outputs * layer.weight.view(shape) + layer.bias.view(shape)
        return outputs.to(inputs.dtype)  # type: ignore[no-any-return]


class _Sum(torch.autograd.Function):
    """A sum over ranks, whose gradient is again a sum over ranks."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _Sum.forward(ctx, gradients[0])
