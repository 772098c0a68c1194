"""Copying live state, which is the only part of a save that stops the loop."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint.plain import Flattener, KeyPath
from treadle.checkpoint.shards import Shards, is_sharded, local_part

FORMAT_VERSION = 1
# Values that a run can do without, or asks the user for, so that an odd one does not end a fit.
_OPTIONAL = ("hyper_parameters", "datamodule_hyper_parameters", "lr_schedulers")
_Form = tuple[torch.Size, tuple[int, ...], torch.dtype]


class Snapshots:
    """Makes plain copies in host buffers. Each copy overwrites the one before it."""

    def __init__(self) -> None:
        # Reused memory is many times faster to fill than new pages.
        self._buffers: dict[_Form, list[Tensor]] = defaultdict(list)

    def reserve(self, tensors: Iterable[Tensor]) -> None:
        """Have buffers ready for the first copy of these tensors."""
        for tensor in tensors:
            buffer = _new_buffer(tensor)
            # Through NumPy, which stays on this one thread.
            torch.empty(0, dtype=torch.uint8).set_(buffer.untyped_storage()).numpy().fill(0)
            self._buffers[_form(tensor)].append(buffer)

    def take(self, state: dict[str, Any]) -> tuple[dict[str, Any], Shards]:
        """A file's contents, and this rank's part of the tensors that are divided over ranks."""
        spare, self._buffers = self._buffers, defaultdict(list)
        copies: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        shards = Shards()

        def copy(path: KeyPath, tensor: Tensor) -> Tensor:
            if is_sharded(tensor):
                return shards.add(path, copy(path, local_part(tensor.detach())))
            tensor = tensor.detach().as_subclass(Tensor)
            if tensor.layout is not torch.strided or tensor.is_quantized:
                return tensor.to("cpu", copy=True)
            # Tied weights are stored once. The original is held so that its address stays its own.
            key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.device)
            if key not in copies:
                form = _form(tensor)
                buffer = spare[form].pop() if spare[form] else _new_buffer(tensor)
                self._buffers[form].append(buffer)
                copies[key] = tensor, buffer.copy_(tensor, non_blocking=True)
            return copies[key][1]

        flattener = Flattener(copy, lambda path: path[0] in _OPTIONAL or "outputs" in path)
        with torch.inference_mode(False):
            flat = flattener.flatten(state)
        for device in {key[-1] for key in copies if key[-1].type == "cuda"}:
            torch.cuda.synchronize(device)
        own = flat.setdefault("treadle", {})
        own.update(format_version=FORMAT_VERSION, kinds=flattener.notes)
        return flat, shards


def _form(tensor: Tensor) -> _Form:
    return tensor.shape, tensor.stride(), tensor.dtype


def _new_buffer(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
