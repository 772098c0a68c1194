"""The hooks that a solver has for one fit only: the engine is faster without those it can spare."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from treadle import hook_table
from treadle.solver.batches import ProblemBatches
from treadle.solver.optimizers import clip_each_member
from treadle.solver.stacking.runner import Stacked
from treadle.solver.training import Training

Hook = Callable[..., Any]
_ABSENT = object()


class FitHooks:
    """They are set on the instance, so that they hold whichever methods a subclass overrides."""

    def __init__(self) -> None:
        self._displaced: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_displaced": {}}

    def install(self, solver: Any, training: Training) -> None:
        for name, hook in _needed(solver, training).items():
            self._displaced[name] = vars(solver).get(name, _ABSENT)
            setattr(solver, name, hook)

    def take_out_of(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Make a solver's `attributes`, or a copy of them, what they were before `install`."""
        for name, displaced in self._displaced.items():
            if displaced is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = displaced
        return attributes

    def remove(self, solver: Any) -> None:
        self.take_out_of(vars(solver))
        self._displaced = {}


def _needed(solver: Any, training: Training) -> dict[str, Hook]:
    hooks: dict[str, Hook] = {}

    def follow(name: str, offered: int, action: Callable[[], None]) -> None:
        hooks[name] = _followed_by(
            hooks.get(name) or hook_table.find(solver, name, offered), action
        )

    follow("on_train_start", 0, partial(_note_learned_rows, solver))
    if isinstance(runner := training.runner, Stacked):
        follow("on_train_start", 0, partial(_choose_threads, solver, runner))
        follow("on_train_epoch_start", 0, runner.refresh)
        follow("on_validation_epoch_start", 0, runner.refresh)
        if _may_change_members_between_batches(solver):
            follow("on_train_batch_start", 3, runner.refresh)
    if training.is_joint and solver.trainer.gradient_clip_val:
        hooks["configure_gradient_clipping"] = clip_each_member
    if training.recipes.need_closures and not hook_table.defines(solver, "optimizer_step"):
        hooks["optimizer_step"] = training.recipes.step_alone
    return hooks


def _note_learned_rows(solver: Any) -> None:
    if isinstance(loader := solver.trainer.train_dataloader, ProblemBatches):
        for selection in loader.selections():
            solver.learned.add(*selection)


def _choose_threads(solver: Any, runner: Stacked) -> None:
    batch_size = getattr(solver.trainer.train_dataloader, "batch_size", None)
    if batch_size and solver.device.type == "cpu" and runner.suits_one_thread(batch_size):
        solver._run.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)


def _may_change_members_between_batches(solver: Any) -> bool:
    callbacks = [c for c in solver.trainer.callbacks if not c.__module__.startswith("treadle.")]
    events = ("on_train_batch_start", "on_train_batch_end")
    return any(hook_table.defines(each, name) for each in (solver, *callbacks) for name in events)


def _followed_by(hook: Hook | None, action: Callable[[], None]) -> Hook:
    def both(*arguments: Any) -> Any:
        result = hook and hook(*arguments)
        action()
        return result

    return both
