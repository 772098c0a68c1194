"""Rewriting a traced member, node by node, into a forward for all members.

A value is shared if it depends on no parameter, buffer or random draw: it is computed once, as the
member wrote it. Any other value is stacked. A node with a rule (`rules`) becomes a few plain
operations; one without is wrapped in `vmap`, which is general but spends longer in Python.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from treadle.solver.labels import LabelTensor, find_columns, is_names
from treadle.solver.stacking import kernels
from treadle.solver.stacking.mapped import Mapped
from treadle.solver.stacking.state import Unstackable, state_of
from treadle.solver.stacking.tracing import Trace


@dataclass
class Value:
    """What stands for a traced node in the new graph."""

    node: Any
    #: For a tuple, one flag for all of its items or one for each.
    stacked: bool | tuple[bool, ...] = True
    #: Set if `node` is laid out as columns: the tensor that they were made from.
    columns_of: fx.Node | None = None


Rule = Callable[["Program", fx.Node], Value | None]


class Program:
    """The graph being written. Its forward takes the stacks and an unlabelled input."""

    def __init__(self, trace: Trace, functional: bool) -> None:
        self.trace = trace
        self._functional = functional
        self._graph = fx.Graph()
        self._attributes: dict[str, Any] = {}
        self._state = state_of(trace.root)
        self._slots = {id(tensor): number for number, tensor in enumerate(self._state)}
        self._stacks = self._graph.placeholder("stacks")
        self._values: dict[fx.Node, Value] = {}

    def write(self, find_rule: Callable[[Program, fx.Node], Rule | None]) -> fx.GraphModule:
        for node in self.trace.graph.nodes:
            if node.op == "placeholder":
                self._values[node] = Value(self._graph.placeholder("x"), stacked=False)
            elif node.op == "get_attr":
                self._values[node] = self._attribute(self.example(node))
            elif node.op == "output":
                self._graph.output(self.stacked(node.args[0]))
            elif self._is_shared(node):
                self._values[node] = Value(self._shared(node), stacked=False)
            else:
                rule = find_rule(self, node)
                self._values[node] = (rule and rule(self, node)) or self._mapped(node)
        return fx.GraphModule(self._attributes, self._graph)

    # What rules ask about the traced graph.

    def example(self, node: Any) -> Any:
        return self.trace.examples[node] if isinstance(node, fx.Node) else node

    def layer(self, node: fx.Node) -> Any:
        return self.trace.root.get_submodule(str(node.target))

    def value(self, node: Any) -> Value:
        return self._values[node] if isinstance(node, fx.Node) else Value(node, stacked=False)

    def all_shared(self, *arguments: Any) -> bool:
        found: list[fx.Node] = []
        fx.map_arg(arguments, found.append)
        return not any(self._values[node].stacked for node in found)

    # What rules write with.

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_function(function, args, kwargs)

    def call_layer(self, layer: nn.Module, *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_module(self._keep(layer), args, kwargs)

    def constant(self, value: Any) -> fx.Node:
        return self._graph.get_attr(self._keep(value))

    def repeat(self, node: fx.Node, args: Any, kwargs: Any) -> fx.Node:
        """The traced operation on other arguments."""
        if node.op == "call_module":
            return self.call_layer(self.layer(node), *args, **kwargs)
        return self._graph.create_node(node.op, node.target, tuple(args), dict(kwargs))

    def stack(self, tensor: Tensor | None) -> fx.Node | None:
        """The stack of one of the traced member's parameters or buffers."""
        if tensor is None:
            return None
        return self.call(operator.getitem, self._stacks, self._slots[id(tensor)])

    def given(self, arguments: Any) -> Any:
        """`arguments` in the new graph, in the member's own layout, stacked or not as they are."""
        return fx.map_arg(arguments, self._in_rows)

    def stacked(self, node: Any) -> fx.Node:
        if not isinstance(node, fx.Node) or not isinstance(self.example(node), Tensor):
            raise Unstackable("a tensor was expected")
        if self._values[node].stacked:
            return self._in_rows(node)
        return self.call(kernels.for_each_member, self._in_rows(node), self.stack(self._state[0]))

    def columns(self, node: Any) -> Value:
        if (value := self.value(node)).columns_of is not None:
            return value
        rows = self.stacked(node)
        return Value(self.call(kernels.to_columns, rows), columns_of=rows)

    def _in_rows(self, node: fx.Node) -> fx.Node:
        value = self._values[node]
        if value.columns_of is None:
            rows: fx.Node = value.node
            return rows
        return self.call(kernels.from_columns, value.node, value.columns_of)

    def _keep(self, value: Any) -> str:
        name = f"part_{len(self._attributes)}"
        self._attributes[name] = value
        return name

    def _attribute(self, value: Any) -> Value:
        if id(value) in self._slots:
            return Value(self.stack(value))
        return Value(self.constant(value), stacked=False)

    def _is_shared(self, node: fx.Node) -> bool:
        has_state = node.op == "call_module" and state_of(self.layer(node))
        return (
            not has_state
            and node not in self.trace.random
            and self.all_shared(node.args, node.kwargs)
        )

    def _shared(self, node: fx.Node) -> Any:
        args, kwargs = self.given(node.args), self.given(node.kwargs)
        source = self.example(node.args[0]) if args else None
        if not isinstance(source, LabelTensor):
            return self.repeat(node, args, kwargs)
        # Names are resolved here, once; the program itself sees plain tensors.
        key = self.example(node.args[1]) if len(args) == 2 else None
        if node.target in ("extract", operator.getitem) and is_names(key):
            columns = find_columns(source.labels or (), key or ())
            return self.call(operator.getitem, args[0], (..., columns))
        if node.target is getattr and key in ("tensor", "labels"):
            return args[0] if key == "tensor" else source.labels
        return self.repeat(node, args, kwargs)

    def _mapped(self, node: fx.Node) -> Value:
        result = self.example(node)
        items = result if isinstance(result, tuple | list) else [result]
        if not all(isinstance(item, Tensor) for item in items):
            raise Unstackable(f"`{node.name}` gives something other than tensors")
        inputs = node.all_input_nodes
        stacked = [self._values[source].stacked for source in inputs]
        if any(isinstance(flag, tuple) for flag in stacked):
            raise Unstackable(f"`{node.name}` takes a partly shared tuple")
        graph = fx.Graph()
        placeholders = {source: graph.placeholder(source.name) for source in inputs}
        graph.output(graph.node_copy(node, placeholders.__getitem__))
        single = fx.GraphModule(self.trace.root, graph)
        mapped = Mapped(single, self._state, list(map(bool, stacked)), self._functional)
        return Value(self.call_layer(mapped, self._stacks, *self.given(inputs)))


def without(layer: nn.Module, **replacements: Any) -> nn.Module:
    """A copy of `layer` with some of its parameters or parts replaced."""
    stripped = copy.deepcopy(layer)
    for name, value in replacements.items():
        setattr(stripped, name, value)
    return stripped
