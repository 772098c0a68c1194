"""One training batch: its transfer, its hooks and its step."""

import warnings
from typing import Any

from treadle.distributed.lockstep import Idle
from treadle.loops.run import Run
from treadle.loops.stopping import Stopping
from treadle.loops.update import Update


class TrainingBatch:
    """A rank with no batch borrows one for its hooks, which may change weights or rates."""

    def __init__(self, run: Run, update: Update, stopping: Stopping) -> None:
        self._run, self._update, self._stopping = run, update, stopping
        self._metrics, self._lockstep = run.metrics, run.loaders["train"].lockstep
        self._on_start = run.hooks.event("on_train_batch_start", 3)
        self._on_end = run.hooks.opening("on_train_batch_end", 4)
        self._keeps_outputs = run.hooks.method("training_epoch_end", 1) is not None
        self._train = run.profiler.timed("step", update.train)
        self.step_communicates = run.ranks_are_coupled or not run.module.automatic_optimization
        self.borrows = bool(self.step_communicates or self._on_start or self._on_end)
        self._is_borrowed = self._warned_of_none = False
        self.batch: Any = None
        """As the step got it; `None` if it was skipped."""
        self.output: dict[str, Any] | None = None

    def train(self, batch: Any, index: int, ends_window: bool) -> None:
        metrics = self._metrics
        self.batch = self.output = None
        self._is_borrowed = type(batch) is Idle
        if batch is None or self._is_borrowed:
            self._skip(batch, index)
            return
        metrics.batch = batch = self._run.transfer(batch, 0)
        metrics.batch_length = None
        if self._on_start is not None and self._on_start(batch, index, 0) == -1:
            self._stopping.skips_rest_of_epoch = True
            return
        self.batch, self.output = batch, self._train(batch, index, ends_window)
        if metrics.deferred:
            metrics.replay_deferred()
        if self._keeps_outputs and self.output is not None:
            self._run.outputs.append(self.output)

    def end(self, index: int) -> None:
        if self._on_end is None:
            return
        output = self.output or {}
        if self._lockstep.lender is not None:
            lent = self._run.strategy.broadcast(output, self._lockstep.lender)
            if self._is_borrowed:
                with self._metrics.muted():
                    self._on_end(lent, self.batch, index, 0)
                return
        if self.batch is not None:
            self._on_end(output, self.batch, index, 0)

    def _skip(self, idle: Idle | None, index: int) -> None:
        if idle is None and not self._warned_of_none:
            self._warned_of_none = True
            warnings.warn("train_dataloader yielded None, so that batch is skipped.", stacklevel=2)
        if idle is None or idle.borrowed is None:
            return
        self.batch = self._run.transfer(idle.borrowed, 0)
        if self._on_start is not None:
            with self._metrics.muted():
                if self._on_start(self.batch, index, 0) == -1:
                    return
        if self.step_communicates:
            self._update.idle(self.batch, index)
