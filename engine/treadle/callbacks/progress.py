"""`ProgressBar`: one redrawn line in a terminal, and occasional whole lines in a log."""

import math
import shutil
import sys
from time import monotonic
from typing import Any

from treadle.callbacks.base import Callback
from treadle.loops.progress import BATCHES

_BAR_WIDTH = 20
_REDRAW_SECONDS = 0.1
# Epochs can take microseconds, and must not flood a log.
_LEAST_SECONDS_BETWEEN_EPOCH_LINES = 1.0


class ProgressBar(Callback):
    """Draws by the clock, so values are read from the device only when they are shown."""

    closing_order = 1

    def __init__(self, log_every_seconds: float = 30.0) -> None:
        self.log_every_seconds = log_every_seconds
        self._next_draw = self._next_epoch_line = math.inf
        self._in_terminal = self._line_is_open = False
        self._epoch_began, self._first_batch = 0.0, 0
        self._unshown_epoch = ""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._in_terminal = sys.stdout.isatty()
        if trainer.is_global_zero:
            self._next_epoch_line = 0.0
            self._postpone()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_epoch(trainer.current_run.progress.batch)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, *more: Any
    ) -> None:
        if monotonic() >= self._next_draw:
            self._draw(self._training_line(trainer) + _values(trainer))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._unshown_epoch = self._training_line(trainer)
        self._begin_epoch(0)
        if monotonic() >= self._next_epoch_line:
            self._show_epoch(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.current_run.progress.phase == BATCHES:
            self._unshown_epoch = self._training_line(trainer)
        if self._unshown_epoch and trainer.is_global_zero:
            self._show_epoch(trainer)

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if monotonic() >= self._next_draw:
            label, name = _EVALUATIONS[trainer.state.stage]
            self._draw(
                f"{label} {self._count(batch_idx + 1, getattr(trainer, name)[dataloader_idx])}"
            )

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_validation_end(self, *arguments: Any, **named: Any) -> None:
        if self._line_is_open:
            self._line_is_open = False
            print("\r\x1b[K", end="", flush=True)

    on_test_end = on_predict_end = on_exception = on_validation_end

    def _begin_epoch(self, first_batch: int) -> None:
        self._epoch_began, self._first_batch = monotonic(), first_batch

    def _training_line(self, trainer: Any) -> str:
        done, total = trainer.current_run.progress.batch, trainer.num_training_batches
        seconds = monotonic() - self._epoch_began
        rate = (done - self._first_batch) / max(seconds, 1e-9)
        timing = f"{_clock(seconds)}, {rate:,.1f} batches/s"
        if rate and done < total < math.inf:
            timing += f", {_clock((total - done) / rate)} left"
        of_epochs = f"/{trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
        return f"Epoch {trainer.current_epoch + 1}{of_epochs} {self._count(done, total)} ({timing})"

    def _count(self, done: int, total: float) -> str:
        if not done <= total < math.inf:
            return f"batch {done}"
        if not self._in_terminal:
            return f"batch {done}/{total}"
        filled = round(_BAR_WIDTH * done / max(total, 1))
        return f"[{'#' * filled}{'-' * (_BAR_WIDTH - filled)}] {done}/{total}"

    def _show_epoch(self, trainer: Any) -> None:
        self.on_validation_end()
        print(self._unshown_epoch + _values(trainer), flush=True)
        self._unshown_epoch = ""
        self._next_epoch_line = monotonic() + _LEAST_SECONDS_BETWEEN_EPOCH_LINES
        self._postpone()

    def _draw(self, line: str) -> None:
        if self._in_terminal:
            self._line_is_open = True
            print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="", flush=True)
        else:
            print(line, flush=True)
        self._postpone()

    def _postpone(self) -> None:
        pause = _REDRAW_SECONDS if self._in_terminal else self.log_every_seconds
        self._next_draw = monotonic() + pause


_EVALUATIONS = {
    "sanity_check": ("Sanity check", "num_sanity_val_batches"),
    "validate": ("Validating", "num_val_batches"),
    "test": ("Testing", "num_test_batches"),
    "predict": ("Predicting", "num_predict_batches"),
}


def _values(trainer: Any) -> str:
    return "".join(f" {name}={value:.4g}" for name, value in trainer.progress_bar_metrics.items())


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{seconds:.1f}s" if not minutes else f"{minutes}m{rest:02d}s"
