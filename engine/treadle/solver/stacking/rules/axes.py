"""Rules for operations that name axes, which the member axis shifts by one."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from treadle.solver.stacking import kernels
from treadle.solver.stacking.program import Program, Value, without
from treadle.solver.stacking.rules.registry import ndim, on_first, only_first_is_stacked, rule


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


@rule(operations="softmax log_softmax sum mean amax amin cumsum logsumexp unsqueeze squeeze glu")
def _along_axis(program: Program, node: fx.Node) -> Value | None:
    if not only_first_is_stacked(program, node) or not ndim(program, node):
        return None
    x = program.stacked(node.args[0])
    name = getattr(node.target, "__name__", node.target)
    if name == "squeeze" and len(node.args) == 1 and not node.kwargs:
        return Value(program.repeat(node, [x], {}))  # There are at least two members.
    return _with_shifted_axis(program, node, x, 1)


@rule(operations="chunk split")
def _pieces(program: Program, node: fx.Node) -> Value | None:
    if not only_first_is_stacked(program, node):
        return None
    return _with_shifted_axis(program, node, program.stacked(node.args[0]), 2)


@rule(operations="cat concat stack")
def _joining(program: Program, node: fx.Node) -> Value | None:
    if not isinstance(node.args[0], list | tuple):
        return None
    return _with_shifted_axis(program, node, [program.stacked(x) for x in node.args[0]], 1)


@rule(layers="Softmax LogSoftmax GLU Flatten Unflatten")
def _layer_along_axes(program: Program, node: fx.Node) -> Value | None:
    layer = program.layer(node)
    names = ("start_dim", "end_dim") if isinstance(layer, nn.Flatten) else ("dim",)
    axes = {name: _after_member_axis(getattr(layer, name)) for name in names}
    if None in axes.values():
        return None
    return Value(program.call_layer(without(layer, **axes), program.stacked(node.args[0])))


@rule(operations="flatten transpose")
def _between_axes(program: Program, node: fx.Node) -> Value | None:
    given = dict(zip(("start_dim", "end_dim"), node.args[1:], strict=False), **node.kwargs)
    axes = [_after_member_axis(dim) for dim in {"start_dim": 0, "end_dim": -1, **given}.values()]
    if len(axes) != 2 or None in axes or not ndim(program, node):
        return None
    return Value(program.repeat(node, [program.stacked(node.args[0]), *axes], {}))


@rule(operations="view reshape")
def _reshape(program: Program, node: fx.Node) -> Value | None:
    shape = [program.example(size) for size in node.args[1:]]
    if not shape or isinstance(shape[0], torch.dtype) or not only_first_is_stacked(program, node):
        return None
    x = program.stacked(node.args[0])
    return Value(program.call(kernels.reshape, x, *program.given(node.args[1:])))


@rule(operations="size dim numel getattr")
def _description(program: Program, node: fx.Node) -> Value | None:
    """Shape, type and device are those of any one member's value."""
    if not only_first_is_stacked(program, node):
        return None
    if node.target is getattr and node.args[1] not in ("shape", "ndim", "dtype", "device"):
        return None
    first_member = program.call(operator.getitem, program.stacked(node.args[0]), 0)
    return Value(on_first(program, node, first_member), stacked=False)


@rule(operations="getitem")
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
