"""When a fit stops. With several ranks, each reason is shared before any of them acts on it."""

import math
import signal

from treadle.errors import ConfigurationError
from treadle.loops.run import Run
from treadle.messages import logger

_MOST_EPOCHS_WITHOUT_AN_UPDATE = 1000


class Stopping:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._progress = run, run.trainer, run.progress
        self._signals, self._connected = run.signals, run.strategy.connected
        self.skips_rest_of_epoch = False
        self._shared_signal = 0
        self._last_update = (run.progress.global_step, run.progress.epoch)

    def agree(self) -> None:
        """Share what any rank has decided or received. Every rank calls this."""
        if self._connected:
            run, trainer = self._run, self._trainer
            own = [trainer.should_stop, self.skips_rest_of_epoch, self._signals.received]
            shared = run.strategy.host_reduce([*own, run.own_seconds()], maximum=True)
            trainer.should_stop, self.skips_rest_of_epoch = bool(shared[0]), bool(shared[1])
            self._shared_signal, run.shared_seconds = int(shared[2]), shared[3]

    def is_due(self) -> bool:
        """Whether to stop after this update."""
        trainer, progress = self._trainer, self._progress
        if 0 <= trainer.max_steps <= progress.global_step:
            return True
        if not trainer.should_stop and trainer.max_time is None:
            return False
        if progress.epoch < (trainer.min_epochs or 0) or progress.global_step < (
            trainer.min_steps or 0
        ):
            return False
        allowed = math.inf if trainer.max_time is None else trainer.max_time.total_seconds()
        return trainer.should_stop or self._run.earlier_seconds + self._run.seconds >= allowed

    def is_finished(self) -> bool:
        """Whether to stop between epochs."""
        trainer, progress = self._trainer, self._progress
        if progress.global_step > self._last_update[0]:
            self._last_update = (progress.global_step, progress.epoch)
        if trainer.max_epochs is not None and 0 <= trainer.max_epochs <= progress.epoch:
            return True
        barren = progress.epoch - self._last_update[1]
        if trainer.max_epochs is None and barren >= _MOST_EPOCHS_WITHOUT_AN_UPDATE:
            raise ConfigurationError(
                f"{barren} epochs made no update, so max_steps is out of reach. Return a loss from "
                "training_step, or step an optimizer from self.optimizers()."
            )
        return self.is_due() or not trainer.limit_train_batches

    def obey_signal(self) -> None:
        """After SIGTERM or Ctrl-C, save and raise."""
        number = self._shared_signal if self._connected else self._signals.received
        if not number:
            return
        run = self._run
        savers = sorted(self._trainer.checkpoint_callbacks, key=lambda one: not one.save_last)
        message = f"{signal.Signals(number).name}: stopped at step {run.progress.global_step}."
        if savers and not self._trainer.fast_dev_run:
            message += f' Saved {savers[0].save_unranked(run)}; continue with ckpt_path="last".'
            run.saver.flush()
            run.saver.writer.wait()
        run.strategy.barrier()  # A launcher ends all ranks as soon as one exits.
        if run.strategy.is_global_zero:
            logger.warning(message)
        self._signals.deliver(number)
