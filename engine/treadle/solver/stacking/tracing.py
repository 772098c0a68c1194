"""A member's forward as a graph of layers, with what each gave for an example batch."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from treadle.solver.stacking.state import Unstackable


@dataclass
class Trace:
    root: nn.Module
    graph: fx.Graph
    examples: dict[fx.Node, Any]
    random: set[fx.Node]


def random_state(device: torch.device) -> Tensor:
    """Equal before and after exactly when nothing was drawn in between."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return torch.cat(states)


def forked_random_state(device: torch.device) -> AbstractContextManager[None]:
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def trace(member: nn.Module, example: Callable[[], Any]) -> Trace:
    device = next(member.parameters()).device
    root = nn.Sequential(member)  # So that a member that is a single layer is traced as one.
    before = random_state(device)
    graph = _Tracer(device).trace(root)
    if not torch.equal(before, random_state(device)):
        raise Unstackable("a random draw would become a constant")
    with forked_random_state(device):
        expected = root(example())
    recorder = _Recorder(root, graph, device)
    # Tracing can take a wrong branch, as on `isinstance`. A true graph repeats the same operations.
    found, margin = recorder.run(example()), 0.0 if device.type == "cpu" else 1e-5
    if not torch.allclose(found, expected, rtol=margin, atol=margin):
        raise Unstackable("the trace differs from the member")
    return Trace(root, graph, recorder.env, recorder.random)


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, device: torch.device) -> None:
        modules: list[Any] = [math]
        functions = []
        self._message_passing: Any = ()
        if graph_layers := sys.modules.get("torch_geometric.nn"):
            modules.append(sys.modules["torch_geometric.utils"])
            functions = [getattr(graph_layers, f"global_{n}_pool") for n in ("add", "mean", "max")]
            self._message_passing = graph_layers.MessagePassing
        super().__init__(tuple(modules), tuple(functions))
        self._device = device
        self._context = self._current_context()

    def _current_context(self) -> tuple[bool, bool]:
        return torch.is_grad_enabled(), torch.is_autocast_enabled(self._device.type)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return (
            super().is_leaf_module(m, module_qualified_name)
            or isinstance(m, self._message_passing)
            or (
                type(m).__module__.startswith("torch_geometric")
                and type(m).__name__ not in ("MLP", "Sequential")
            )
        )

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if self._current_context() != self._context:
            raise Unstackable("a graph cannot record no_grad or autocast blocks")
        return super().create_node(*args, **kwargs)


class _Recorder(fx.Interpreter):
    def __init__(self, root: nn.Module, graph: fx.Graph, device: torch.device) -> None:
        super().__init__(root, garbage_collect_values=False, graph=graph)
        self.random: set[fx.Node] = set()
        self._device = device

    def run_node(self, n: fx.Node) -> Any:
        before = random_state(self._device)
        result = super().run_node(n)
        if not torch.equal(before, random_state(self._device)):
            self.random.add(n)
        return result
