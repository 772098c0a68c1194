"""The curves of a fit, kept in its checkpoints so that a resumed run has them whole."""

import math
from itertools import combinations
from typing import Any

from treadle import Callback, Module, Trainer
from treadle.errors import ConfigurationError
from treadle_tasks.data import Json
from treadle_tasks.params.directions import direction, words


class History(Callback):
    """One record of the logged values for each epoch, counted from 1 as progress shows them."""

    def __init__(self) -> None:
        self.epochs: list[Json] = []

    def on_train_epoch_end(self, trainer: Trainer, module: Module) -> None:
        values = {name: float(value) for name, value in sorted(trainer.callback_metrics.items())}
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        self.epochs.append(finite | {"epoch": len(self.epochs) + 1, "step": trainer.global_step})

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epochs = list(state_dict["epochs"])


def check_direction(epochs: list[Json], monitor: str | None, mode: str, best: int) -> None:
    """Stop if a value of unknown meaning has kept an epoch that the loss shows to be a poor one."""
    if monitor is None or direction(monitor) or "neg" in words(monitor):
        return
    losses = [name for name in epochs[best] if "loss" in words(name)]
    loss = next((name for name in losses if name.startswith("val")), next(iter(losses), ""))
    rows = [one for one in epochs if monitor in one and loss in one]
    sign = 1 if mode == "min" else -1
    # Over pairs of epochs: positive where the monitor and the loss prefer the same one.
    agreement = [
        sign * (a[monitor] - b[monitor]) * (a[loss] - b[loss])
        for a, b in combinations(rows[:: len(rows) // 100 + 1], 2)
    ]
    against = sum(one < 0 for one in agreement)
    # The training loss falls throughout, so going against it may only be overfitting.
    is_poor = loss.startswith("val") or best == 0
    if is_poor and against >= 3 and against > 4 * sum(one > 0 for one in agreement):
        raise ConfigurationError(
            f"model.mode is {mode}, but {monitor} {'rose' if sign > 0 else 'fell'} as {loss} fell, "
            f"so the epoch to keep would be a poor one. Set model.mode to "
            f"{'max' if sign > 0 else 'min'}. If you do mean {mode}, log the value under a name "
            "that starts with neg_."
        )
