"""`EarlyStopping`: ends a fit once a value has stopped improving."""

import math
import warnings
from typing import TYPE_CHECKING, Any

from torch import Tensor

from treadle.callbacks.base import Callback
from treadle.callbacks.ranking import sign_of
from treadle.messages import logger
from treadle.metrics.series import as_tensor
from treadle.metrics.store import Measurement

if TYPE_CHECKING:
    from treadle.loops.run import Run


class EarlyStopping(Callback):
    """`patience` counts measurements without an improvement of more than `min_delta`."""

    closing_order = 2

    def __init__(
        self,
        monitor: str,
        min_delta: float = 0.0,
        patience: int = 3,
        verbose: bool = False,
        mode: str = "min",
        strict: bool = True,
        check_finite: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
    ) -> None:
        self.monitor, self.mode, self._sign = monitor, mode, sign_of(mode)
        self.min_delta, self.patience = abs(min_delta), patience
        self.verbose, self.strict, self.check_finite = verbose, strict, check_finite
        self.stopping_threshold, self.divergence_threshold = (
            stopping_threshold,
            divergence_threshold,
        )
        self.check_on_train_epoch_end = check_on_train_epoch_end
        self._forget()

    def _forget(self) -> None:
        self.wait_count = self.stopped_epoch = 0
        self._best = self._sign * math.inf
        self._latest: float | None = None
        self._measured_at: tuple[int, int] | None = None

    @property
    def best_score(self) -> Tensor:
        return as_tensor(self._best)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._forget()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._reason_to_stop():  # A resumed fit that had already stopped.
            trainer.should_stop = True

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        run = trainer.current_run
        if trainer.state.fn != "fit" or trainer.sanity_checking or self.check_on_train_epoch_end:
            return
        found = self._measure(run, may_come_later=run.may_log_at_epoch_end(self.monitor))
        if found and not (found.averaged and self.check_on_train_epoch_end is None):
            self._check(run, found)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        run, chosen = trainer.current_run, self.check_on_train_epoch_end
        if chosen is False:
            return
        found = self._measure(run, may_come_later=run.awaits_first_validation)
        # A value from the training step is always new, so validations alone set its pace.
        if found and (chosen or found.averaged or not (found.per_step and run.validates)):
            self._check(run, found)

    def _measure(self, run: "Run", *, may_come_later: bool) -> Measurement | None:
        if run.settings.fast_dev_run:
            return None
        found = run.metrics.measurement(self.monitor)
        if found is None and not may_come_later:
            if self.strict:
                raise run.never_logged(self.monitor, "EarlyStopping")
            if self.verbose:
                warnings.warn(str(run.never_logged(self.monitor, "EarlyStopping")), stacklevel=2)
        return found

    def _check(self, run: "Run", found: Measurement) -> None:
        if found.moment == self._measured_at:
            return
        had_reason = self._reason_to_stop()
        self._latest, self._measured_at = found.value, found.moment
        if self._sign * self._latest < self._sign * self._best - self.min_delta:
            self._best, self.wait_count = self._latest, 0
        else:
            self.wait_count += 1
        if reason := self._reason_to_stop():
            run.trainer.should_stop, self.stopped_epoch = True, run.progress.epoch
            if not had_reason and run.strategy.is_global_zero:
                logger.info("Stopping early: %s %s.", self.monitor, reason)
        elif had_reason:  # It recovered while min_epochs kept the fit going.
            run.trainer.should_stop, self.stopped_epoch = False, 0

    def _reason_to_stop(self) -> str | None:
        value, sign = self._latest, self._sign
        if value is None:
            return None
        if self.check_finite and not math.isfinite(value):
            return f"is {value}"
        if self.stopping_threshold is not None and sign * value < sign * self.stopping_threshold:
            return f"has passed {self.stopping_threshold}"
        if (
            self.divergence_threshold is not None
            and sign * value > sign * self.divergence_threshold
        ):
            return f"is worse than {self.divergence_threshold}"
        if self.wait_count and self.wait_count >= self.patience:
            return f"has not improved on {self._best:.5g} in {self.wait_count} checks"
        return None

    @property
    def state_key(self) -> str:
        return f"EarlyStopping{{'monitor': {self.monitor!r}, 'mode': {self.mode!r}}}"

    def state_dict(self) -> dict[str, Any]:
        return {
            "wait_count": self.wait_count,
            "stopped_epoch": self.stopped_epoch,
            "best_score": as_tensor(self._best, double=True),
            "patience": self.patience,
            "latest": self._latest,
            "measured_at": self._measured_at,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.wait_count, self.stopped_epoch = state_dict["wait_count"], state_dict["stopped_epoch"]
        self._best = float(state_dict["best_score"])
        # Lightning's checkpoints lack these two.
        self._latest, self._measured_at = state_dict.get("latest"), state_dict.get("measured_at")
