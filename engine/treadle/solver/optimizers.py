"""The members' optimizers and schedulers: one each, or a joint one for stacks of parameters."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.containers import map_tensors
from treadle.errors import ConfigurationError
from treadle.solver.objective import member_metric
from treadle.solver.recipes import TorchOptimizer, TorchScheduler, one_each

_MEMBER_MONITORS = ("train_loss", "val_loss")


class MemberOptimizers:
    """Each member's recipes, and what a fit builds from them."""

    def __init__(self, members: int, optimizers: Any, schedulers: Any) -> None:
        default = TorchOptimizer(torch.optim.Adam, lr=1e-3)
        given = one_each(optimizers, TorchOptimizer, members, "optimizers")
        self.optimizers = [default if recipe is None else recipe for recipe in given]
        self.schedulers = one_each(schedulers, TorchScheduler, members, "schedulers")
        self._originals = [*self.optimizers, *self.schedulers]
        # Copies, so that each member's `instance` is its own.
        self.optimizers = [copy.copy(recipe) for recipe in self.optimizers]
        self.schedulers = [copy.copy(recipe) for recipe in self.schedulers]
        self.needs_member_losses = any(s and s.follows_a_loss for s in self.schedulers)
        #: Set while an optimizer such as L-BFGS evaluates its own member's loss again.
        self.only_member: int | None = None
        self._positions: dict[Optimizer, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_positions": {}}

    def release(self) -> None:
        self._positions = {}

    @property
    def need_closures(self) -> bool:
        return any(recipe.needs_closure for recipe in self.optimizers)

    @property
    def can_be_joint(self) -> bool:
        optimizer, scheduler = self.optimizers[0], self.schedulers[0]
        return (
            optimizer.is_elementwise
            and not self.needs_member_losses
            and all(optimizer.same_as(other) for other in self.optimizers)
            and all(scheduler.same_as(s) if scheduler else s is None for s in self.schedulers)
        )

    def build(
        self,
        members: Sequence[nn.Module],
        stacks: list[Tensor] | None,
        trainer: Any,
        validates: bool,
    ) -> list[Any]:
        """The optimizers and schedulers, as `configure_optimizers` returns them.

        Given `stacks`, one optimizer trains those in place of the members' own parameters.
        """
        groups = _own_parameters(members) if stacks is None else [stacks]
        built = []
        for position, parameters in enumerate(groups):
            if not parameters:
                continue
            optimizer = self.optimizers[position].build(parameters)
            self._positions[optimizer] = position
            built.append({"optimizer": optimizer, "lr_scheduler": None})
            if (recipe := self.schedulers[position]) is not None:
                scheduler = built[-1]["lr_scheduler"] = recipe.build(optimizer, trainer)  # type: ignore[assignment]
                if recipe.follows_a_loss:
                    monitor = recipe.monitor or ("val_loss" if validates else "train_loss")
                    own = monitor in _MEMBER_MONITORS
                    scheduler["monitor"] = member_metric(monitor, position) if own else monitor
        if not built:
            raise ConfigurationError("The members have no parameters to train.")
        self._publish_instances(joint=stacks is not None)
        return built

    def _publish_instances(self, joint: bool) -> None:
        recipes: list[Any] = [*self.optimizers, *self.schedulers]
        count = len(self.optimizers)
        for index, (recipe, original) in enumerate(zip(recipes, self._originals, strict=True)):
            if recipe is not None and original is not None:
                source = recipes[index - index % count] if joint else recipe
                recipe.instance = original.instance = source.instance

    def step_alone(self, epoch: int, batch_idx: int, optimizer: Any, closure: Any) -> None:
        """An `optimizer_step` whose closure gives the loss of that optimizer's member."""
        closure()  # Its first result is the loss of all members, which would mislead a line search.
        self.only_member = self._positions[optimizer]
        try:
            optimizer.step(closure=closure)
        finally:
            self.only_member = None


def separate_states(checkpoint: dict[str, Any], members: int) -> None:
    """Turn the state of a joint optimizer and its scheduler into one for each member."""
    (joint,) = checkpoint["optimizer_states"]

    def slice_for(position: int) -> dict[str, Any]:
        state = map_tensors(joint["state"], lambda t: (t[position] if t.ndim else t).clone())
        return {"state": state, "param_groups": copy.deepcopy(joint["param_groups"])}

    checkpoint["optimizer_states"] = [slice_for(position) for position in range(members)]
    checkpoint["treadle"]["plateaus"] *= members
    schedulers = checkpoint["lr_schedulers"] * members
    checkpoint["lr_schedulers"] = [copy.deepcopy(state) for state in schedulers]


def _own_parameters(members: Sequence[nn.Module]) -> list[list[Tensor]]:
    """A parameter that members share goes to the first of them, and so is stepped once."""
    owners: dict[nn.Parameter, int] = {}
    for position, member in enumerate(members):
        for parameter in member.parameters():
            owners.setdefault(parameter, position)
    groups: list[list[Tensor]] = [[] for _ in members]
    for parameter, position in owners.items():
        groups[position].append(parameter)
    return groups


@torch.no_grad()
def clip_each_member(optimizer: Optimizer, limit: float, algorithm: str | None) -> None:
    """Clip stacked gradients as `clip_grad_norm_` would clip each member's."""
    stacks = [stack for group in optimizer.param_groups for stack in group["params"]]
    gradients = [stack.grad for stack in stacks if stack.grad is not None]
    if not gradients:
        return
    if algorithm == "value":
        nn.utils.clip_grad_value_(stacks, limit)
        return
    norms = [torch.linalg.vector_norm(g.reshape(g.shape[0], -1), dim=1) for g in gradients]
    total = torch.linalg.vector_norm(torch.stack(norms), dim=0)
    factors = (limit / (total + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))
