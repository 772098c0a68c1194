"""Moving a batch to a device."""

from typing import Any

import torch
from torch import Tensor

from treadle.containers import map_leaves


def move_to_device(batch: Any, device: torch.device) -> Any:
    """Move everything in `batch` that has a `to` method."""
    if type(batch) in (list, tuple):
        # The commonest batch, a few tensors already in place, costs next to nothing.
        for item in batch:
            if type(item) is not Tensor or item.device != device:
                break
        else:
            return batch
    return map_leaves(batch, _is_movable, lambda item: _moved(item, device))


def _is_movable(value: Any) -> bool:
    return callable(getattr(type(value), "to", None))


def _moved(item: Any, device: torch.device) -> Any:
    if isinstance(item, Tensor):
        # A copy to the host must finish before anyone reads it.
        return item.to(device, non_blocking=item.is_cpu)
    moved = item.to(device)
    return item if moved is None else moved
