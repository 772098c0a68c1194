"""`loss.backward()` for a plain scalar, less the 8 µs of Python that handles every other case."""

import torch
from torch import Tensor

_run_backward = torch.autograd.Variable._execution_engine.run_backward
_stock_backward = Tensor.backward
_has_override = torch.overrides.has_torch_function_unary


def backward(loss: Tensor) -> None:
    # A GPU's backward runs in another thread, for which torch's wrapper has more to prepare.
    usual = loss.is_cpu and loss.requires_grad and loss.dtype.is_floating_point
    if usual and Tensor.backward is _stock_backward and not _has_override(loss):
        gradient = torch.ones_like(loss)
        _run_backward((loss,), (gradient,), False, False, (), True, True)
    else:
        loss.backward()
