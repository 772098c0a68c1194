"""Whether a member's own code depends on, or changes, anything outside the member.

A stacked forward runs the member's Python once for all members, or only once per run. That is the
same as running it for each member at each step only if it has no side effects. The code is read
and not run, so a member that records its inputs never sees a trial batch.
"""

from __future__ import annotations

import dis
import enum
import functools
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from treadle.solver.stacking.likeness import settings_of
from treadle.solver.stacking.state import Unstackable

_TRUSTED_PACKAGES = frozenset(
    {"torch", "torch_geometric", "torchvision", "treadle", "einops"}
    | {"math", "operator", "_operator", "functools", "_functools", "itertools", "typing"}
)
_IMPURE_BUILTINS = frozenset(
    {"print", "open", "input", "id", "hash", "next", "exec", "eval", "globals", "__import__"}
)
_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, slice, range, enum.Enum)
# PyTorch and PyTorch Geometric call these; any other method is reached through them.
_ENTRY_POINTS = frozenset(
    {"forward", "__call__", "__getattr__", "__getitem__", "__iter__"}
    | {"message", "aggregate", "update", "edge_update", "message_and_aggregate"}
)

#: A namespace and a name in it, whose value a member's code reads.
Reading = tuple[Mapping[str, Any], str]


def require_pure(member: nn.Module) -> list[Reading]:
    """Raise `Unstackable`, or give the global and class constants that the member reads."""
    reader = _Reader(member)
    for layer in member.modules():
        for name, value in settings_of(layer).items():
            reader.read_setting(name, value)
    reader.read_methods()
    return reader.readings


def _is_trusted(name: str | None) -> bool:
    return (name or "").partition(".")[0] in _TRUSTED_PACKAGES


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    nested = (const for const in code.co_consts if isinstance(const, CodeType))
    return [*dis.get_instructions(code), *(i for const in nested for i in _instructions(const))]


class _Reader:
    def __init__(self, member: nn.Module) -> None:
        self.readings: list[Reading] = []
        self._classes = {
            cls
            for layer in member.modules()
            for cls in type(layer).__mro__
            if not _is_trusted(cls.__module__) and cls.__module__ not in ("builtins", "abc")
        }
        self._names = set(_ENTRY_POINTS)
        self._seen: set[int] = set()

    def read_setting(self, name: str, value: Any) -> None:
        """Data kept on a member is its own, but a function kept there may reach outside."""
        if isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                self.read_setting(name, item)
        elif isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            self._read_value(name, value.__func__)
        elif callable(value) and not isinstance(value, nn.Module):
            self._read_value(name, value)

    def read_methods(self) -> None:
        done: set[str] = set()
        while pending := self._names - done:
            done |= pending
            for namespace, name in self._class_attributes(pending):
                self._read_outside(namespace, name)

    def _class_attributes(self, names: set[str]) -> Iterator[Reading]:
        for cls in self._classes:
            yield from ((vars(cls), name) for name in names & vars(cls).keys())

    def _read_outside(self, namespace: Mapping[str, Any], name: str) -> None:
        self.readings.append((namespace, name))
        self._read_value(name, namespace[name])

    def _read_value(self, name: str, value: Any) -> None:
        if isinstance(value, (*_CONSTANTS, torch.dtype, torch.device)):
            return
        if isinstance(value, Tensor) and not value.requires_grad:
            return
        if isinstance(value, tuple | frozenset):
            inner = list(value)
        elif isinstance(value, staticmethod | classmethod):
            inner = [value.__func__]
        elif isinstance(value, property):
            inner = [value.fget]
        elif isinstance(value, functools.partial):
            inner = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, FunctionType) and not self._is_library_function(value):
            self._read_function(value)
            return
        elif self._is_library_object(value):
            return
        else:
            raise Unstackable(f"their code uses `{name}`, which may change between calls")
        for item in inner:
            self._read_value(name, item)

    @staticmethod
    def _is_library_function(function: FunctionType) -> bool:
        # PyTorch Geometric writes `propagate` for each layer into a module named after the layer.
        generated = function.__name__ in ("propagate", "edge_updater", "collect", "edge_collect")
        return _is_trusted(function.__module__) or (
            generated and "torch_geometric" in function.__globals__
        )

    def _is_library_object(self, value: Any) -> bool:
        if isinstance(value, ModuleType):
            return _is_trusted(value.__name__) or value.__name__ == "numpy"
        if isinstance(value, type) and value in self._classes:
            return True
        if isinstance(value, FunctionType):
            return True
        owner = getattr(value, "__objclass__", value)
        return (
            callable(value)
            and not isinstance(value, nn.Module)
            and _is_trusted(getattr(owner, "__module__", None))
        )

    def _read_function(self, function: FunctionType) -> None:
        if id(function) in self._seen:
            return
        self._seen.add(id(function))
        code = function.__code__
        for instruction in _instructions(code):
            action, name = instruction.opname, instruction.argval
            if (
                action in ("STORE_GLOBAL", "DELETE_GLOBAL")
                or (action == "STORE_DEREF" and name in code.co_freevars)
                or (action == "STORE_ATTR" and any(self._class_attributes({name})))
                or (action == "IMPORT_NAME" and not _is_trusted(name))
                or (action == "LOAD_GLOBAL" and name in _IMPURE_BUILTINS)
                or (action in ("LOAD_ATTR", "LOAD_METHOD") and name == "random")
            ):
                raise Unstackable(f"`{function.__qualname__}` uses `{name}`, a side effect")
            if action == "LOAD_GLOBAL" and name in function.__globals__:
                self._read_outside(function.__globals__, name)
            elif isinstance(name, str):
                self._names.add(name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._read_outside(_Cell(name, cell), name)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._read_value(f"a default of {function.__qualname__}", default)


class _Cell(Mapping[str, Any]):
    """A closure's variable, seen as a namespace."""

    def __init__(self, name: str, cell: Any) -> None:
        self._name = name
        self._cell = cell

    def __getitem__(self, name: str) -> Any:
        return self._cell.cell_contents

    def __iter__(self) -> Iterator[str]:
        return iter([self._name])

    def __len__(self) -> int:
        return 1
