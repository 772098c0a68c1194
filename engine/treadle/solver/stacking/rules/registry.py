"""Finding the rule for a traced node, and what most rules need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from treadle.solver.stacking.program import Program, Rule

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


def rule(layers: str = "", operations: str = "") -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _LAYER_RULES.update(dict.fromkeys(layers.split(), rule))
        _OPERATION_RULES.update(dict.fromkeys(operations.split(), rule))
        return rule

    return register


def only_first_is_stacked(program: Program, node: fx.Node) -> bool:
    is_tensor = isinstance(program.example(node.args[0]), Tensor)
    return is_tensor and program.all_shared(node.args[1:], node.kwargs)


def ndim(program: Program, node: fx.Node) -> int:
    return int(program.example(node.args[0]).ndim)


def on_first(program: Program, node: fx.Node, first: fx.Node) -> fx.Node:
    """The traced operation with `first` as its first argument."""
    return program.repeat(node, (first, *program.given(node.args[1:])), program.given(node.kwargs))
