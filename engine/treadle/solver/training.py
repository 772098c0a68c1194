"""How an ensemble is trained in one fit: stacked or in turn, with one optimizer or one each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from treadle import hook_table
from treadle.errors import ConfigurationError
from treadle.loops.precision import under_autocast
from treadle.messages import logger
from treadle.solver.optimizers import MemberOptimizers, separate_states
from treadle.solver.samples import Samples
from treadle.solver.stacking.proof import Example
from treadle.solver.stacking.runner import InTurn, Stacked
from treadle.solver.stacking.state import Unstackable
from treadle.solver.variables import Variables

# Code in these places expects gradients on the members' own parameters, or may put them there.
_GRADIENT_EVENTS = ("on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")
_TRAINING_METHODS = (
    *("forward", "loss_data", "member_losses", "training_step", "training_step_end"),
    *("backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping"),
)
# Proving a second, evaluating forward costs about as much as this many steps in turn.
_STEPS_BEFORE_STACKED_EVALUATION = 16


class Training:
    """Chooses the members' runner for a fit, and holds it until the fit ends."""

    def __init__(self, recipes: MemberOptimizers, stack: bool | None) -> None:
        self.recipes = recipes
        self._stack = stack
        self.runner: InTurn | None = None
        #: Whether one optimizer trains stacks of the members' parameters, or last did.
        self.is_joint = False
        self._resumed: tuple[dict[str, Any], bool] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "runner": None, "_resumed": None}

    def resume_from(self, checkpoint: dict[str, Any], joint: bool) -> None:
        """Note the checkpoint whose optimizer states the coming fit is to load."""
        self._resumed = checkpoint, joint

    def start(
        self, solver: Any, base: type, variables: Variables, samples: Mapping[str, Samples]
    ) -> None:
        """Choose how to run. `base` is the class whose methods are known to suit one optimizer."""
        checkpoint, was_joint = self._resumed or ({}, True)
        self._resumed = None
        joint = was_joint and self.recipes.can_be_joint and not _reads_gradients(solver, base)
        self.runner = self._choose_runner(solver, variables, samples, joint)
        self.is_joint = joint and isinstance(self.runner, Stacked)
        if checkpoint and was_joint and not self.is_joint:
            separate_states(checkpoint, solver.num_ensemble)

    def _choose_runner(
        self, solver: Any, variables: Variables, samples: Mapping[str, Samples], joint: bool
    ) -> InTurn:
        members, trainer, device = solver.members, solver.trainer, solver.device
        say = logger.info if trainer.is_global_zero else logger.debug
        for member in members:
            # As the engine does for a whole module: it was left so by predicting, not frozen.
            if not any(layer.training for layer in member.modules()):
                member.train()
        in_turn = InTurn(members, variables)
        batch = in_turn.widened(next(iter(samples.values())).example(device)[0])
        _materialise(members, in_turn, batch)
        if len(members) == 1:
            return in_turn
        if self._stack is False:
            say(f"The {len(members)} members run in turn, because stack=False.")
            return in_turn
        cast = partial(under_autocast, precision=trainer.precision, device=device)
        always = bool(self._stack or device.type != "cpu")
        progress, wait = solver._run.progress, 0 if always else _STEPS_BEFORE_STACKED_EVALUATION
        try:
            if solver._run.ranks_are_coupled:
                raise Unstackable("their layers communicate with other ranks")
            example = Example(batch, variables.relabel, cast)
            return Stacked(
                members,
                variables,
                example,
                say,
                joint=joint,
                always=always,
                compiled=trainer.compile,
                stacks_evaluation=lambda: progress.global_step >= wait,
            )
        except Unstackable as reason:
            if self._stack:
                raise ConfigurationError(
                    f"stack=True cannot be honoured, because {reason}. Leave it out to run the "
                    "members in turn."
                ) from None
            say(f"The {len(members)} members run in turn, because {reason}.")
            return in_turn

    def optimizers(self, members: Sequence[nn.Module], trainer: Any, validates: bool) -> list[Any]:
        runner = self.runner
        stacks = runner.stacks.parameters if isinstance(runner, Stacked) and self.is_joint else None
        return self.recipes.build(members, stacks, trainer, validates)

    def stop(self) -> None:
        if self.runner is not None:
            self.runner.release()
        self.runner = None
        self.recipes.release()


def _reads_gradients(solver: Any, base: type) -> bool:
    overridden = (
        name in vars(solver) or getattr(type(solver), name) is not getattr(base, name)
        for name in _TRAINING_METHODS
    )
    listeners = [solver, *solver.trainer.callbacks]
    events = (hook_table.defines(each, name) for each in listeners for name in _GRADIENT_EVENTS)
    return any(overridden) or any(events)


@torch.no_grad()
def _materialise(members: Sequence[nn.Module], in_turn: InTurn, batch: Any) -> None:
    """Give lazy layers their shapes, which optimizers and stacks both need."""
    for position, member in enumerate(members):
        if any(map(nn.parameter.is_lazy, member.parameters())):
            modes = {layer: layer.training for layer in member.modules()}
            member.eval()
            in_turn.member(position, batch)
            for layer, mode in modes.items():
                layer.training = mode
