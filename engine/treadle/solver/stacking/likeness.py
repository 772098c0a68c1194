"""Whether members differ in nothing but the values of their parameters and buffers."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.solver.stacking.state import Unstackable, state_of

_GLOBAL_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_PLAIN_VALUES = frozenset({type(None), bool, int, float, complex, str, bytes})
_BOOKKEEPING = frozenset(
    name
    for name in vars(nn.Module())
    if "state_dict" in name or name.endswith(("_with_kwargs", "_always_called"))
)
_TABLES = {name for name, value in vars(nn.Module()).items() if value in ({}, set())} - _BOOKKEEPING


def settings_of(layer: nn.Module) -> dict[str, Any]:
    """The attributes of `layer` that can bear on its result, less torch's tables while empty."""
    settings = {
        name: value
        for name, value in vars(layer).items()
        if name not in _BOOKKEEPING and (name not in _TABLES or value)
    }
    # PyTorch Geometric caches what it has read of the layer's class in this object.
    if type(settings.get("inspector")).__module__.startswith("torch_geometric"):
        del settings["inspector"]
    return settings


def empty_tables(layer: nn.Module) -> list[Any]:
    """What `settings_of` leaves out until something, such as a hook, is entered in it."""
    return [table for table in map(vars(layer).get, _TABLES) if not table]


def require_alike(members: Sequence[nn.Module]) -> None:
    first = members[0]
    _require_ordinary(first)
    states = [state_of(member) for member in members]
    owned = [id(tensor) for state in states for tensor in state]
    if len(set(owned)) < len(owned):
        raise Unstackable("the members share a parameter or a buffer")
    for position, (member, state) in enumerate(zip(members, states, strict=True)):
        for tensor in state:
            if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
                raise Unstackable(f"a parameter of member {position} has a gradient hook")
            # Neither copies nor stacks have these. Private ones are marks left by libraries.
            if names := [name for name in vars(tensor) if not name.startswith("_")]:
                raise Unstackable(f"a tensor of member {position} has the attribute `{names[0]}`")
        if position and (where := difference(first, member)):
            raise Unstackable(f"members 0 and {position} differ in {where}")


def _require_ordinary(member: nn.Module) -> None:
    if any(getattr(nn.modules.module, f"_global_{hooks}") for hooks in _GLOBAL_HOOKS):
        raise Unstackable("a hook is registered for all modules")
    if not any(True for _ in member.parameters()):
        raise Unstackable("the members have no parameters")
    for tensor in state_of(member):
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            raise Unstackable(f"the members hold a {type(tensor).__name__} or a sparse tensor")
    for path, layer in member.named_modules():
        name = f"`{path}`" if path else "the members' class"
        if any(key.endswith("_hooks") and value for key, value in settings_of(layer).items()):
            raise Unstackable(f"{name} has a hook, which must see each member's own tensors")
        if isinstance(layer, nn.SyncBatchNorm):
            raise Unstackable(f"{name} communicates with other ranks")
        if isinstance(layer, nn.RNNBase | torch.jit.ScriptModule):
            raise Unstackable(f"{name} is a {type(layer).__name__}, which has no stacked form")
        # Under vmap these options apply to the first member's table only, without an error.
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (
            layer.sparse
            or layer.scale_grad_by_freq
            or (layer.padding_idx, layer.max_norm) != (None, None)
        ):
            raise Unstackable(f"{name} treats some rows of its table specially")


def difference(first: nn.Module, second: nn.Module) -> str | None:
    """Where two members differ, apart from the values of their parameters and buffers."""
    path = _Comparison(first, second).compare(first, second)
    if path is None:
        return None
    steps = [str(step) for step in path if step not in ("_modules", "_parameters", "_buffers")]
    return f"`{'.'.join(steps)}`" if steps else "their class or layers"


class _Comparison:
    """Walks two object graphs side by side. What it cannot show to be equal counts as different."""

    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        self._slots = [
            {id(tensor): number for number, tensor in enumerate(state_of(member))}
            for member in (first, second)
        ]
        self._visited: dict[tuple[int, int], tuple[Any, Any]] = {}

    def compare(self, a: Any, b: Any) -> tuple[Any, ...] | None:
        """The path to the first difference, or None."""
        if a is b and not isinstance(a, Tensor | nn.Module):
            return None
        if type(a) is not type(b):
            return ()
        if type(a) in _PLAIN_VALUES:
            return None if a == b else ()
        if isinstance(a, Tensor):
            return None if self._same_tensor(a, b) else ()
        if isinstance(a, np.ndarray):
            return None if a.dtype == b.dtype and np.array_equal(a, b) else ()
        if type(a) in (dict, set) and not a and not b:
            return None
        if (id(a), id(b)) in self._visited:
            return None
        self._visited[id(a), id(b)] = a, b  # Held, so that the ids are not reused.
        left, right = _parts(a), _parts(b)
        if left is None or right is None:
            return None if (a == b) is True else ()
        # The order of layers and dictionary keys matters; that of attributes does not.
        if list(left) != list(right) and (isinstance(a, Mapping) or left.keys() != right.keys()):
            return tuple(key for key in {**left, **right} if (key in left) != (key in right))[:1]
        for key, value in left.items():
            if (path := self.compare(value, right[key])) is not None:
                return (key, *path)
        return None

    def _same_tensor(self, a: Tensor, b: Tensor) -> bool:
        slot = self._slots[0].get(id(a))
        if slot != self._slots[1].get(id(b)) or _kind(a) != _kind(b):
            return False
        return slot is not None or (not a.requires_grad and (a is b or torch.equal(a, b)))


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad, tensor.layout


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """What `value` consists of, or None if only `==` can tell."""
    if isinstance(value, nn.Module):
        return settings_of(value)
    if isinstance(value, Mapping):
        return {**value, **_attributes(value)}
    if isinstance(value, list | tuple | deque):
        return {**dict(enumerate(value)), **_attributes(value)}
    if isinstance(value, MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, FunctionType):
        return {
            "code": (value.__code__, id(value.__globals__)),
            "defaults": (value.__defaults__, value.__kwdefaults__),
            "closure": [cell.cell_contents for cell in value.__closure__ or ()],
            **_attributes(value),
        }
    # An object with slots, or of a class written in C, may hold more than its dictionary shows.
    bases = type(value).__mro__[:-1]
    if bases and all(_is_plain_class(base) for base in bases) and hasattr(value, "__dict__"):
        return dict(vars(value))
    return None


def _attributes(value: Any) -> dict[Any, Any]:
    """What a function, or an instance of a container's subclass, holds besides."""
    return {"__dict__": vars(value)} if getattr(value, "__dict__", None) else {}


def _is_plain_class(cls: type) -> bool:
    immutable_type = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, set on classes written in C
    return not cls.__flags__ & immutable_type and not vars(cls).get("__slots__")
