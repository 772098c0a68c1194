"""The section `optimizer`, as torch objects."""

import math
from typing import Any

from torch import optim

from treadle_tasks.data import Json

_WARM_UP_SHARE = 0.2
_LOWEST_RATE = 0.01


def optimizer_choice(options: Json) -> tuple[type[optim.Optimizer], dict[str, Any]]:
    """The optimizer's class and arguments."""
    arguments = {"lr": options["lr"], "weight_decay": options["weight_decay"]}
    if options["name"] == "sgd":
        return optim.SGD, arguments | {"momentum": 0.9, "nesterov": True}
    return (optim.AdamW if options["name"] == "adamw" else optim.Adam), arguments


class OneCycle(optim.lr_scheduler.LRScheduler):
    """A linear rise to the optimizer's rate, then half a cosine. Any number of steps will do."""

    def __init__(self, optimizer: optim.Optimizer, total_steps: int) -> None:
        self.total_steps = total_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        done = min(1.0, (self.last_epoch + 0.5) / self.total_steps)
        falling = (done - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE)
        height = done / _WARM_UP_SHARE if falling < 0 else (1 + math.cos(math.pi * falling)) / 2
        return [rate * (_LOWEST_RATE + (1 - _LOWEST_RATE) * height) for rate in self.base_lrs]
