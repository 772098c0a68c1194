"""Choosing the source for what a user gave as a loader."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from treadle.containers import map_leaves
from treadle.data.indexed import LoaderSource, TensorSource
from treadle.data.order import SampleOrder
from treadle.data.source import BatchSource
from treadle.data.streams import Combined, ReadyBatches, Stream
from treadle.data.workers import seed_each_pass, with_patient_workers
from treadle.errors import ConfigurationError


def as_source(
    loader: Any,
    *,
    shuffle: bool = True,
    whole_batches: bool = False,
    is_shared: Callable[[Any], bool] = lambda batches: False,
) -> BatchSource:
    """The fastest source that gives the loader's own batches."""
    if isinstance(loader, BatchSource):
        return loader
    if isinstance(loader, DataLoader):
        own_iteration = type(loader).__iter__ is not DataLoader.__iter__
        if own_iteration:
            return Stream(loader)
        if isinstance(loader.dataset, IterableDataset):
            loader = with_patient_workers(loader)
            return Stream(loader, seed_each_pass(loader))
        order = SampleOrder(loader, shuffle=shuffle, whole_batches=whole_batches)
        return (TensorSource if TensorSource.serves(loader) else LoaderSource)(loader, order)
    if type(loader) in (list, tuple, range):
        return ReadyBatches(loader, shared=is_shared(loader))
    iterable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    if not iterable or isinstance(loader, str | Mapping):
        raise ConfigurationError(
            f"A {type(loader).__name__} is not a loader. Give a DataLoader, or another iterable "
            "of batches."
        )
    return Stream(loader)


def as_training_source(loader: Any, *, shuffle: bool) -> BatchSource:
    """As `as_source`; a list or dict of loaders gives batches of that same form."""
    parts: list[Any] = []
    if isinstance(loader, Mapping):
        loader = {name: _sources_in(part, shuffle) for name, part in loader.items()}
        return Combined(loader)
    if isinstance(loader, list | tuple):
        map_leaves(loader[:1], _is_indexed_loader, parts.append)
    if parts:
        return Combined([_sources_in(part, shuffle) for part in loader])
    return as_source(loader, shuffle=shuffle)


def split_loaders(given: Any) -> list[Any]:
    """The evaluation loaders in `given`: a list holds either loaders or one loader's batches."""
    if isinstance(given, Mapping):
        return list(given.values())
    if not isinstance(given, list | tuple) or not given:
        return [given]
    several = any(map(_is_loader, given)) or all(map(_is_list_of_batches, given))
    return list(given) if several else [given]


def _sources_in(part: Any, shuffle: bool) -> Any:
    found: list[Any] = []
    map_leaves(part, _is_indexed_loader, found.append)
    if not found:
        return as_source(part, shuffle=shuffle)
    return map_leaves(part, _is_indexed_loader, lambda one: as_source(one, shuffle=shuffle))


def _is_indexed_loader(value: Any) -> bool:
    return isinstance(value, DataLoader | BatchSource)


def _is_loader(value: Any) -> bool:
    if _is_indexed_loader(value):
        return True
    batch_like = isinstance(value, Tensor | np.ndarray | Mapping | list | tuple | str | bytes)
    if batch_like or hasattr(value, "to") or dataclasses.is_dataclass(value):
        return False
    return isinstance(value, Iterable)


def _is_list_of_batches(value: Any) -> bool:
    """A batch such as `[x, y]` holds tensors directly; a list of such batches does not."""
    return type(value) is list and all(isinstance(item, tuple | list | Mapping) for item in value)
