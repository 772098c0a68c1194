"""The number of samples in a batch, which is its weight in means and gradients."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor


def batch_length(batch: Any) -> int | None:
    """The first axis of the batch's first tensor, or its number of graphs or strings."""
    if type(batch) in (list, tuple) and batch and type(batch[0]) is Tensor and batch[0].ndim:
        return batch[0].shape[0]
    if (own := _own_length(batch)) is not None:
        return own
    parts = _parts(batch)
    graphs = (part.num_graphs for part in parts if hasattr(type(part), "num_graphs"))
    if (count := next(graphs, None)) is not None:
        return int(count)
    for part in parts:
        if (own := _own_length(part)) is not None:
            return own
    lengths = [length for part in parts if (length := batch_length(part)) is not None]
    if _holds_one_item_per_sample(parts):
        return len(parts[0])
    return lengths[0] if lengths else None


def _own_length(value: Any) -> int | None:
    if isinstance(value, Tensor | np.ndarray):
        return int(value.shape[0]) if value.ndim else None
    if hasattr(type(value), "num_graphs"):
        return int(value.num_graphs)
    if hasattr(type(value), "num_nodes") and hasattr(type(value), "edge_stores"):
        return 1  # One graph.
    if isinstance(value, list | tuple) and value:
        scalars = all(isinstance(item, str | bytes | int | float) for item in value)
        return len(value) if scalars else None
    return None


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return []


def _holds_one_item_per_sample(parts: list[Any]) -> bool:
    """Unstacked samples, as in `(images, targets)` for detection: their first axes disagree."""
    if not parts or not all(isinstance(p, list | tuple) and len(p) == len(parts[0]) for p in parts):
        return False
    return len({batch_length(item) for part in parts for item in part}) > 1
