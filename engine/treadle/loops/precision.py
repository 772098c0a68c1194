"""Precision: autocast around the step, and loss scaling for fp16."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint.shards import local_part
from treadle.errors import ConfigurationError
from treadle.hook_table import Hook

_SPELLINGS = {
    "32-true": ("32", "full", "None"),
    "64-true": ("64",),
    "bf16-mixed": ("bf16",),
    "16-mixed": ("16",),
}
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def precision_name(given: object, device: torch.device) -> str:
    if given == "auto":
        return "bf16-mixed" if has_fast_bf16(device) else "32-true"
    for name, others in _SPELLINGS.items():
        if str(given) in (name, *others):
            return name
    raise ConfigurationError(
        f"precision={given!r}: give '32', 'bf16-mixed', '16-mixed', '64' or 'auto'."
    )


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported())


def under_autocast(step: Hook, precision: str, device: torch.device, *, cache: bool = True) -> Hook:
    """`cache` keeps casts of weights for the call, which is wrong if it also updates them."""
    if precision not in _AUTOCAST:
        return step
    dtype, device_type = _AUTOCAST[precision], device.type

    def cast(*arguments: Any) -> Any:
        with torch.autocast(device_type, dtype, cache_enabled=cache):
            return step(*arguments)

    return cast


class LossScale:
    """Keeps fp16 gradients from vanishing. It follows torch's `GradScaler`, and its state keys."""

    GROWTH_INTERVAL = 2000

    def __init__(self) -> None:
        self.scale = 2.0**16
        self._good_updates = 0

    def record(self, overflowed: bool) -> None:
        self._good_updates = 0 if overflowed else self._good_updates + 1
        if overflowed:
            self.scale /= 2
        elif self._good_updates == self.GROWTH_INTERVAL:
            self.scale, self._good_updates = self.scale * 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "scale": self.scale,
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": self.GROWTH_INTERVAL,
            "_growth_tracker": self._good_updates,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self._good_updates = state["scale"], state["_growth_tracker"]


def overflowed(gradients: Sequence[Tensor]) -> bool:
    """Whether any gradient is not finite. This reads from the device."""
    parts = [local_part(gradient) for gradient in gradients]
    dense = [part._values() if part.is_sparse else part for part in parts if part.numel()]
    return bool(dense) and not torch.stack(torch._foreach_norm(dense, 1)).isfinite().all()
