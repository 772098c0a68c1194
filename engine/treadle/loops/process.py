"""What a run changes in its process, and puts back afterwards."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import torch
from torch.optim import Optimizer

from treadle.settings import Settings


@contextmanager
def global_settings(settings: Settings, precision: str, device: torch.device) -> Iterator[None]:
    cudnn = torch.backends.cudnn
    _teach_malloc_large_blocks()
    with ExitStack() as undo:
        if device.type == "cuda":  # So that a bare `.cuda()` in a step means this rank's GPU.
            undo.enter_context(torch.cuda.device(device))
        if precision == "64-true":
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
        if settings.deterministic is not None:
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            warn_only = settings.deterministic == "warn"
            torch.use_deterministic_algorithms(bool(settings.deterministic), warn_only=warn_only)
        if settings.deterministic and "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
            undo.callback(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        if settings.benchmark is not None or settings.deterministic:
            undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = bool(settings.benchmark)
        yield


@cache
def _teach_malloc_large_blocks() -> None:
    """glibc keeps freed memory in proportion to the largest block that it has seen, up to 32 MB.

    Until then it hands each step's activations back to the kernel, which costs a small CNN a third.
    The block is never touched. This changes no setting, and does nothing where the user has one.
    """
    np.empty(2**25 - 2**16, np.uint8)


@contextmanager
def dynamo_put_off() -> Iterator[None]:
    """Optimizers import dynamo, at the cost of a second, only to tell it not to trace them."""
    if "torch._dynamo" in sys.modules:
        yield
        return
    with ExitStack() as undo:
        for name in ("add_param_group", "state_dict", "load_state_dict"):
            guarded = getattr(Optimizer, name)
            undo.callback(setattr, Optimizer, name, guarded)
            setattr(Optimizer, name, getattr(guarded, "__wrapped__", guarded))
        yield
    if "torch._dynamo" in sys.modules:
        gc.collect()  # Its import leaves cycles that hold the caller's frames, and so the model.
