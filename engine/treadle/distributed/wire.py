"""Objects as bytes, between the live ranks of one run. Nothing stored is ever read this way."""

import io
import pickle
from typing import Any

import torch


def dumps(value: Any) -> bytes:
    """Pickle `value`, including classes and functions that were defined inside functions."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            # A storage pickles itself through torch.save, which is kept for checkpoints alone.
            if isinstance(item, torch.TypedStorage):
                return _typed, (item._untyped_storage, item.dtype)
            if isinstance(item, torch.UntypedStorage):
                data = torch.empty(0, dtype=torch.uint8, device=item.device).set_(item)
                return _untyped, (bytearray(data.cpu().numpy()), item.device.type == "cuda")
            return super().reducer_override(item)

    buffer = io.BytesIO()
    Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    return pickle.loads(data)


def _untyped(data: bytearray, on_gpu: bool) -> torch.UntypedStorage:
    tensor = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0)
    return tensor.to("cuda" if on_gpu else "cpu", copy=True).untyped_storage()


def _typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
