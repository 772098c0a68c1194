"""How each ordinary layer and tensor operation is written for stacked values.

A rule returns None for a use that it does not cover. Layers are matched by exact type, since a
subclass may compute something else.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from treadle.solver.graphs import graph_library
from treadle.solver.stacking import kernels
from treadle.solver.stacking.program import Program, Rule, Value, without

_LAYER_RULES: dict[str, Rule] = {}
_OPERATION_RULES: dict[str, Rule] = {}


def find_rule(program: Program, node: fx.Node) -> Rule | None:
    if node.op == "call_method":
        return _OPERATION_RULES.get(str(node.target))
    if not node.args:
        return None
    is_layer = node.op == "call_module"
    subject: Any = type(program.layer(node)) if is_layer else node.target
    package = (getattr(subject, "__module__", None) or "").partition(".")[0]
    if package not in ("torch", "torch_geometric", "_operator", "builtins"):
        return None
    prefix = "graph." if package == "torch_geometric" else ""
    return (_LAYER_RULES if is_layer else _OPERATION_RULES).get(prefix + subject.__name__)


def _rule(layers: str = "", operations: str = "") -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _LAYER_RULES.update(dict.fromkeys(layers.split(), rule))
        _OPERATION_RULES.update(dict.fromkeys(operations.split(), rule))
        return rule

    return register


def _only_first_is_stacked(program: Program, node: fx.Node) -> bool:
    is_tensor = isinstance(program.example(node.args[0]), Tensor)
    return is_tensor and program.all_shared(node.args[1:], node.kwargs)


def _has_tensor_options(program: Program, node: fx.Node) -> bool:
    found: list[fx.Node] = []
    fx.map_arg((node.args[1:], node.kwargs), found.append)
    return any(isinstance(program.example(option), Tensor) for option in found)


def _ndim(program: Program, node: fx.Node) -> int:
    return int(program.example(node.args[0]).ndim)


def _on_first(program: Program, node: fx.Node, first: fx.Node) -> fx.Node:
    """The traced operation with `first` as its first argument."""
    return program.repeat(node, (first, *program.given(node.args[1:])), program.given(node.kwargs))


@_rule(
    layers="""Identity ReLU ReLU6 LeakyReLU ELU SELU CELU SiLU Mish Tanh Sigmoid Softplus
    Softsign Softshrink Hardtanh Hardswish Hardsigmoid Hardshrink LogSigmoid Tanhshrink Threshold
    AlphaDropout""",
    operations="""relu relu_ relu6 leaky_relu elu selu celu silu mish tanh sigmoid softplus
    softsign hardtanh hardswish hardsigmoid log_sigmoid dropout alpha_dropout sin cos tan sinh cosh
    atan asinh erf exp expm1 log log1p sqrt rsqrt square abs neg sign reciprocal clamp clip
    clamp_min clamp_max nan_to_num float double long detach clone contiguous rand_like randn_like
    zeros_like ones_like""",
)
def _elementwise(program: Program, node: fx.Node) -> Value | None:
    if not _only_first_is_stacked(program, node) or _has_tensor_options(program, node):
        return None
    value = program.value(node.args[0])
    first = value.node if value.stacked else program.stacked(node.args[0])
    return Value(_on_first(program, node, first), columns_of=value.columns_of)


@_rule(layers="GELU", operations="gelu")
def _gelu(program: Program, node: fx.Node) -> Value | None:
    value = program.value(node.args[0])
    options = vars(program.layer(node)) if node.op == "call_module" else node.kwargs
    if value.columns_of is None or options.get("approximate", "none") != "none":
        return _elementwise(program, node)
    return Value(program.call(kernels.gelu, value.node), columns_of=value.columns_of)


@_rule(layers="Dropout")
def _dropout(program: Program, node: fx.Node) -> Value | None:
    layer, value = program.layer(node), program.value(node.args[0])
    if layer.inplace or layer.p == 1:
        return _elementwise(program, node)
    if not layer.training or not layer.p:
        return value
    x = value.node if value.stacked else program.stacked(node.args[0])
    return Value(program.call(kernels.dropout, x, layer.p), columns_of=value.columns_of)


@_rule(operations="add sub mul div truediv pow maximum minimum where gt ge lt le addcmul")
def _broadcasting(program: Program, node: fx.Node) -> Value | None:
    examples = [program.example(operand) for operand in node.args]
    if len(examples) < 2 or not all(isinstance(x, Tensor | int | float) for x in examples):
        return None
    if not program.all_shared(node.kwargs):
        return None
    values = [program.value(operand) for operand in node.args]
    tensors = [value for value, x in zip(values, examples, strict=True) if isinstance(x, Tensor)]
    source = tensors[0].columns_of
    options = program.given(node.kwargs)
    if source is not None and all(value.columns_of is source for value in tensors):
        result = program.repeat(node, [value.node for value in values], options)
        return Value(result, columns_of=source)
    function = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
    flags = tuple(bool(value.stacked) for value in values)
    operands = program.given(node.args)
    return Value(
        program.call(kernels.broadcast, program.constant(function), flags, *operands, **options)
    )


@_rule(layers="Linear graph.Linear")
def _linear(program: Program, node: fx.Node) -> Value:
    return _apply_linear(program, program.layer(node), program.columns(node.args[0]))


def _apply_linear(program: Program, layer: Any, x: Value) -> Value:
    weight, bias = program.stack(layer.weight), program.stack(layer.bias)
    return Value(program.call(kernels.linear, x.node, weight, bias), columns_of=x.columns_of)


def _affine(program: Program, layer: Any) -> list[fx.Node | None]:
    return [program.stack(layer.weight), program.stack(layer.bias)]


@_rule(layers="LayerNorm")
def _layer_norm(program: Program, node: fx.Node) -> Value:
    layer, value = program.layer(node), program.value(node.args[0])
    affine = _affine(program, layer)
    if value.columns_of is not None and len(layer.normalized_shape) == 1 and None not in affine:
        result = program.call(kernels.layer_norm_of_columns, value.node, *affine, layer.eps)
        return Value(result, columns_of=value.columns_of)
    x = program.stacked(node.args[0])
    return Value(program.call(kernels.layer_norm, x, layer.normalized_shape, *affine, layer.eps))


@_rule(layers="RMSNorm")
def _rms_norm(program: Program, node: fx.Node) -> Value:
    layer, x = program.layer(node), program.stacked(node.args[0])
    weight = program.stack(layer.weight)
    return Value(program.call(kernels.rms_norm, x, layer.normalized_shape, weight, layer.eps))


@_rule(layers="BatchNorm1d BatchNorm2d BatchNorm3d")
def _batch_norm(program: Program, node: fx.Node) -> Value | None:
    layer = program.layer(node)
    has_averages = layer.running_mean is not None
    if has_averages and (layer.momentum is None or not layer.track_running_stats):
        return None
    averages = [program.stack(layer.running_mean), program.stack(layer.running_var)]
    in_columns = _ndim(program, node) == 2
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


@_rule(layers="GroupNorm")
def _group_norm(program: Program, node: fx.Node) -> Value:
    layer, x = program.layer(node), program.stacked(node.args[0])
    affine = _affine(program, layer)
    return Value(program.call(kernels.group_norm, x, layer.num_groups, *affine, layer.eps))


@_rule(layers="PReLU")
def _prelu(program: Program, node: fx.Node) -> Value:
    weight = program.stack(program.layer(node).weight)
    return Value(program.call(kernels.prelu, program.stacked(node.args[0]), weight))


@_rule(layers="Conv1d Conv2d Conv3d")
def _convolution(program: Program, node: fx.Node) -> Value | None:
    layer = program.layer(node)
    if layer.padding_mode != "zeros" or _ndim(program, node) != layer.weight.ndim:
        return None
    function = program.constant((F.conv1d, F.conv2d, F.conv3d)[layer.weight.ndim - 3])
    options = layer.stride, layer.padding, layer.dilation, layer.groups
    x = program.stacked(node.args[0])
    return Value(program.call(kernels.convolution, function, x, *_affine(program, layer), *options))


@_rule(
    layers="""MaxPool1d MaxPool2d AvgPool1d AvgPool2d AdaptiveAvgPool1d AdaptiveAvgPool2d
    AdaptiveMaxPool1d AdaptiveMaxPool2d Dropout1d Dropout2d""",
    operations="max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool2d",
)
def _per_channel(program: Program, node: fx.Node) -> Value | None:
    is_tensor = isinstance(program.example(node), Tensor)
    if not is_tensor or not _only_first_is_stacked(program, node) or _ndim(program, node) < 3:
        return None
    x = program.stacked(node.args[0])
    channels = _on_first(program, node, program.call(kernels.to_channels, x))
    return Value(program.call(kernels.from_channels, channels, x))


@_rule(layers="Embedding")
def _embedding(program: Program, node: fx.Node) -> Value | None:
    if not program.all_shared(node.args):
        return None
    weight = program.stack(program.layer(node).weight)
    return Value(program.call(kernels.embedding, program.given(node.args[0]), weight))


def _after_member_axis(dim: Any) -> Any:
    """`dim`, an axis or several, counted in a stacked value; None if it is not a constant."""
    if isinstance(dim, int) and not isinstance(dim, bool):
        return dim + 1 if dim >= 0 else dim
    if isinstance(dim, tuple | list) and dim and all(isinstance(axis, int) for axis in dim):
        return tuple(_after_member_axis(axis) for axis in dim)
    return None


def _with_shifted_axis(program: Program, node: fx.Node, first: Any, position: int) -> Value | None:
    args, kwargs = [first, *program.given(node.args[1:])], dict(program.given(node.kwargs))
    holder: Any = args if position < len(args) else kwargs
    key = position if holder is args else "dim"
    dim = _after_member_axis(args[position] if holder is args else kwargs.get("dim"))
    if dim is None:
        return None
    holder[key] = dim
    return Value(program.repeat(node, args, kwargs))


@_rule(operations="softmax log_softmax sum mean amax amin cumsum logsumexp unsqueeze squeeze glu")
def _along_axis(program: Program, node: fx.Node) -> Value | None:
    if not _only_first_is_stacked(program, node) or not _ndim(program, node):
        return None
    x = program.stacked(node.args[0])
    name = getattr(node.target, "__name__", node.target)
    if name == "squeeze" and len(node.args) == 1 and not node.kwargs:
        return Value(program.repeat(node, [x], {}))  # There are at least two members.
    return _with_shifted_axis(program, node, x, 1)


@_rule(operations="chunk split")
def _pieces(program: Program, node: fx.Node) -> Value | None:
    if not _only_first_is_stacked(program, node):
        return None
    return _with_shifted_axis(program, node, program.stacked(node.args[0]), 2)


@_rule(operations="cat concat stack")
def _joining(program: Program, node: fx.Node) -> Value | None:
    if not isinstance(node.args[0], list | tuple):
        return None
    return _with_shifted_axis(program, node, [program.stacked(x) for x in node.args[0]], 1)


@_rule(layers="Softmax LogSoftmax GLU Flatten Unflatten")
def _layer_along_axes(program: Program, node: fx.Node) -> Value | None:
    layer = program.layer(node)
    names = ("start_dim", "end_dim") if isinstance(layer, nn.Flatten) else ("dim",)
    axes = {name: _after_member_axis(getattr(layer, name)) for name in names}
    if None in axes.values():
        return None
    return Value(program.call_layer(without(layer, **axes), program.stacked(node.args[0])))


@_rule(operations="flatten transpose")
def _between_axes(program: Program, node: fx.Node) -> Value | None:
    given = dict(zip(("start_dim", "end_dim"), node.args[1:], strict=False), **node.kwargs)
    axes = [_after_member_axis(dim) for dim in {"start_dim": 0, "end_dim": -1, **given}.values()]
    if len(axes) != 2 or None in axes or not _ndim(program, node):
        return None
    return Value(program.repeat(node, [program.stacked(node.args[0]), *axes], {}))


@_rule(operations="view reshape")
def _reshape(program: Program, node: fx.Node) -> Value | None:
    shape = [program.example(size) for size in node.args[1:]]
    if not shape or isinstance(shape[0], torch.dtype) or not _only_first_is_stacked(program, node):
        return None
    x = program.stacked(node.args[0])
    return Value(program.call(kernels.reshape, x, *program.given(node.args[1:])))


@_rule(operations="size dim numel getattr")
def _description(program: Program, node: fx.Node) -> Value | None:
    """Shape, type and device are those of any one member's value."""
    if not _only_first_is_stacked(program, node):
        return None
    if node.target is getattr and node.args[1] not in ("shape", "ndim", "dtype", "device"):
        return None
    first_member = program.call(operator.getitem, program.stacked(node.args[0]), 0)
    return Value(_on_first(program, node, first_member), stacked=False)


@_rule(operations="getitem")
def _indexing(program: Program, node: fx.Node) -> Value | None:
    source, index = node.args
    if not program.all_shared(index):
        return None
    if not isinstance(program.example(source), Tensor):
        if not isinstance(index, int):
            return None
        value = program.value(source)
        stacked = value.stacked[index] if isinstance(value.stacked, tuple) else True
        return Value(program.call(operator.getitem, value.node, index), stacked)
    parts = index if isinstance(index, tuple) else (index,)
    examples = [program.example(part) for part in parts]
    basic = [isinstance(part, slice | int | None) or part is Ellipsis for part in examples]
    # Among several index arrays, or an array and a number, the result's axes may move to the front.
    has_number = any(isinstance(part, int) for part in examples)
    if isinstance(examples[0], tuple) or basic.count(False) > (0 if has_number else 1):
        return None
    stacked_index = (slice(None), *program.given(parts))
    return Value(program.call(operator.getitem, program.stacked(source), stacked_index))


@_rule(layers="graph.GCNConv")
def _graph_convolution(program: Program, node: fx.Node) -> Value | None:
    layer = program.layer(node)
    if not _only_first_is_stacked(program, node) or _ndim(program, node) != 2:
        return None
    edges = program.example(node.args[1] if len(node.args) > 1 else node.kwargs["edge_index"])
    is_edge_list = type(edges) is Tensor and edges.layout == torch.strided
    if not is_edge_list or layer.aggr not in ("add", "sum") or layer.flow != "source_to_target":
        return None
    normalise = None
    if layer.normalize:
        options = {"improved": layer.improved, "add_self_loops": layer.add_self_loops}
        gcn_norm = graph_library("torch_geometric.nn.conv.gcn_conv").gcn_norm
        normalise = program.constant(functools.partial(gcn_norm, **options))
    x = _apply_linear(program, layer.lin, program.columns(node.args[0]))
    arguments = normalise, x.node, program.stack(layer.bias), *program.given(node.args[1:])
    result = program.call(kernels.graph_convolution, *arguments, **program.given(node.kwargs))
    return Value(result, columns_of=x.columns_of)


@_rule(operations="graph.to_dense_batch")
def _dense_batch(program: Program, node: fx.Node) -> Value | None:
    if not _only_first_is_stacked(program, node):
        return None
    function, x = program.constant(node.target), program.stacked(node.args[0])
    options = program.given(node.args[1:])
    dense = program.call(kernels.dense_batch, function, x, *options, **program.given(node.kwargs))
    return Value(dense, stacked=(True, False))


@_rule(operations="graph.global_add_pool graph.global_mean_pool graph.global_max_pool")
def _graph_pooling(program: Program, node: fx.Node) -> Value | None:
    """These pool along the last axis but one, whatever comes before it."""
    if not _only_first_is_stacked(program, node) or _ndim(program, node) != 2:
        return None
    return Value(_on_first(program, node, program.stacked(node.args[0])))
