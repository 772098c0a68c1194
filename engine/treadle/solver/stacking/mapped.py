"""Running any module for all members at once with `torch.vmap`."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from treadle.solver.graphs import is_graph
from treadle.solver.stacking.state import Slots


class Mapped(nn.Module):
    """Calls `module` with each member's slice of the stacks in place of its tensors in `state`.

    `stacked` says which inputs have a member axis. `functional` rewrites in-place operations,
    which costs time but lets code write a member's values into a tensor that it has just made.
    """

    def __init__(
        self, module: nn.Module, state: Sequence[Tensor], stacked: Sequence[bool], functional: bool
    ) -> None:
        super().__init__()
        self._slots = Slots(module, state)
        # vmap takes the number of members from its arguments, so it needs at least one.
        self._numbers = sorted({number for _, _, number in self._slots.places}) or [0]
        self._stacked = list(stacked)
        self._functional = functional
        self._attends = any(isinstance(layer, nn.MultiheadAttention) for layer in module.modules())

    def forward(self, stacks: Sequence[Tensor], *inputs: Any) -> Any:
        if self._attends and stacks[0].is_cpu:
            with sdpa_kernel(SDPBackend.MATH):  # The CPU's fused kernel has no batching rule.
                return self._map(stacks, inputs)
        return self._map(stacks, inputs)

    def _map(self, stacks: Sequence[Tensor], inputs: Sequence[Any]) -> Any:
        def one_member(tensors: list[Tensor], own_inputs: list[Tensor]) -> Any:
            own = iter(own_inputs)
            arguments = [
                next(own) if stacked else copy.copy(value) if is_graph(value) else value
                for value, stacked in zip(inputs, self._stacked, strict=True)
            ]
            return self._slots.call(dict(zip(self._numbers, tensors, strict=True)), *arguments)

        function = torch.func.functionalize(one_member) if self._functional else one_member
        return torch.vmap(function, randomness="different")(
            [stacks[number] for number in self._numbers],
            [value for value, stacked in zip(inputs, self._stacked, strict=True) if stacked],
        )
