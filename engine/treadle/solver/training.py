"""How an ensemble is trained in one fit: stacked or in turn, with one optimizer or one each."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle import hook_table
from treadle.containers import map_tensors
from treadle.errors import ConfigurationError
from treadle.loops.precision import under_autocast
from treadle.messages import logger
from treadle.solver.batches import ProblemBatches
from treadle.solver.recipes import TorchOptimizer, TorchScheduler, one_each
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
_MEMBER_MONITORS = ("train_loss", "val_loss")


def member_metric(name: str, position: int) -> str:
    return f"{name}_member_{position}"


class Training:
    """The members' recipes. During a fit it also holds their runner and their optimizers."""

    def __init__(self, members: int, optimizers: Any, schedulers: Any, stack: bool | None) -> None:
        default = TorchOptimizer(torch.optim.Adam, lr=1e-3)
        given = one_each(optimizers, TorchOptimizer, members, "optimizers")
        self.optimizers = [default if recipe is None else recipe for recipe in given]
        self.schedulers = one_each(schedulers, TorchScheduler, members, "schedulers")
        self._originals = [*self.optimizers, *self.schedulers]
        # Copies, so that each member's `instance` is its own.
        self.optimizers = [copy.copy(recipe) for recipe in self.optimizers]
        self.schedulers = [copy.copy(recipe) for recipe in self.schedulers]
        self.needs_member_losses = any(s and s.follows_a_loss for s in self.schedulers)
        self._stack = stack
        self.runner: InTurn | None = None
        #: Set while an optimizer such as L-BFGS evaluates its own member's loss again.
        self.only_member: int | None = None
        self._positions: dict[Optimizer, int] = {}
        #: Whether one optimizer trains stacks of the members' parameters, or last did.
        self.is_joint = False
        self._resumed: tuple[dict[str, Any], bool] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "runner": None, "_positions": {}, "_resumed": None}

    def resume_from(self, checkpoint: dict[str, Any], joint: bool) -> None:
        """Note the checkpoint whose optimizer states the coming fit is to load."""
        self._resumed = checkpoint, joint

    def start(
        self, solver: Any, base: type, variables: Variables, samples: Mapping[str, Samples]
    ) -> None:
        """Choose how to run. `base` is the class whose methods are known to suit one optimizer."""
        checkpoint, was_joint = self._resumed or ({}, True)
        self._resumed = None
        joint = was_joint and self._recipes_are_joint() and not _reads_gradients(solver, base)
        self.runner = self._choose_runner(solver, variables, samples, joint)
        self.is_joint = joint and isinstance(self.runner, Stacked)
        if checkpoint and was_joint and not self.is_joint:
            _separate_optimizer_states(checkpoint, len(self.optimizers))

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
            )
        except Unstackable as reason:
            if self._stack:
                raise ConfigurationError(
                    f"stack=True cannot be honoured, because {reason}. Leave it out to run the "
                    "members in turn."
                ) from None
            say(f"The {len(members)} members run in turn, because {reason}.")
            return in_turn

    def stop(self) -> None:
        if self.runner is not None:
            self.runner.release()
        self.runner, self._positions = None, {}

    def _recipes_are_joint(self) -> bool:
        optimizer, scheduler = self.optimizers[0], self.schedulers[0]
        return (
            optimizer.is_elementwise
            and not self.needs_member_losses
            and all(optimizer.same_as(other) for other in self.optimizers)
            and all(scheduler.same_as(s) if scheduler else s is None for s in self.schedulers)
        )

    def build(self, members: Sequence[nn.Module], trainer: Any, validates: bool) -> list[Any]:
        """The optimizers and schedulers, as `configure_optimizers` returns them."""
        groups: list[list[Tensor]] = _own_parameters(members)
        if isinstance(self.runner, Stacked) and self.is_joint:
            groups = [self.runner.stacks.parameters]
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
        self._publish_instances()
        return built

    def _publish_instances(self) -> None:
        recipes: list[Any] = [*self.optimizers, *self.schedulers]
        count = len(self.optimizers)
        for index, (recipe, original) in enumerate(zip(recipes, self._originals, strict=True)):
            if recipe is not None and original is not None:
                source = recipes[index - index % count] if self.is_joint else recipe
                recipe.instance = original.instance = source.instance

    def hooks(self, solver: Any) -> dict[str, Callable[..., Any]]:
        """The hooks that this fit needs, and no more: the engine is faster without them."""
        hooks = {
            "on_train_start": _followed_by(
                hook_table.find(solver, "on_train_start", 0), partial(self._begin, solver)
            )
        }
        if isinstance(self.runner, Stacked):
            events = {"on_train_epoch_start": 0, "on_validation_epoch_start": 0}
            if _may_change_members_between_batches(solver):
                events["on_train_batch_start"] = 3
            for name, offered in events.items():
                hooks[name] = _followed_by(
                    hook_table.find(solver, name, offered), self.runner.refresh
                )
        if self.is_joint and solver.trainer.gradient_clip_val:
            hooks["configure_gradient_clipping"] = _clip_each_member
        needs_closures = any(recipe.needs_closure for recipe in self.optimizers)
        if needs_closures and not hook_table.defines(solver, "optimizer_step"):
            hooks["optimizer_step"] = self._step_alone
        return hooks

    def _begin(self, solver: Any) -> None:
        if isinstance(loader := solver.trainer.train_dataloader, ProblemBatches):
            for selection in loader.selections():
                solver.learned.add(*selection)
        self._choose_threads(solver)

    def _choose_threads(self, solver: Any) -> None:
        batch_size = getattr(solver.trainer.train_dataloader, "batch_size", None)
        runner = self.runner
        if not isinstance(runner, Stacked) or not batch_size or solver.device.type != "cpu":
            return
        if runner.suits_one_thread(batch_size):
            solver._run.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)

    def _step_alone(self, epoch: int, batch_idx: int, optimizer: Any, closure: Any) -> None:
        closure()  # Its first result is the loss of all members, which would mislead a line search.
        self.only_member = self._positions[optimizer]
        try:
            optimizer.step(closure=closure)
        finally:
            self.only_member = None


def _reads_gradients(solver: Any, base: type) -> bool:
    overridden = (
        name in vars(solver) or getattr(type(solver), name) is not getattr(base, name)
        for name in _TRAINING_METHODS
    )
    listeners = [solver, *solver.trainer.callbacks]
    events = (hook_table.defines(each, name) for each in listeners for name in _GRADIENT_EVENTS)
    return any(overridden) or any(events)


def _may_change_members_between_batches(solver: Any) -> bool:
    callbacks = [c for c in solver.trainer.callbacks if not c.__module__.startswith("treadle.")]
    events = ("on_train_batch_start", "on_train_batch_end")
    return any(hook_table.defines(each, name) for each in (solver, *callbacks) for name in events)


def _followed_by(hook: Callable[..., Any] | None, action: Callable[[], None]) -> Callable[..., Any]:
    def both(*arguments: Any) -> Any:
        result = hook and hook(*arguments)
        action()
        return result

    return both


def _separate_optimizer_states(checkpoint: dict[str, Any], members: int) -> None:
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
def _materialise(members: Sequence[nn.Module], in_turn: InTurn, batch: Any) -> None:
    """Give lazy layers their shapes, which optimizers and stacks both need."""
    for position, member in enumerate(members):
        if any(map(nn.parameter.is_lazy, member.parameters())):
            modes = {layer: layer.training for layer in member.modules()}
            member.eval()
            in_turn.member(position, batch)
            for layer, mode in modes.items():
                layer.training = mode


@torch.no_grad()
def _clip_each_member(optimizer: Optimizer, limit: float, algorithm: str | None) -> None:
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
