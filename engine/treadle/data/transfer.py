"""Moving a batch to a device."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from treadle.containers import map_leaves

# Below this size, switching streams costs more than the copy.
_LARGE_BYTES = 2**20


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
        large = item.layout is torch.strided and item.nbytes >= _LARGE_BYTES
        if large and device.type == "cuda" and item.is_cpu and not item.requires_grad:
            return _sent_ahead(item, device)
        # A copy to the host must finish before anyone reads it.
        return item.to(device, non_blocking=item.is_cpu)
    moved = item.to(device)
    return item if moved is None else moved


def _sent_ahead(tensor: Tensor, device: torch.device) -> Tensor:
    """The host runs ahead of the GPU, so a copy on a side stream overlaps the step before it."""
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    with torch.cuda.stream(side):
        moved = tensor.pin_memory().to(device, non_blocking=True)
    main.wait_stream(side)
    moved.record_stream(main)
    return moved


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
