"""Large linear layers on AMD processors, where oneDNN is up to twice as fast as torch's MKL."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# For smaller products, setting up oneDNN takes more than it saves.
_FEWEST_ROWS = 256
_FEWEST_FEATURES = 256


@functools.cache
def _mkl_leaves_avx512_unused() -> bool:
    processor: Any = getattr(torch.cpu, "get_capabilities", dict)()
    is_amd = "AMD" in processor.get("cpu_name", "")
    return bool(is_amd and processor.get("avx512_f") and torch.backends.mkl.is_available())


def faster_products() -> AbstractContextManager[Any]:
    """Within this, large calls of `F.linear` take the faster library."""
    helps = _mkl_leaves_avx512_unused() and not torch.is_autocast_enabled("cpu")
    return _AsConvolutions() if helps else nullcontext()


class _AsConvolutions(TorchFunctionMode):
    """A 1 × 1 convolution is the one way to oneDNN that has gradients."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or not _is_large(*args[:2]):
            return func(*args, **(kwargs or {}))
        x, weight, *bias = args
        pixels = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
        product = F.conv2d(pixels, weight[:, :, None, None], *bias)
        return product.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1).contiguous()


def _is_large(x: Tensor, weight: Tensor) -> bool:
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.layout == torch.strided
        and x.dtype == weight.dtype == torch.float32
        and weight.ndim == 2
        and x.shape[-1] == weight.shape[1]
        and min(weight.shape) >= _FEWEST_FEATURES
        and x.numel() >= _FEWEST_ROWS * x.shape[-1]
    )
