"""`ModelSummary`: a table of the module's parts, printed as a fit starts."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from treadle import messages
from treadle.callbacks.base import Callback


class ModelSummary(Callback):
    """Lists submodules down to `max_depth`; -1 lists all."""

    def __init__(self, max_depth: int = 1) -> None:
        self.max_depth = max_depth

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if not self.max_depth or not trainer.is_global_zero:
            return
        rows = [
            [
                name,
                type(part).__name__,
                "train" if part.training else "eval",
                _count(part.parameters()),
            ]
            for name, part in pl_module.named_modules()
            if name and (self.max_depth == -1 or name.count(".") < self.max_depth)
        ]
        trainable = _count(p for p in pl_module.parameters() if p.requires_grad)
        if rows:
            print(messages.table(["Name", "Type", "Mode", "Params"], rows, text_columns=3))
        ranks = f" × {trainer.world_size} ranks" if trainer.world_size > 1 else ""
        print(
            f"{_count(pl_module.parameters())} parameters, {trainable} trainable; "
            f"{trainer.strategy.root_device.type}{ranks}, precision {trainer.precision}",
            flush=True,
        )


def _count(parameters: Iterable[nn.Parameter]) -> str:
    return f"{sum(p.numel() for p in parameters if not nn.parameter.is_lazy(p)):,}"
