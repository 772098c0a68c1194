"""Ordinary layers, written for tensors with a leading member axis.

"Columns" are activations laid out as (members, features, rows). In that layout a linear layer is
one batched matrix product with no transposition, whose gradient has the weights' own layout.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import has_torch_function

_MOST_NODES_FOR_A_DENSE_MATRIX = 256
_MOST_VALUES_WITHOUT_ONEDNN = 1 << 14
_MOST_MULTIPLICATIONS_TO_FUSE = 1 << 18


def for_each_member(shared: Tensor, stack: Tensor) -> Tensor:
    return shared.expand(stack.shape[0], *shared.shape)


def to_columns(x: Tensor) -> Tensor:
    return (x if x.ndim == 3 else x.reshape(x.shape[0], -1, x.shape[-1])).mT


def from_columns(columns: Tensor, like: Tensor) -> Tensor:
    """Undo `to_columns(like)`; the number of features may have changed."""
    if like.ndim == 3:
        return columns.mT
    return columns.mT.reshape(*like.shape[:-1], columns.shape[1])


def linear(columns: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.compiler.is_compiling() and _is_tiny_product(columns, weight):
        # The compiler fuses this with its neighbours, where a matrix product is a call of its own.
        product = (weight.unsqueeze(3) * columns.unsqueeze(1)).sum(2)
        return product if bias is None else product + bias.unsqueeze(2)
    if bias is None:
        return torch.bmm(weight, columns)
    return torch.baddbmm(bias.unsqueeze(2), weight, columns)


def _is_tiny_product(columns: Tensor, weight: Tensor) -> bool:
    # Judged as a square layer, so that a network's thin first and last layers go with the others.
    work = columns.shape[0] * columns.shape[2] * max(weight.shape[1:]) ** 2
    is_plain = columns.dtype == weight.dtype and not torch.is_autocast_enabled("cpu")
    return columns.is_cpu and is_plain and work <= _MOST_MULTIPLICATIONS_TO_FUSE


def with_axes(x: Tensor, ndim: int) -> Tensor:
    """`x` with `ndim` axes, the new ones after the member axis, where broadcasting puts them."""
    if x.ndim >= ndim:
        return x
    return x.reshape(x.shape[0], *[1] * (ndim - x.ndim), *x.shape[1:])


def broadcast(
    function: Callable[..., Tensor], stacked: Sequence[bool], *operands: Any, **options: Any
) -> Tensor:
    """Apply an elementwise function of several operands, of which some have no member axis."""
    pairs = list(zip(operands, stacked, strict=True))
    ndim = max([x.ndim + (not own) for x, own in pairs if isinstance(x, Tensor)])
    return function(*[with_axes(x, ndim) if own else x for x, own in pairs], **options)


def _scale_and_shift(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is None:
        return x
    if bias is None:
        return x * with_axes(weight, x.ndim)
    return torch.addcmul(with_axes(bias, x.ndim), x, with_axes(weight, x.ndim))


def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return _scale_and_shift(F.layer_norm(x, shape, eps=eps), weight, bias)


def layer_norm_of_columns(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    normal = F.layer_norm(x.mT, x.shape[1:2], eps=eps).mT
    return torch.addcmul(bias.unsqueeze(2), normal, weight.unsqueeze(2))


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Tensor:
    return _scale_and_shift(F.rms_norm(x, list(shape), eps=eps), weight, None)


def to_channels(x: Tensor) -> Tensor:
    """(members, rows, channels, ...) as (rows, members × channels, ...)."""
    return x.transpose(0, 1).flatten(1, 2)


def from_channels(x: Tensor, stack: Tensor) -> Tensor:
    return torch.unflatten(x, 1, (stack.shape[0], -1)).transpose(0, 1)


def _joined(stack: Tensor | None) -> Tensor | None:
    return None if stack is None else stack.flatten(0, 1)


def batch_norm(
    x: Tensor,
    state: Sequence[Tensor | None],
    batches_seen: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    in_columns: bool,
) -> Tensor:
    """`state` is the running mean and variance, the weight and the bias."""
    if training and batches_seen is not None:
        batches_seen.add_(1)
    mean, variance, weight, bias = [_joined(stack) for stack in state]
    channels = x.reshape(1, -1, x.shape[2]) if in_columns else to_channels(x)
    normal = F.batch_norm(channels, mean, variance, weight, bias, training, momentum, eps)
    return normal.view(x.shape) if in_columns else from_channels(normal, x)


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    channels = to_channels(x).contiguous()
    normal = F.group_norm(channels, groups * x.shape[0], _joined(weight), _joined(bias), eps)
    return from_channels(normal, x)


def prelu(x: Tensor, weight: Tensor) -> Tensor:
    slopes = weight.view(weight.shape[0], 1, -1, *[1] * (x.ndim - 3)) if x.ndim > 2 else weight
    return torch.where(x > 0, x, x * slopes.to(x.dtype))


def convolution(
    function: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    """`options` are the stride, padding, dilation and groups."""
    groups = options[3] * weight.shape[0]
    joined = function(to_channels(x), _joined(weight), _joined(bias), *options[:3], groups)
    return from_channels(joined, weight)


def embedding(indices: Tensor, weight: Tensor) -> Tensor:
    rows = weight.index_select(1, indices.reshape(-1))
    return rows.view(weight.shape[0], *indices.shape, weight.shape[2])


def reshape(x: Tensor, *shape: Any) -> Tensor:
    return x.reshape(x.shape[0], *(shape[0] if isinstance(shape[0], Sequence) else shape))


def dropout(x: Tensor, p: float) -> Tensor:
    # On a CPU, uniform numbers are drawn about three times as fast as torch's Bernoulli ones.
    if not x.is_cpu or torch.compiler.is_compiling() or has_torch_function((x,)):
        return F.dropout(x, p)
    return x * torch.rand_like(x, dtype=torch.float32).ge_(p).mul_(1 / (1 - p)).to(x.dtype)


def gelu(columns: Tensor) -> Tensor:
    # Contiguous tensors go to oneDNN, which takes longer to start than a small one takes to finish.
    is_small = columns.is_cpu and columns.numel() <= _MOST_VALUES_WITHOUT_ONEDNN
    return F.gelu(columns.mT).mT if is_small else F.gelu(columns)


def sum_over_edges(columns: Tensor, edges: Tensor, weights: Tensor | None) -> Tensor:
    """For each node, the weighted sum of the columns of the sources of its edges."""
    nodes, (sources, targets) = columns.shape[2], edges
    weights = columns.new_ones(edges.shape[1]) if weights is None else weights.view(-1)
    if nodes <= _MOST_NODES_FOR_A_DENSE_MATRIX:
        matrix = weights.new_zeros(nodes, nodes).index_put_((sources, targets), weights, True)
        return columns @ matrix.to(columns.dtype)
    is_plain = not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")
    if columns.is_cpu and is_plain and columns.dtype == weights.dtype and not weights.requires_grad:
        sums: Tensor = _EdgeSums.apply(columns, sources, targets, weights)
        return sums
    rows = columns.flatten(0, 1).T.contiguous()
    messages = rows.index_select(0, sources) * weights[:, None]
    sums = messages.new_zeros(rows.shape).index_add_(0, targets, messages)
    return torch.unflatten(sums.T.contiguous(), 0, columns.shape[:2])


class _EdgeSums(torch.autograd.Function):
    """Makes no tensor with a row for each edge. Its gradient is the sum along reversed edges."""

    @staticmethod
    def forward(
        ctx: Any, columns: Tensor, sources: Tensor, targets: Tensor, weights: Tensor
    ) -> Any:
        ctx.save_for_backward(sources, targets, weights)
        ordered, order = targets.sort(stable=True)
        starts = torch.searchsorted(ordered, torch.arange(columns.shape[2])).to(sources.dtype)
        sources, weights = sources[order], weights[order]
        sums = columns.new_empty(columns.shape)
        # A member at a time, so that its values stay in the cache while they are transposed.
        for own, result in zip(columns.detach().split(1), sums, strict=True):
            rows = own.mT.contiguous()[0]
            bags = F.embedding_bag(sources, rows, starts, mode="sum", per_sample_weights=weights)
            result[None].copy_(bags.T[None])
        return sums

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        sources, targets, weights = ctx.saved_tensors
        back = _EdgeSums.apply(gradients[0], targets, sources, weights)
        return back, None, None, None


def graph_convolution(
    normalise: Callable[..., Any] | None,
    columns: Tensor,
    bias: Tensor | None,
    edge_index: Tensor,
    edge_weight: Tensor | None = None,
) -> Tensor:
    """What `GCNConv` does after its linear map. The edges are normalised once for all members."""
    if normalise is not None:
        dtype = torch.promote_types(columns.dtype, torch.float32)
        edge_index, edge_weight = normalise(edge_index, edge_weight, columns.shape[2], dtype=dtype)
    sums = sum_over_edges(columns, edge_index, edge_weight)
    return sums if bias is None else sums + bias.unsqueeze(2)


def dense_batch(function: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`to_dense_batch`, whose mask is the same for all members."""
    dense, mask = function(x.transpose(0, 1), *args, **kwargs)
    return dense.movedim(2, 0), mask
