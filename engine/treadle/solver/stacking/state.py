"""A member's parameters and buffers as numbered slots, which other tensors can fill for a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


class Unstackable(Exception):
    """The members cannot be run as one. The message completes "they run in turn, because ..."."""


def state_of(member: nn.Module) -> list[Tensor]:
    """Parameters, then buffers. A tensor that is registered twice appears once."""
    layers = list(member.modules())  # Walked once, and without the names that `parameters` makes.
    tables = [layer._parameters for layer in layers] + [layer._buffers for layer in layers]
    found = {id(t): t for table in tables for _, t in table.items() if t is not None}
    return list(found.values())


class Slots:
    """Where `module` keeps those of the tensors `state` that it uses."""

    def __init__(self, module: nn.Module, state: Sequence[Tensor]) -> None:
        numbers = {id(tensor): number for number, tensor in enumerate(state)}
        self.places: list[tuple[dict[str, Any], str, int]] = [
            (registry, name, numbers[id(tensor)])
            for layer in module.modules()
            for registry in (layer._parameters, layer._buffers)
            for name, tensor in registry.items()
            if id(tensor) in numbers
        ]
        self._module = module

    def call(self, tensors: Any, *inputs: Any) -> Any:
        """Call the module with `tensors[number]` in each slot.

        This is `torch.func.functional_call` without its search for the slots on every call.
        """
        own = [registry[name] for registry, name, _ in self.places]
        for registry, name, number in self.places:
            registry[name] = tensors[number]
        try:
            return self._module(*inputs)
        finally:
            for (registry, name, _), tensor in zip(self.places, own, strict=True):
                registry[name] = tensor
