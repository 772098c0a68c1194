"""SGD, Adam and AdamW as tensor arithmetic, for the compiler to fuse with the backward pass.

Rates and the like are passed as a tensor, so that a scheduler causes no new compilation.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.loops.fused import conform_state, has_state, state_for


class Group(NamedTuple):
    """The trainable parameters of a parameter group, their state, and its on/off choices."""

    parameters: list[Tensor]
    states: list[tuple[Tensor, ...]]
    is_adam: bool
    decays: bool
    decoupled: bool
    nesterov: bool


def covers(optimizer: Optimizer) -> bool:
    unusual = ("amsgrad", "maximize", "dampening")
    return not any(group.get(name) for group in optimizer.param_groups for name in unusual)


class Formulas:
    """Follows the optimizer's groups, and keeps its own state in place."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        (self._optimizer,) = optimizers
        self._state: object = None
        self._layout: object = None
        self._values: object = None
        self._groups: list[Group] = []
        self._numbers = torch.empty(0)

    def current(self) -> tuple[list[Group], Tensor]:
        optimizer, layout, values = self._optimizer, [], []
        for group in optimizer.param_groups:
            first, second = group.get("betas") or (group["momentum"], 0.0)
            values.append((group["lr"], group["weight_decay"], first, second, group.get("eps", 0)))
            trainable = [parameter.requires_grad for parameter in group["params"]]
            layout.append((trainable, not group["weight_decay"], not first))
        if layout != self._layout or optimizer.state is not self._state:
            self._layout, self._state = layout, optimizer.state
            conform_state(optimizer)
            self._groups = [self._group(group) for group in optimizer.param_groups]
        if values != self._values:
            device = optimizer.param_groups[0]["params"][0].device
            numbers = torch.tensor(values, dtype=torch.float64)
            self._values, self._numbers = values, numbers.to(device, non_blocking=True)
        return self._groups, self._numbers

    def _group(self, group: dict[str, Any]) -> Group:
        is_adam = "betas" in group
        parameters = [parameter for parameter in group["params"] if parameter.requires_grad]
        names = ("exp_avg", "exp_avg_sq", "step") if is_adam else ("momentum_buffer",)
        states = [
            tuple(state_for(self._optimizer, group, p)[name] for name in names if has_state(group))
            for p in parameters
        ]
        for tensor in (*parameters, *(tensor for state in states for tensor in state)):
            if tensor.is_cuda:  # A CUDA graph may change in place only what never moves.
                torch._dynamo.mark_static_address(tensor, guard=False)
        decoupled, nesterov = group.get("decoupled_weight_decay"), group.get("nesterov")
        decays = bool(group["weight_decay"])
        return Group(parameters, states, is_adam, decays, bool(decoupled), bool(nesterov))


def clipped(
    gradients: Sequence[Tensor | None], limit: float | None, algorithm: str | None
) -> list[Tensor | None]:
    if not limit:
        return list(gradients)
    if algorithm == "value":
        return [None if g is None else g.clamp(-limit, limit) for g in gradients]
    norm = torch.stack([g.square().sum() for g in gradients if g is not None]).sum().sqrt()
    factor = (limit / (norm + 1e-6)).clamp(max=1)
    return [None if g is None else g * factor for g in gradients]


def apply(groups: list[Group], numbers: Tensor, gradients: list[Tensor | None]) -> None:
    remaining = iter(gradients)
    for place, group in enumerate(groups):
        rate, decay, first, second, epsilon = numbers[place].unbind()
        for parameter, state in zip(group.parameters, group.states):  # noqa: B905
            gradient = next(remaining)
            if gradient is None:
                continue
            if group.decays and group.decoupled:
                parameter.mul_(1 - rate * decay)
            elif group.decays:
                gradient = gradient + decay * parameter
            if group.is_adam:
                mean, square, step = state
                count = step.add_(1).double()
                mean.add_((gradient - mean) * (1 - first))
                square.mul_(second).add_(gradient * gradient * (1 - second))
                spread = square.sqrt() / (1 - second**count).sqrt() + epsilon
                parameter.sub_(mean / spread * (rate / (1 - first**count)))
                continue
            if state:
                velocity = state[0].mul_(first).add_(gradient)
                gradient = gradient + first * velocity if group.nesterov else velocity
            parameter.sub_(rate * gradient)
