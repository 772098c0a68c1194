"""A module's and a data module's part of a checkpoint."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from treadle.checkpoint.shards import divided_like, local_part
from treadle.errors import CheckpointError, NonFiniteError
from treadle.hook_table import call


def plain_key(key: str) -> str:
    """A state dict key, or a submodule's path, without the part that `torch.compile` adds."""
    if "_orig_mod" not in key:
        return key
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def weights_of(module: nn.Module) -> dict[str, Any]:
    state = module.state_dict()
    weights: Any = OrderedDict((plain_key(key), value) for key, value in state.items())
    weights._metadata = {plain_key(k): v for k, v in getattr(state, "_metadata", {}).items()}
    return weights  # type: ignore[no-any-return]


def load_weights(module: nn.Module, weights: dict[str, Any], *, strict: bool = True) -> None:
    """Load weights that were saved with or without compiled or sharded submodules."""
    present = module.state_dict()
    keys = {plain_key(key): key for key in present}
    renamed: Any = OrderedDict()
    for key, value in weights.items():
        key = keys.get(plain_key(key), key)
        renamed[key] = divided_like(value, present[key]) if key in present else value
    versions = {plain_key(k): v for k, v in getattr(weights, "_metadata", {}).items()}
    paths = [path for path, _ in module.named_modules(remove_duplicate=False)]
    renamed._metadata = {path: versions.get(plain_key(path), {}) for path in paths}
    if not versions:
        renamed._metadata = getattr(present, "_metadata", None)
    try:
        module.load_state_dict(renamed, strict=strict)
    except RuntimeError as error:
        raise CheckpointError(
            f"The checkpoint's weights do not fit this {type(module).__name__}. Build the model "
            f"that wrote it, or use another checkpoint. {error}"
        ) from None


def restore_module(
    module: Any, saved: dict[str, Any], *, strict: bool | None = None, key: str = "state_dict"
) -> None:
    call(module, "on_load_checkpoint", saved)
    load_weights(module, saved[key], strict=module.strict_loading if strict is None else strict)


def restore_datamodule(datamodule: Any, saved: dict[str, Any]) -> None:
    if (key := type(datamodule).__qualname__) in saved:
        call(datamodule, "load_state_dict", saved[key])
    call(datamodule, "on_load_checkpoint", saved)


def require_finite(module: nn.Module, step: int) -> None:
    """Other buffers than running statistics may hold infinities on purpose, as masks do."""
    statistics = [(name, b) for name, b in module.named_buffers() if "running_" in name]
    if (name := _first_not_finite([*module.named_parameters(), *statistics])) is not None:
        raise NonFiniteError(
            f"The weights of {plain_key(name)} are not finite (NaN or infinite) at step {step}, so "
            "they were not saved. Lower the learning rate, clip gradients, or check the data."
        )


@torch.no_grad()
def _first_not_finite(named: Iterable[tuple[str, Tensor]]) -> str | None:
    tensors = {
        name: local_part(tensor)
        for name, tensor in named
        if not nn.parameter.is_lazy(tensor) and tensor.is_floating_point()
    }
    # A sum is the cheapest look; only when one is not finite is each element examined.
    sums = [tensor.sum() for tensor in tensors.values()]
    if not sums or torch.stack([total.to(sums[0].device) for total in sums]).isfinite().all():
        return None
    return next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)
