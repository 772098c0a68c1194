"""Turning state into data that `torch.load(weights_only=True)` reads, and back.

A value of another type is stored in a plain form, with a note of its path and kind. Reviving one
never imports a module or runs code that the file names, but for stock `torch.nn` layers.
"""

import contextlib
import dataclasses
import datetime
import enum
import inspect
import os
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.containers import map_leaves
from treadle.errors import CheckpointError

KeyPath = tuple[Any, ...]
Note = tuple[KeyPath, str, Any]

_PLAIN = {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size}
_FACTORIES = {"list": list, "int": int, "float": float, "dict": dict, "set": set}
_STOCK = {"torch": torch, "nn": nn, "functional": nn.functional, "optim": torch.optim}


@dataclasses.dataclass(frozen=True)
class Omitted:
    """Stands for a value that has no plain form."""

    description: str

    @staticmethod
    def paths_in(values: Mapping[str, Any]) -> list[str]:
        """The keys whose values are, or hold, an omitted value."""
        found = []
        for key, value in values.items():
            omitted: list[Omitted] = []
            map_leaves(value, lambda item: isinstance(item, Omitted), omitted.append)
            found += [f"{key}"] if omitted else []
        return found


class Flattener:
    """Makes a plain copy that shares nothing with the original."""

    def __init__(
        self,
        copy_tensor: Callable[[KeyPath, Tensor], Tensor],
        may_omit: Callable[[KeyPath], bool] = lambda path: False,
    ) -> None:
        self._copy_tensor, self._may_omit = copy_tensor, may_omit
        self.notes: list[Note] = []

    def flatten(self, value: Any, path: KeyPath = ()) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            return self._copy_tensor(path, value)
        if type(value) in (list, tuple):
            return type(value)([self.flatten(v, (*path, i)) for i, v in enumerate(value)])
        if type(value) in (dict, OrderedDict, Counter):
            return self._mapping(value, path)
        kind, detail, simpler = self._simplify(value, path)
        flat = self.flatten(simpler, path)
        if kind:
            self.notes.append((path, kind, detail))  # After its parts, which are revived first.
        return flat

    def _mapping(self, value: dict[Any, Any], path: KeyPath) -> dict[Any, Any]:
        flat = type(value)()
        for key, item in value.items():
            if type(key) not in _PLAIN:
                key = Flattener(self._copy_tensor).flatten(key, path)
            flat[key] = item if type(item) in _PLAIN else self.flatten(item, (*path, key))
        if hasattr(value, "_metadata"):  # Layers' format versions, on a state dict.
            flat._metadata = dict(value._metadata)  # type: ignore[attr-defined]
        return flat

    def _simplify(self, value: Any, path: KeyPath) -> tuple[str, Any, Any]:
        """The kind of `value`, what reviving it needs, and a form that is a step plainer."""
        if isinstance(value, enum.Enum):
            return "enum", _address(type(value)), value.value
        if isinstance(value, np.generic):
            return "", None, value.item()
        if isinstance(value, np.ndarray):
            numeric = value.dtype.kind in "biufc" and value.dtype.isnative
            return (
                "array",
                value.dtype.str,
                torch.tensor(value.copy()) if numeric else value.tolist(),
            )
        if isinstance(value, os.PathLike):
            return "path", None, os.fspath(value)
        if isinstance(value, bytes):
            return "bytes", None, value.hex()
        if isinstance(value, range):
            return "range", None, (value.start, value.stop, value.step)
        if isinstance(value, set | frozenset):
            return "set", isinstance(value, frozenset), sorted(value, key=repr)
        if isinstance(value, deque):
            return "deque", value.maxlen, list(value)
        if isinstance(value, datetime.timedelta):
            return "timedelta", None, value.total_seconds()
        if isinstance(value, datetime.date):
            return "date", isinstance(value, datetime.datetime), value.isoformat()
        if isinstance(value, Namespace):
            return "namespace", None, vars(value)
        if isinstance(value, Omitted):
            return "omitted", None, value.description
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "namedtuple", _address(type(value)), tuple(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return "dataclass", _address(type(value)), fields
        if isinstance(value, defaultdict) and value.default_factory in _FACTORIES.values():
            return "defaultdict", value.default_factory.__name__, dict(value)  # type: ignore[union-attr]
        if isinstance(value, Mapping):
            return "", None, dict(value)
        bases: tuple[Any, ...] = (int, float, str, list, tuple)
        for base in bases:
            if isinstance(value, base):
                return "", None, base(value)
        if (name := _stock_name(value)) is not None:
            return "stock", None, name
        if (arguments := _layer_arguments(value)) is not None:
            return "layer", type(value).__name__, arguments
        if self._may_omit(path):
            return "omitted", None, f"<{getattr(value, '__name__', type(value).__name__)}>"
        raise CheckpointError(
            f"A checkpoint cannot hold the {type(value).__name__} at "
            f"{''.join(f'[{key!r}]' for key in path)}: it stores plain data only. "
            "Save tensors, numbers, strings and containers of them."
        )


def revive(flat: dict[str, Any], notes: list[Note]) -> dict[str, Any]:
    """Give noted values their types back. Notes whose values were removed are passed over."""
    for path, kind, detail in notes:
        with contextlib.suppress(LookupError):
            flat = _replaced(flat, tuple(path), kind, detail)
    return flat


def _replaced(container: Any, path: KeyPath, kind: str, detail: Any) -> Any:
    if not path:
        return _REVIVERS[kind](container, detail)
    key, item = path[0], _replaced(container[path[0]], path[1:], kind, detail)
    if isinstance(container, tuple):
        return (*container[:key], item, *container[key + 1 :])
    container[key] = item
    return container


def _address(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


def _known_class(address: tuple[str, str]) -> Any:
    """A class of a module that is already imported; else `object`."""
    found: Any = sys.modules.get(address[0])
    for name in address[1].split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found if isinstance(found, type) else object


def _stock_name(value: Any) -> str | None:
    """The name of a class or function that torch offers, such as `nn.ReLU`."""
    name = getattr(value, "__name__", "")
    homes = (home for home, module in _STOCK.items() if vars(module).get(name) is value)
    return next((f"{home}.{name}" for home in homes), None) if _may_be_named(value) else None


def _may_be_named(value: Any) -> bool:
    if isinstance(value, type):
        return issubclass(value, nn.Module | torch.optim.Optimizer)
    name = getattr(value, "__name__", "")
    return callable(value) and not name.startswith("_") and hasattr(nn.functional, name)


def _is_stock_layer(cls: Any) -> bool:
    homes = ("torch.nn.modules.loss", "torch.nn.modules.activation", "torch.nn.modules.dropout")
    return cls is nn.Identity or (isinstance(cls, type) and cls.__module__ in homes)


def _layer_arguments(value: Any) -> dict[str, Any] | None:
    """The constructor's arguments for a stock loss or activation that has learnt nothing."""
    if not _is_stock_layer(type(value)) or next(value.parameters(), None) is not None:
        return None
    names = [name for name in inspect.signature(type(value)).parameters if hasattr(value, name)]
    return {name: getattr(value, name) for name in names}


def _revive_stock(name: str, _: Any) -> Any:
    home, attribute = name.split(".")
    found = vars(_STOCK[home])[attribute]
    return found if _may_be_named(found) else Omitted(name)


def _revive_layer(arguments: dict[str, Any], name: str) -> Any:
    cls = vars(nn)[name]
    return cls(**arguments) if _is_stock_layer(cls) else Omitted(name)


def _revive_enum(value: Any, address: tuple[str, str]) -> Any:
    cls = _known_class(address)
    return cls(value) if issubclass(cls, enum.Enum) else value


def _revive_namedtuple(items: tuple[Any, ...], address: tuple[str, str]) -> Any:
    cls = _known_class(address)
    return tuple.__new__(cls, items) if issubclass(cls, tuple) else items


def _revive_dataclass(fields: dict[str, Any], address: tuple[str, str]) -> Any:
    cls = _known_class(address)
    if not dataclasses.is_dataclass(cls):
        return Namespace(**fields)
    instance = object.__new__(cls)  # type: ignore[arg-type]
    for field in dataclasses.fields(cls):
        object.__setattr__(instance, field.name, fields.get(field.name, field.default))
    return instance


_REVIVERS: dict[str, Callable[[Any, Any], Any]] = {
    "array": lambda v, dtype: v.numpy() if isinstance(v, Tensor) else np.array(v, dtype=dtype),
    "bytes": lambda text, _: bytes.fromhex(text),
    "dataclass": _revive_dataclass,
    "date": lambda text, timed: (datetime.datetime if timed else datetime.date).fromisoformat(text),
    "defaultdict": lambda items, factory: defaultdict(_FACTORIES[factory], items),
    "deque": deque,
    "enum": _revive_enum,
    "layer": _revive_layer,
    "namedtuple": _revive_namedtuple,
    "namespace": lambda items, _: Namespace(**items),
    "omitted": lambda description, _: Omitted(description),
    "path": lambda text, _: Path(text),
    "range": lambda bounds, _: range(*bounds),
    "set": lambda items, frozen: frozenset(items) if frozen else set(items),
    "stock": _revive_stock,
    "timedelta": lambda seconds, _: datetime.timedelta(seconds=seconds),
}
