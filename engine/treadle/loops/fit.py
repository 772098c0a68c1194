"""The fit loop.

Its whole position is a `Progress`, which is brought up to date before any hook that may save.
Each part is entered from that position alone, so a resumed fit takes the same path as a new one.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

from treadle.checkpoint.weights import require_finite
from treadle.distributed.buffers import BufferSync
from treadle.errors import ConfigurationError
from treadle.hook_table import Hook
from treadle.loops import state
from treadle.loops.batch import TrainingBatch
from treadle.loops.evaluation import Abandoned, Evaluation, sanity_check
from treadle.loops.loaders import share_of
from treadle.loops.progress import BATCHES, CLOSING, DONE, NEW
from treadle.loops.run import Run
from treadle.loops.schedules import step_schedulers
from treadle.loops.stopping import Stopping
from treadle.loops.update import Update
from treadle.randomness import derive, reseeder

# Batches between looks at the losses and the checkpoint writer. Each look reads from the device.
_CHECK_EVERY = 64
_END = object()


class FitLoop:
    def __init__(self, run: Run, update: Update) -> None:
        self.run, self.update, self.loaders = run, update, run.loaders["train"]
        self.settings, self.progress, self.hooks = run.settings, run.progress, run.hooks
        self._stopping, self._buffers = Stopping(run), BufferSync(run.module, run.strategy)
        self._batches_before = run.progress.total_batches
        self._batch = TrainingBatch(run, update, self._stopping)
        self._batch_closing = run.hooks.closing("on_train_batch_end", 4)
        self._epoch_end = run.hooks.method("training_epoch_end", 1)
        self._apply = run.profiler.timed("update", update.apply)
        schedulers = update.schedulers if run.module.automatic_optimization else []
        self._step_schedulers = [config for config in schedulers if config.interval == "step"]
        self._epoch_schedulers = [config for config in schedulers if config.interval == "epoch"]

    def fit(self) -> None:
        run, progress = self.run, self.progress
        if not progress.total_batches:
            sanity_check(run)
        if not self.loaders.loaded:
            self.loaders.load(run)
        if run.validates and not run.loaders["val"].loaded:
            run.loaders["val"].load(run)
        run.state.stage, run.metrics.scope = "train", run.epoch_scope
        run.reseed("start")
        self.hooks.fire("on_train_start")
        run.modes.begin()
        self._stopping.agree()
        while progress.phase != NEW or not self._stopping.is_finished():
            if not self._run_epoch():
                break
        self._finish()

    def _run_epoch(self) -> bool:
        """Run what is left of the epoch. False if a limit cut it short."""
        run, progress = self.run, self.progress
        if progress.phase == NEW:
            self._reload_if_due()
            self._start_epoch()
        elif progress.phase == BATCHES and run.has_epoch_start_hooks:
            # They may set what no checkpoint holds. What it does hold must not change twice.
            with state.rolled_back(run, whole=True):
                self._start_epoch()
        if progress.phase == BATCHES:
            if not self._run_batches():
                return False
            self.loaders.sources[0].end_pass()
            self._step_epoch_schedulers(plateau=False)
            progress.phase = CLOSING
        if progress.phase == CLOSING:
            self._report_epoch()
            self._close_epoch()
        progress.epoch, progress.batch, progress.phase = progress.epoch + 1, 0, NEW
        self._stopping.agree()
        self._stopping.obey_signal()
        return True

    def _run_batches(self) -> bool:
        """The hot loop. False if a limit stopped it before the data ended."""
        run, progress, settings, stopping = self.run, self.progress, self.settings, self._stopping
        limit, (interval, validates_at_end) = self.loaders.limits[0], self._validation_plan()
        accumulate, connected = settings.accumulate_grad_batches, run.strategy.connected
        # Validations count from the start of the fit if they pay no heed to epochs.
        before = progress.total_batches - progress.batch
        offset = before if settings.check_val_every_n_epoch is None else 0
        seed = derive(run.seed, "step", run.strategy.global_rank, progress.epoch)
        source, one, closing = self.loaders.sources[0], self._batch, self._batch_closing
        reseed = reseeder(run.strategy.root_device, host=connected or not source.seeds_each_batch)

        run.is_last_batch, stopping.skips_rest_of_epoch = progress.batch == limit, False
        if progress.batch and interval and not (offset + progress.batch) % interval:
            self._validate()  # Resumed from a checkpoint that came just before this validation.
        if not run.is_last_batch and not progress.batch % accumulate and stopping.is_due():
            return False

        batches = self.loaders.batches(
            run, 0, start=progress.batch, limit=limit, borrow=one.borrows
        )
        fewest = math.inf if one.step_communicates else self.loaders.fewest[0]
        run.metrics.scope = run.batch_scope
        for index, batch in enumerate(batches, progress.batch):
            reseed(seed, index)
            if connected:
                self._buffers.before_step()
                run.strategy.some_are_idle = index >= fewest
            done = index + 1
            run.is_last_batch = last = done == limit
            ends_window = last or not done % accumulate
            one.train(batch, index, ends_window)
            run.strategy.some_are_idle = False
            if ends_window:
                self._update(index)
            progress.batch, progress.total_batches = done, before + done
            one.end(index)
            run.close_step()
            if connected:
                stopping.agree()
            if stopping.skips_rest_of_epoch:
                break
            if closing is not None:
                closing(one.output, one.batch, index, 0)
                run.saver.flush()
            if not done % _CHECK_EVERY:
                self._check()
            if ends_window and not last:  # After the last batch, the epoch is closed first.
                stopping.obey_signal()
            if interval and not (offset + done) % interval:
                self._validate()
            if ends_window and not last and stopping.is_due():
                if not source.may_peek or next(batches, _END) is not _END:
                    return False
                break

        if not progress.batch:
            raise ConfigurationError("The training loader gave no batches. Check its data set.")
        if progress.batch != limit:
            self._end_stream(validate=validates_at_end)
        return True

    def _end_stream(self, *, validate: bool) -> None:
        """The data has ended unannounced, maybe inside a window."""
        run, one, done = self.run, self._batch, self.progress.batch
        run.is_last_batch = True
        if done % self.settings.accumulate_grad_batches:
            self._update(done - 1)
            run.close_step()
            self.hooks.close("on_train_batch_end", one.output, one.batch, done - 1, 0)
            run.saver.flush()
        if validate:
            self._validate()

    def _update(self, index: int) -> None:
        run = self.run
        if self._apply(index):
            self.progress.global_step += 1
            run.step_is_open = True
            if self._step_schedulers:
                step_schedulers(run, self._step_schedulers, self.progress.global_step)

    def _check(self) -> None:
        self.update.losses.check()
        self.run.batch_scope.tally.fold()
        self.run.saver.writer.check()

    def _validation_plan(self) -> tuple[int, bool]:
        """Batches between this epoch's validations (0 for none), and whether one ends it."""
        settings, count, limit = self.settings, self.loaders.counts[0], self.loaders.limits[0]
        interval, every = settings.val_check_interval, settings.check_val_every_n_epoch
        if not self.run.validates or (self.progress.epoch + 1) % (every or 1):
            return 0, False
        if isinstance(interval, int):
            if every is not None and limit is not None and interval > limit:
                raise ConfigurationError(
                    f"val_check_interval={interval} is more than an epoch's {limit} batches. Lower "
                    "it, or count across epochs with check_val_every_n_epoch=None."
                )
            return interval, False
        if interval == 1:
            return limit or 0, True
        if count is None:
            raise ConfigurationError(
                f"val_check_interval={interval} is a share, but the training loader has no "
                "length. Give a number of batches."
            )
        return share_of(count, interval), False

    def _validate(self) -> None:
        run, progress, stopping = self.run, self.progress, self._stopping
        if progress.validated_at == progress.total_batches:
            return
        self._check()
        if not (evaluation := Evaluation(run, "validate")).has_batches:
            return
        try:
            with state.held_during_validation(run):
                evaluation.run()
        except Abandoned:
            stopping.agree()
            stopping.obey_signal()
        run.saver.flush()
        stopping.agree()
        if not run.is_last_batch and not progress.batch % self.settings.accumulate_grad_batches:
            stopping.obey_signal()

    def _reload_if_due(self) -> None:
        if self.run.reload_is_due:
            self.progress.loaded_at = self.progress.epoch
            self.loaders.load(self.run)
            self.run.loaders["val"].loaded = False

    def _start_epoch(self) -> None:
        run = self.run
        self.progress.phase, run.metrics.scope = BATCHES, run.epoch_scope
        run.reseed("epoch start", batch=0)
        self.hooks.fire("on_epoch_start")
        self.hooks.fire("on_train_epoch_start")
        self._stopping.agree()

    def _report_epoch(self) -> None:
        run, metrics = self.run, self.run.metrics
        self._check()
        run.reseed("epoch end")
        metrics.scope = run.epoch_scope
        _, row = metrics.publish(run.batch_scope.tally)
        for label, hook in self._epoch_end_hooks():
            # One of them may save. A fit resumed from there goes on with the next.
            if label not in self.progress.hooks_run:
                self.progress.hooks_run += (label,)
                hook()
        self.progress.hooks_run = ()
        _, more = metrics.publish(run.epoch_scope.tally)
        run.write_row({**row, **more})
        metrics.scope = None

    def _epoch_end_hooks(self) -> Iterator[tuple[str, Hook]]:
        if self._epoch_end is not None:
            yield "training_epoch_end", partial(self._epoch_end, list(self.run.outputs))
        for name in ("on_train_epoch_end", "on_epoch_end"):
            yield from self.hooks.labelled(name)

    def _close_epoch(self) -> None:
        run = self.run
        self._forget_epoch()
        self._step_epoch_schedulers(plateau=True)
        self.progress.phase = DONE
        self.hooks.close("on_train_epoch_end")
        self.hooks.close("on_epoch_end")
        run.saver.flush()

    def _forget_epoch(self) -> None:
        run = self.run
        run.batch_scope.tally.reset_objects()
        run.epoch_scope.tally.reset_objects()
        run.start_tallies()
        run.outputs = []

    def _step_epoch_schedulers(self, *, plateau: bool) -> None:
        configs = [c for c in self._epoch_schedulers if c.reduce_on_plateau == plateau]
        step_schedulers(self.run, configs, self.progress.epoch + 1)

    def _finish(self) -> None:
        run = self.run
        self._check()
        require_finite(run.module, self.progress.global_step)
        self._buffers.before_evaluation()
        run.final_state = {**state.loop_state(run), "has_ended": True}
        if self.progress.phase == BATCHES and self.progress.total_batches > self._batches_before:
            # The cut epoch is reported, but a resumed fit will end it, so that must leave no mark.
            with state.rolled_back(run, whole=False) if run.has_epoch_end_hooks else nullcontext():
                self._report_epoch()
        self._forget_epoch()
        run.metrics.scope = None
        run.saver.writer.wait()
        run.reseed("end")
        self.hooks.fire("on_train_end")
        run.saver.flush()
        self._stopping.agree()
        self._stopping.obey_signal()
