"""`LearningRateMonitor`: logs the rate of each parameter group."""

from collections import Counter
from typing import Any

from treadle.callbacks.base import Callback
from treadle.errors import ConfigurationError


class LearningRateMonitor(Callback):
    """Logs `lr-Adam`, or `lr-Adam/pg1` and so on, as often as the scheduler moves it by default."""

    def __init__(
        self,
        logging_interval: str | None = None,
        log_momentum: bool = False,
        log_weight_decay: bool = False,
    ) -> None:
        if logging_interval not in (None, "step", "epoch"):
            raise ConfigurationError("logging_interval is 'step', 'epoch' or None.")
        self.logging_interval = logging_interval
        self.log_momentum, self.log_weight_decay = log_momentum, log_weight_decay
        self.lrs: dict[str, list[float]] = {}
        """The rates that were logged, by name."""
        self._logged_step = -1

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self.load_state_dict({"lrs": {}, "logged_step": -1})

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self.logging_interval != "step":
            self._log(trainer, "epoch")

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *batch_and_more: Any) -> None:
        step, every = trainer.global_step, trainer.log_every_n_steps
        due = every and not (step + 1) % every and step != self._logged_step
        if due and self.logging_interval != "epoch":
            self._logged_step = step
            self._log(trainer, "step")

    def state_dict(self) -> dict[str, Any]:
        return {"lrs": self.lrs, "logged_step": self._logged_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.lrs, self._logged_step = state_dict["lrs"], state_dict["logged_step"]

    def _log(self, trainer: Any, interval: str) -> None:
        values: dict[str, float] = {}
        seen: Counter[str] = Counter()
        for optimizer in trainer.optimizers:
            configs = [
                c for c in trainer.lr_scheduler_configs if c.scheduler.optimizer is optimizer
            ]
            name = next((c.name for c in configs if c.name), f"lr-{type(optimizer).__name__}")
            seen[name] += 1
            name += f"-{seen[name] - 1}" if seen[name] > 1 else ""
            moves = "step" if any(c.interval == "step" for c in configs) else "epoch"
            if (self.logging_interval or moves) == interval:
                values.update(self._values(name, optimizer.param_groups))
        trainer.current_run.metrics.latest.update(values)
        trainer.current_run.write_row(values, trainer.global_step)

    def _values(self, name: str, groups: list[dict[str, Any]]) -> dict[str, float]:
        values = {}
        for number, group in enumerate(groups, 1):
            label = group.get("name", f"pg{number}" if len(groups) > 1 else None)
            key = name if label is None else f"{name}/{label}"
            values[key] = float(group["lr"])
            self.lrs.setdefault(key, []).append(values[key])
            if self.log_momentum:
                values[f"{key}-momentum"] = float(group.get("betas", [group.get("momentum", 0)])[0])
            if self.log_weight_decay:
                values[f"{key}-weight_decay"] = float(group.get("weight_decay", 0))
        return values
