"""Copying live state, which is the only part of a save that stops the loop."""

from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint.plain import Flattener, KeyPath
from treadle.checkpoint.shards import Shards, is_sharded, local_part

FORMAT_VERSION = 1
# Values that a run can do without, or asks the user for, so that an odd one does not end a fit.
_OPTIONAL = ("hyper_parameters", "datamodule_hyper_parameters", "lr_schedulers")


class Snapshots:
    """Makes plain copies in host buffers. Each copy overwrites the one before it."""

    def __init__(self) -> None:
        self._buffers: dict[KeyPath, Tensor] = {}

    def take(self, state: dict[str, Any]) -> tuple[dict[str, Any], Shards]:
        """A file's contents, and this rank's part of the tensors that are divided over ranks."""
        spare, self._buffers = self._buffers, {}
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
                buffer = self._buffers[path] = _buffer_like(tensor, spare.pop(path, None))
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


def _buffer_like(tensor: Tensor, spare: Tensor | None) -> Tensor:
    # Reused memory is several times faster to fill than new pages.
    if spare is not None and (spare.shape, spare.dtype) == (tensor.shape, tensor.dtype):
        return spare
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
