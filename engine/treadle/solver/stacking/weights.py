"""The members' parameters and buffers, stacked along a leading axis."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from treadle.errors import ConfigurationError
from treadle.solver.stacking.state import Slots, state_of

_REMEDY = "Give the solver stack=False to do this."


class Stacks:
    """While this is held, the members' tensors are views of the stacks, and so always up to date.

    If `joint`, the stacks of parameters are what one optimizer trains. Otherwise each member has
    its own optimizer and keeps its parameters, which are stacked anew for each forward.
    """

    def __init__(self, members: Sequence[nn.Module], joint: bool) -> None:
        self.joint = joint
        states = [state_of(member) for member in members]
        self._slots = [Slots(member, state) for member, state in zip(members, states, strict=True)]
        self._own = [list(tensors) for tensors in zip(*states, strict=True)]
        self._parameter_count = len(list(members[0].parameters()))
        self._first_linked = 0 if joint else self._parameter_count
        self._stacks: list[Tensor] = []
        for own in self._own[self._first_linked :]:
            stack = torch.stack([tensor.detach() for tensor in own]).contiguous()
            is_parameter = isinstance(own[0], nn.Parameter)
            self._stacks.append(
                nn.Parameter(stack, own[0].requires_grad) if is_parameter else stack
            )
        self._linked = [tensor for own in self._own[self._first_linked :] for tensor in own]
        self._link()

    @property
    def parameters(self) -> list[Tensor]:
        return self._stacks[: self._parameter_count - self._first_linked]

    def _link(self) -> None:
        for stack, own in zip(self._stacks, self._own[self._first_linked :], strict=True):
            for tensor, view in zip(own, stack.detach(), strict=True):
                if tensor.data_ptr() != view.data_ptr():
                    view.copy_(tensor.detach())
                    tensor.data = view
        self._links = self._current_links()

    def _current_links(self) -> tuple[list[int], list[bool]]:
        linked = self._linked
        return list(map(Tensor.data_ptr, linked)), [tensor.requires_grad for tensor in linked]

    def follow_members(self, replaced: bool) -> None:
        """Take up new `.data` or `requires_grad` on the members.

        `replaced` says that their attributes have changed too, so a tensor may be a new object.
        """
        if replaced:
            self._adopt_replacements()
        elif self._current_links() == self._links:
            return
        for stack, own in zip(self._stacks, self._own[self._first_linked :], strict=True):
            wanted = {tensor.requires_grad for tensor in own}
            if len(wanted) > 1:
                raise ConfigurationError(
                    f"A parameter was frozen in only some of the stacked members. {_REMEDY}"
                )
            stack.requires_grad_(wanted.pop())
        self._link()

    def _adopt_replacements(self) -> None:
        for position, slots in enumerate(self._slots):
            for registry, name, number in slots.places:
                old, new = self._own[number][position], registry.get(name)
                if new is old:
                    continue
                if number < self._parameter_count or new is None or new.shape != old.shape:
                    raise ConfigurationError(
                        f"`{name}` of member {position} was replaced while the members were "
                        f"stacked. Change it in place. Or: {_REMEDY}"
                    )
                self._own[number][position] = new
        self._linked = [tensor for own in self._own[self._first_linked :] for tensor in own]

    def tensors(self) -> list[Tensor]:
        """One stack per slot, through which gradients reach what the optimizers train."""
        if self.joint:
            return self._stacks
        return [torch.stack(own) for own in self._own[: self._first_linked]] + self._stacks

    def member_tensors(self) -> list[list[Tensor]]:
        """For joint stacks: what each member is to be called with, to train its slice of them."""
        # Buffers stay the members' own objects: autograd forbids updating the views of `unbind`.
        slots = [stack.unbind() for stack in self.parameters] + self._own[self._parameter_count :]
        return [list(tensors) for tensors in zip(*slots, strict=True)]

    def call_member(self, position: int, tensors: Sequence[Tensor], batch: object) -> object:
        return self._slots[position].call(tensors, batch)

    def release(self) -> None:
        """Give each tensor its own memory again: saving a view would write the whole stack."""
        with torch.inference_mode(False):
            for tensor in self._linked:
                tensor.data = tensor.detach().clone()
