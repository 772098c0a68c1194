"""Walking nested containers while keeping their types."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

_SCALARS = {type(None), bool, int, float, str}


def map_leaves(value: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """A copy of `value` with `change` applied to each leaf; other objects pass through."""
    if is_leaf(value):
        return change(value)
    if type(value) in _SCALARS:
        return value
    if isinstance(value, list | tuple):
        items = [map_leaves(item, is_leaf, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        changed = {key: map_leaves(item, is_leaf, change) for key, item in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return changed
        mapping = copy.copy(value)
        for key, item in changed.items():  # Some mappings forbid `update`.
            mapping[key] = item
        return mapping
    if isinstance(value, deque):
        return deque((map_leaves(item, is_leaf, change) for item in value), value.maxlen)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                item = map_leaves(getattr(value, field.name), is_leaf, change)
                object.__setattr__(instance, field.name, item)  # It may be frozen.
        return instance
    return value


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of `value` with `change` applied to each tensor."""
    return map_leaves(value, lambda item: isinstance(item, Tensor), change)
