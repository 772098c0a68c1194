"""Noticing, in microseconds, that a member's settings have changed."""

from __future__ import annotations

import copy
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from treadle.solver.stacking.likeness import empty_tables, settings_of
from treadle.solver.stacking.purity import Reading

_REGISTRIES = ("_parameters", "_buffers", "_non_persistent_buffers_set")


class Watch:
    """A shallow copy of every container that the members reach, to compare with the original."""

    def __init__(self, members: Sequence[nn.Module], readings: Sequence[Reading] = ()) -> None:
        self._live: list[Any] = []
        #: Most are empty tables of hooks, which are quicker to ask than to copy and compare.
        self._empty: list[Any] = []
        self._constants: list[Tensor] = []
        self._seen: set[int] = set()
        self._readings = list(readings)
        for value in (*members, *self._outside()):
            self._follow(value)
        self._copies = [copy.copy(container) for container in self._live]
        self._values = self._outside()
        self._versions = [tensor._version for tensor in self._constants]

    def _outside(self) -> list[Any]:
        return [namespace.get(name) for namespace, name in self._readings]

    def _follow(self, value: Any) -> None:
        if value is None or isinstance(value, (str, int, float)) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        inner: Any = ()
        if isinstance(value, nn.Module):
            self._live += [vars(value), value._parameters, value._buffers]
            self._empty += empty_tables(value)
            settings = settings_of(value).items()
            inner = [setting for name, setting in settings if name not in _REGISTRIES]
        elif isinstance(value, Tensor):
            self._constants += [] if value.is_inference() else [value]
        elif isinstance(value, dict | list | set | deque):
            self._live.append(value)
            inner = value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            inner = value
        elif not callable(value) and not hasattr(value, "__spec__"):
            inner = [getattr(value, "__dict__", None)]
        if isinstance(value, dict | list | tuple | deque):  # A subclass may have attributes too.
            self._follow(getattr(value, "__dict__", None) or None)
        for item in inner:
            self._follow(item)

    def changed(self) -> bool:
        try:
            # Comparing containers tries identity first, so unchanged tensors are never read.
            same = self._live == self._copies
        except (RuntimeError, ValueError):  # A tensor or array has been replaced.
            return True
        return (
            not same
            or any(self._empty)
            or not all(map(operator.is_, self._values, self._outside()))
            or self._versions != [tensor._version for tensor in self._constants]
        )
