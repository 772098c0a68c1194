"""Calling a user's own Module on a few samples, without knowing what a batch means."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle import Module, hook_table
from treadle.containers import map_tensors
from treadle_tasks.data import Array

CALLS = ("forward", "predict_step", "validation_step")


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """What is inside nested lists and dicts, by path. A list of texts or numbers is one leaf."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{name}.{key}")
    elif isinstance(value, list | tuple) and not _is_column(value):
        for at, item in enumerate(value):
            yield from leaves(item, f"{name}.{at}")
    else:
        yield name, value


def columns(batch: Any) -> list[Any]:
    """The leaves that have a first axis."""
    return [one for _, one in leaves(batch) if _is_column(one) or getattr(one, "ndim", 0) > 0]


def first_samples(batch: Any, count: int) -> Any:
    """A plain copy of a batch's start, or of all of it if its parts differ in length."""
    is_regular = len(set(map(len, columns(batch)))) == 1

    def cut(value: Any) -> Any:
        if isinstance(value, Tensor):
            return (value[:count] if is_regular and value.ndim else value).detach().cpu().clone()
        if _is_column(value):
            return list(value[:count] if is_regular else value)
        if isinstance(value, Mapping):
            return {key: cut(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [cut(item) for item in value]
        if isinstance(value, str | int | float | None):
            return value
        raise TypeError(f"a {type(value).__name__} cannot be stored")

    return cut(batch)


def example_of(module: Module) -> tuple[Any, ...]:
    """`example_input_array`, as the arguments of `forward`."""
    given = getattr(module, "example_input_array", None)
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def arguments(module: Module, batch: Any) -> tuple[Tensor, ...]:
    """A batch's first tensors, as many as `forward` is likely to take."""
    found = [one for one in columns(batch) if isinstance(one, Tensor)]
    return tuple(one.clone() for one in found[: len(example_of(module))])


def call(module: Module, name: str, batch: Any) -> dict[str, Tensor]:
    """The numbers that one of `CALLS` returns or logs, by names that start with its own."""
    logged: dict[str, Any] = {}
    batch = map_tensors(batch, Tensor.clone)  # Steps may change their batch in place.
    steps: dict[str, Callable[[], Any]] = {
        "forward": lambda: module(*arguments(module, batch)),
        "predict_step": lambda: hook_table.call(module, name, batch, 0),
        "validation_step": lambda: [hook_table.call(module, name, batch, 0), logged],
    }
    vars(module)["log"] = lambda name, value, *_, **__: logged.update({name: value})
    try:
        return numbers(steps[name](), name)
    finally:
        del vars(module)["log"]


def numbers(result: Any, name: str) -> dict[str, Tensor]:
    """The tensors and arrays in a result."""
    return {
        path: torch.as_tensor(one).detach().clone()
        for path, one in leaves(result, name)
        if isinstance(one, Tensor) or (isinstance(one, np.ndarray) and one.dtype.kind in "biuf")
    }


def as_array(value: Any) -> Array:
    """A tensor, array or list as an array of its own, with at least one axis."""
    if isinstance(value, Tensor):
        value = value.detach().to("cpu", torch.float32 if value.dtype == torch.bfloat16 else None)
        value = value.to_dense().numpy()
    return np.array(value, ndmin=1)


def _is_column(value: Any) -> bool:
    is_sequence = isinstance(value, list | tuple) and len(value) > 0
    return is_sequence and all(isinstance(item, str | int | float) for item in value)
