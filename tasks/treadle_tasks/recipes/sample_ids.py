"""Knowing a sample again by its contents, in a batch of a user's own making."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from treadle_tasks.data import Array
from treadle_tasks.data.hashing import hash_bytes
from treadle_tasks.recipes.probing import as_array

NONE = np.empty(0, np.uint64)


def column_hashes(batch: Any) -> list[Array]:
    """For each part of a batch, a hash for each sample; none if the batch is not understood."""
    with suppress(Exception):  # A batch may be anything, and is no less valid for that.
        if hasattr(batch, "to_data_list"):  # PyTorch Geometric joins a batch's graphs into one.
            return [_hashes([list(graph.to_dict().values()) for graph in batch.to_data_list()])]
        columns = list(_columns(batch))
        # Labels come last, and have the samples first where sequences may have time first.
        size = len(columns[-1])
        columns = [
            one.swapaxes(0, 1) if len(one) != size and _shape(one)[1:2] == (size,) else one
            for one in columns
        ]
        return [_hashes(one) for one in columns if len(one) == size]
    return []


def place_of(values: Array, columns: list[Array]) -> int | None:
    """Which part of a batch holds these values, in whichever type."""
    wanted = _hashes(values)
    return next((at for at, one in enumerate(columns) if np.array_equal(one, wanted)), None)


def identities(columns: list[Array], but: int | None) -> Array:
    """One hash for each sample, from all parts but one."""
    total = np.zeros(len(columns[0]) if columns else 0, np.uint64)
    for at, hashes in enumerate(columns):
        if at != but or len(columns) == 1:
            total = total * np.uint64(31) + hashes
    return total


def _columns(value: Any, is_top: bool = True) -> Iterator[Any]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        for item in value.values():
            yield from _columns(item, False)
    elif isinstance(value, list | tuple) and value:
        # Inner tensors of one length may be parts. Otherwise there is an item for each sample.
        lengths = {_shape(item)[:1] for item in value}
        are_parts = len(lengths) == 1 and lengths != {()} and len(value) <= 4
        if isinstance(value[0], str) or not (is_top or are_parts):
            yield value
        else:
            for item in value:
                yield from _columns(item, False)
    elif _shape(value):
        yield as_array(value)


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _hashes(rows: Any) -> Array:
    return np.fromiter((hash_bytes(_bytes(row)) for row in rows), np.uint64)


def _bytes(row: Any) -> bytes:
    if isinstance(row, Mapping | list | tuple):
        return b"".join(map(_bytes, row.values() if isinstance(row, Mapping) else row))
    if not isinstance(row, Tensor | np.ndarray | np.generic | str | int | float):
        raise TypeError("Its text may hold its address, which differs from run to run.")
    array = as_array(row)
    if array.dtype.hasobject:
        return _bytes(array.tolist())
    if array.size == 1 and array.dtype.kind in "biuf":  # A label is the same as any type.
        array = array.astype(np.float64)
    return array.tobytes().rstrip(b"\0")  # Padding follows the longest sample of a batch.
