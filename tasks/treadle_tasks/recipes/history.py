"""The curves of a fit, kept in its checkpoints so that a resumed run has them whole."""

import math
from typing import Any

from treadle import Callback, Module, Trainer
from treadle_tasks.data import Json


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
