"""Rules for layers with weights or statistics, and for pooling."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx
from torch.nn import functional as F

from treadle.solver.stacking import kernels
from treadle.solver.stacking.program import Program, Value
from treadle.solver.stacking.rules.registry import ndim, on_first, only_first_is_stacked, rule


@rule(layers="Linear graph.Linear")
def _linear(program: Program, node: fx.Node) -> Value:
    return apply_linear(program, program.layer(node), program.columns(node.args[0]))


def apply_linear(program: Program, layer: Any, x: Value) -> Value:
    weight, bias = program.stack(layer.weight), program.stack(layer.bias)
    return Value(program.call(kernels.linear, x.node, weight, bias), columns_of=x.columns_of)


def _affine(program: Program, layer: Any) -> list[fx.Node | None]:
    return [program.stack(layer.weight), program.stack(layer.bias)]


@rule(layers="LayerNorm")
def _layer_norm(program: Program, node: fx.Node) -> Value:
    layer, value = program.layer(node), program.value(node.args[0])
    affine = _affine(program, layer)
    if value.columns_of is not None and len(layer.normalized_shape) == 1 and None not in affine:
        result = program.call(kernels.layer_norm_of_columns, value.node, *affine, layer.eps)
        return Value(result, columns_of=value.columns_of)
    x = program.stacked(node.args[0])
    return Value(program.call(kernels.layer_norm, x, layer.normalized_shape, *affine, layer.eps))


@rule(layers="RMSNorm")
def _rms_norm(program: Program, node: fx.Node) -> Value:
    layer, x = program.layer(node), program.stacked(node.args[0])
    weight = program.stack(layer.weight)
    return Value(program.call(kernels.rms_norm, x, layer.normalized_shape, weight, layer.eps))


@rule(layers="BatchNorm1d BatchNorm2d BatchNorm3d")
def _batch_norm(program: Program, node: fx.Node) -> Value | None:
    layer = program.layer(node)
    has_averages = layer.running_mean is not None
    if has_averages and (layer.momentum is None or not layer.track_running_stats):
        return None
    averages = [program.stack(layer.running_mean), program.stack(layer.running_var)]
    in_columns = ndim(program, node) == 2
    x = program.columns(node.args[0]) if in_columns else Value(program.stacked(node.args[0]))
    result = program.call(
        kernels.batch_norm,
        x.node,
        averages + _affine(program, layer),
        program.stack(layer.num_batches_tracked),
        layer.training or not has_averages,
        layer.momentum or 0.0,
        layer.eps,
        in_columns,
    )
    return Value(result, columns_of=x.columns_of)


@rule(layers="GroupNorm")
def _group_norm(program: Program, node: fx.Node) -> Value:
    layer, x = program.layer(node), program.stacked(node.args[0])
    affine = _affine(program, layer)
    return Value(program.call(kernels.group_norm, x, layer.num_groups, *affine, layer.eps))


@rule(layers="PReLU")
def _prelu(program: Program, node: fx.Node) -> Value:
    weight = program.stack(program.layer(node).weight)
    return Value(program.call(kernels.prelu, program.stacked(node.args[0]), weight))


@rule(layers="Conv1d Conv2d Conv3d")
def _convolution(program: Program, node: fx.Node) -> Value | None:
    layer = program.layer(node)
    if layer.padding_mode != "zeros" or ndim(program, node) != layer.weight.ndim:
        return None
    function = program.constant((F.conv1d, F.conv2d, F.conv3d)[layer.weight.ndim - 3])
    options = layer.stride, layer.padding, layer.dilation, layer.groups
    x = program.stacked(node.args[0])
    return Value(program.call(kernels.convolution, function, x, *_affine(program, layer), *options))


@rule(
    layers="""MaxPool1d MaxPool2d AvgPool1d AvgPool2d AdaptiveAvgPool1d AdaptiveAvgPool2d
    AdaptiveMaxPool1d AdaptiveMaxPool2d Dropout1d Dropout2d""",
    operations="max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool2d",
)
def _per_channel(program: Program, node: fx.Node) -> Value | None:
    is_tensor = isinstance(program.example(node), Tensor)
    if not is_tensor or not only_first_is_stacked(program, node) or ndim(program, node) < 3:
        return None
    x = program.stacked(node.args[0])
    channels = on_first(program, node, program.call(kernels.to_channels, x))
    return Value(program.call(kernels.from_channels, channels, x))


@rule(layers="Embedding")
def _embedding(program: Program, node: fx.Node) -> Value | None:
    if not program.all_shared(node.args):
        return None
    weight = program.stack(program.layer(node).weight)
    return Value(program.call(kernels.embedding, program.given(node.args[0]), weight))
