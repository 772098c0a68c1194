"""Running the members on a batch: as one model where that is proven and faster, else in turn."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import ConfigurationError
from treadle.solver.graphs import is_graph
from treadle.solver.stacking.likeness import require_alike
from treadle.solver.stacking.products import faster_products
from treadle.solver.stacking.proof import Example, StackedForward, prove, rows_of, summary
from treadle.solver.stacking.purity import require_pure
from treadle.solver.stacking.state import Unstackable
from treadle.solver.stacking.watch import Watch
from treadle.solver.stacking.weights import Stacks
from treadle.solver.variables import Variables

# On a CPU, stacking saves Python's time per member, but its larger tensors leave the cache sooner,
# and the largest are mapped afresh at each step. Up to these numbers of values it still wins.
_LARGEST_ACTIVATION = 1 << 16
_LARGEST_STACK = 1 << 22
# Below this many multiplications in a forward pass, waking other threads costs more than it saves.
_LARGEST_FOR_ONE_THREAD = 1 << 22


class InTurn:
    """Calls each member as it is. Inputs are plain, and outputs have the members on axis 0."""

    def __init__(self, members: Sequence[nn.Module], variables: Variables) -> None:
        self._members = list(members)
        self._variables = variables
        dtypes = (p.dtype for p in members[0].parameters() if p.is_floating_point())
        self._double = next(dtypes, None) == torch.float64

    def widened(self, batch: Any) -> Any:
        """`batch` in double precision, if that is what the members are in."""
        if not self._double:
            return batch
        return copy.copy(batch).apply(_as_double) if is_graph(batch) else _as_double(batch)

    def __call__(self, batch: Any) -> Tensor:
        return _joined([self.member(position, batch) for position in range(len(self._members))])

    def member(self, position: int, batch: Any) -> Tensor:
        try:
            output = self._members[position](self._own_copy(batch))
        except RuntimeError as error:
            if not self._double and "double" in str(error).lower():
                error.add_note(
                    'The data is float64. Convert it with .float(), or use precision="64".'
                )
            raise
        return self._checked(output, position)

    def refresh(self) -> None:
        """Take up whatever has been changed on the members since the last call of this."""

    def release(self) -> None:
        """Leave the members independent of this object."""

    def _own_copy(self, batch: Any) -> Any:
        # A member may change its input in place, which neither the next nor the data must see.
        can_copy = isinstance(batch, Tensor) or is_graph(batch)
        return self._variables.relabel(self.widened(batch).clone()) if can_copy else batch

    def _checked(self, output: Any, position: int) -> Tensor:
        if not isinstance(output, Tensor):
            raise ConfigurationError(
                f"Member {position} returned a {type(output).__name__}: a member must return one "
                "tensor. After to_dense_batch, return its first result."
            )
        plain: Tensor = self._variables.plain_output(output, f"the output of member {position}")
        return plain


def _as_double(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def _joined(outputs: list[Tensor]) -> Tensor:
    for position, output in enumerate(outputs):
        if output.shape != outputs[0].shape:
            raise ConfigurationError(
                f"Member {position} gives the shape {tuple(output.shape)} but member 0 gives "
                f"{tuple(outputs[0].shape)}. All members must give the same."
            )
    return torch.stack(outputs)


@dataclass
class _Plan:
    """How to run in one mode, training or evaluation."""

    forward: StackedForward | None = None
    watch: Watch | None = None
    most_rows: float = 0


class Stacked(InTurn):
    """Raises `Unstackable` unless the members, as they are now, can be run as one.

    `joint` is as for `Stacks`. With `always`, members are stacked whatever their size and their
    batches'. A `compiled` step is stacked for any batch, so that it stays one short graph.
    In eval mode they run in turn until `stacks_evaluation()`, which spares a short fit that proof.
    """

    def __init__(
        self,
        members: Sequence[nn.Module],
        variables: Variables,
        example: Example,
        say: Callable[[str], None],
        *,
        joint: bool,
        always: bool,
        compiled: bool,
        stacks_evaluation: Callable[[], bool],
    ) -> None:
        super().__init__(members, variables)
        self._example = example
        self._say = say
        self._stacks_evaluation = stacks_evaluation
        self._always = always or compiled
        sizes = [parameter.numel() for parameter in members[0].parameters()]
        self._weight_count = sum(sizes)
        if not always and max(sizes, default=0) * len(members) > _LARGEST_STACK:
            raise Unstackable("for layers this large that is faster")
        self._plans = {members[0].training: self._prove()}
        self.stacks = Stacks(members, joint)
        self._announced: set[bool] = set()
        if self._always:
            self._announce(self._plans[members[0].training], stacked=True)

    def _prove(self) -> _Plan:
        try:
            require_alike(self._members)
            watch = Watch(self._members, require_pure(self._members[0]))
            forward = prove(self._members, self._example)
            if watch.changed():
                raise Unstackable("their forward changes something outside them")
        except Unstackable:
            raise
        except Exception as error:  # Members can hold anything. What is not proven runs in turn.
            raise Unstackable(f"examining them failed: {summary(error)}") from None
        largest = min(_LARGEST_ACTIVATION, _LARGEST_STACK // len(self._members))
        if forward.is_lean_on_edges:
            largest = min(16 * _LARGEST_ACTIVATION, 2 * _LARGEST_STACK // len(self._members))
        elif is_graph(self._example.batch):  # The work on the edges is done once for all members.
            largest *= 4
        most_rows = float("inf") if self._always else largest / max(1.0, forward.width)
        return _Plan(forward, watch, most_rows)

    def suits_one_thread(self, batch_size: int) -> bool:
        """Whether a step on `batch_size` samples is too small to gain from more threads."""
        example = self._example.batch
        width = max(plan.forward.width if plan.forward else 0 for plan in self._plans.values())
        rows = batch_size * rows_of(example) / getattr(example, "num_graphs", rows_of(example))
        # A convolution uses each weight many times, which shows in the width of its output.
        work = len(self._members) * rows * max(self._weight_count, 16 * width)
        return work <= _LARGEST_FOR_ONE_THREAD

    def refresh(self) -> None:
        mode = self._members[0].training
        plan = self._plans.get(mode)
        changed = plan is None or (plan.watch is not None and plan.watch.changed())
        self.stacks.follow_members(replaced=changed or (plan is not None and plan.watch is None))
        if changed and (plan is not None or self._is_worth_proving(mode)):
            try:
                self._plans[mode] = self._prove()
            except Unstackable as reason:
                self._give_up(mode, str(reason))

    def _is_worth_proving(self, mode: bool) -> bool:
        return mode or self._stacks_evaluation()

    def _give_up(self, mode: bool, reason: str) -> None:
        self._plans[mode] = _Plan()
        stage = "training" if mode else "evaluation"
        self._say(f"From now on the members run in turn for {stage}, because {reason}.")

    def _announce(self, plan: _Plan, stacked: bool) -> None:
        assert plan.forward is not None
        self._announced.add(stacked)
        count = len(self._members)
        if stacked:
            optimizers = "one optimizer" if self.stacks.joint else "an optimizer each"
            self._say(f"The {count} members run stacked ({plan.forward.method}, {optimizers}).")
        else:
            self._say(f"The {count} members run in turn, which is faster for batches this large.")

    def __call__(self, batch: Any) -> Tensor:
        mode = self._members[0].training
        compiling = torch.compiler.is_compiling()
        if not compiling and mode not in self._plans and self._is_worth_proving(mode):
            self.refresh()
        plan = self._plans.get(mode)
        if plan is None or plan.forward is None or not self._is_like_the_example(batch):
            return self._in_turn(batch)
        batch = self.widened(batch)
        if compiling:
            return plan.forward.run(self.stacks.tensors(), batch)
        stacked = rows_of(batch) <= plan.most_rows
        if mode and stacked not in self._announced:
            self._announce(plan, stacked)
        if not stacked:
            with faster_products():
                return self._in_turn(batch)
        try:
            return plan.forward.run(self.stacks.tensors(), batch)
        except Exception as error:
            reason = f"stacking failed on a later batch: {summary(error)}"
        # If the batch itself is at fault, this raises the error that a member alone would.
        outputs = self._in_turn(batch)
        self._give_up(mode, reason)
        return outputs

    def _is_like_the_example(self, batch: Any) -> bool:
        example = self._example.batch
        if isinstance(example, Tensor):
            return isinstance(batch, Tensor) and batch.ndim == example.ndim
        return is_graph(batch)

    def _in_turn(self, batch: Any) -> Tensor:
        if not self.stacks.joint:
            return super().__call__(batch)
        each = enumerate(self.stacks.member_tensors())
        return _joined([self._on_slices(position, tensors, batch) for position, tensors in each])

    def member(self, position: int, batch: Any) -> Tensor:
        if not self.stacks.joint:
            return super().member(position, batch)
        return self._on_slices(position, self.stacks.member_tensors()[position], batch)

    def _own_copy(self, batch: Any) -> Any:
        plan = self._plans.get(self._members[0].training)
        if plan is None or plan.forward is None:
            return super()._own_copy(batch)
        # These members are known to leave their input's values alone.
        batch = self.widened(batch)
        return self._variables.relabel(copy.copy(batch) if is_graph(batch) else batch)

    def _on_slices(self, position: int, tensors: Sequence[Tensor], batch: Any) -> Tensor:
        output = self.stacks.call_member(position, tensors, self._own_copy(batch))
        return self._checked(output, position)

    def release(self) -> None:
        self.stacks.release()
