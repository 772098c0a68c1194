"""torchmetrics objects, recognised by their shape so that the package is never imported."""

from typing import Any

import torch
from torch import Tensor, nn

from treadle.containers import map_tensors
from treadle.errors import ConfigurationError


def is_metric(value: object) -> bool:
    return (
        isinstance(value, nn.Module) and hasattr(value, "_defaults") and hasattr(value, "compute")
    )


def metrics_in(module: nn.Module) -> dict[str, Any]:
    """A module's metric objects by attribute path."""
    return {path: child for path, child in module.named_modules() if is_metric(child)}


def compute(name: str, metric: Any) -> Tensor:
    value = metric.compute()
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ConfigurationError(
            f"The metric logged as {name!r} computes more than one number. Call compute() at the "
            "epoch's end, and log its parts."
        )
    return value.detach().reshape(()).to("cpu", copy=True)


def state_of(metric: Any) -> dict[str, Any]:
    """What a metric has gathered, which its `state_dict` leaves out."""
    state = {name: getattr(metric, name) for name in [*metric._defaults, "_update_count"]}
    copied: dict[str, Any] = map_tensors(state, Tensor.detach)
    return copied


def set_state(metric: Any, state: dict[str, Any], device: torch.device) -> None:
    metric._computed = None
    for name, value in map_tensors(state, lambda tensor: tensor.to(device, copy=True)).items():
        setattr(metric, name, value)
