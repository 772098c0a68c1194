"""Everything around the loops: preparing a run on one rank, and cleaning up after it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import nn

from treadle import hook_table, messages
from treadle.distributed.batchnorm import SharedBatchNorm
from treadle.distributed.fsdp import Sharding
from treadle.errors import ConfigurationError
from treadle.hook_table import HookTable, call
from treadle.loggers.folder import FolderLogger
from treadle.loops import resuming, state
from treadle.loops.automatic import AutomaticUpdate
from treadle.loops.compiled import CompiledUpdate, compile_children
from treadle.loops.evaluation import Evaluation
from treadle.loops.fit import FitLoop
from treadle.loops.manual import ManualUpdate
from treadle.loops.process import dynamo_put_off, global_settings
from treadle.loops.progress import NEW, Status
from treadle.loops.resuming import Start
from treadle.loops.run import Run
from treadle.loops.saving import Saver
from treadle.module import modules_in
from treadle.randomness import derive, draw_seed, generators_preserved


class Session:
    """One call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, run: Run, fn: str) -> None:
        self.run, self.fn, self.trainer = run, fn, run.trainer
        self._undo = run.cleanup
        self._sharding: Sharding | None = None

    def fit(self, ckpt_path: str | None, own_last_fit: dict[str, Any] | None) -> None:
        run, module = self.run, self.run.module
        with self._running(ckpt_path, own_last_fit, new_seed=True) as start:
            if not run.loaders["train"].is_defined(run):
                raise ConfigurationError(
                    "fit has no training data. Pass a loader or a data module, or define "
                    "train_dataloader."
                )
            if run.loaders["val"].was_passed and not hook_table.defines(module, "validation_step"):
                warnings.warn("Validation is skipped: there is no validation_step.", stacklevel=2)
            if not any(part.training for part in module.modules()):
                module.train()
            module.zero_grad()
            if not module.automatic_optimization:
                run.update = ManualUpdate(run)
                if run.settings.compile:
                    self._undo.enter_context(compile_children(run))
            else:
                run.update = (CompiledUpdate if run.settings.compile else AutomaticUpdate)(run)
            if start is not None:
                self._resume(start)
            self._log_hyperparameters()
            with run.signals.held_back(), torch.enable_grad():
                run.hooks.fire("on_fit_start")
                FitLoop(run, run.update).fit()
                run.saver.writer.wait()
            self._make_whole()
            run.hooks.fire("on_fit_end")

    def evaluate(self, ckpt_path: str | None, *, verbose: bool) -> list[dict[str, float]]:
        with self._running(ckpt_path, None, new_seed=False):
            evaluation = self._evaluation(keep_predictions=False)
            results = evaluation.results() if evaluation.has_batches else []
            if verbose and any(results):
                self.run.module.print(messages.results_table(self.fn, results))
            return results

    def predict(self, ckpt_path: str | None, *, keep: bool) -> list[Any] | None:
        with self._running(ckpt_path, None, new_seed=True):
            evaluation = self._evaluation(keep_predictions=keep)
            if not keep:
                return None
            return evaluation.predictions() if evaluation.has_batches else []

    def _evaluation(self, *, keep_predictions: bool) -> Evaluation:
        (loaders,) = self.run.loaders.values()
        if not loaders.is_defined(self.run):
            raise ConfigurationError(
                f"{self.fn} has no data. Pass a loader or a data module, or define "
                f"{loaders.stage}_dataloader."
            )
        evaluation = Evaluation(self.run, self.fn, keep_predictions=keep_predictions)
        if evaluation.has_batches:
            evaluation.run()
        return evaluation

    @contextmanager
    def _running(
        self, ckpt_path: str | None, own_last_fit: dict[str, Any] | None, *, new_seed: bool
    ) -> Iterator[Start | None]:
        run, trainer, module, undo = self.run, self.trainer, self.run.module, self._undo
        device = run.strategy.root_device
        with undo:
            undo.enter_context(dynamo_put_off())
            undo.callback(run.release)
            if not new_seed:  # Evaluating leaves the generators exactly as it found them.
                undo.enter_context(generators_preserved(device))
            run.seed = draw_seed()
            undo.enter_context(generators_preserved(device))
            undo.enter_context(global_settings(run.settings, run.precision, device))
            run.hooks = HookTable(trainer, module, trainer.callbacks, run.profiler.timed)
            run.saver = Saver(run)
            undo.callback(run.saver.writer.close)
            try:
                self._prepare_data()
                start = self._find_start(ckpt_path, own_last_fit)
                self._set_up(start)
                name = f"{self.fn}-rank{trainer.global_rank}" if trainer.world_size > 1 else self.fn
                with run.profiler.running(name, lambda: trainer.log_dir, device):
                    yield start
                self._make_whole()
                self._tear_down()
            except BaseException as error:
                self._fail(error)
                raise
            self._finalize_loggers("success")
            if summary := run.profiler.summary():
                module.print(summary)

    def _prepare_data(self) -> None:
        run, trainer = self.run, self.trainer
        datamodule = None if run.datamodule and run.datamodule.has_prepared_data else run.datamodule
        for owner in (datamodule, run.module):
            if owner is not None and trainer.local_rank == 0:
                if owner.prepare_data_per_node or trainer.node_rank == 0:
                    call(owner, "prepare_data")
        if datamodule is not None:
            datamodule.record_call("prepare_data")
        run.strategy.barrier()

    def _find_start(self, ckpt_path: str | None, own_last_fit: Any) -> Start | None:
        """Also settles the seed and the log folders, which are rank 0's on every rank."""
        run, trainer, fitting = self.run, self.trainer, self.fn == "fit"
        folders = [one for one in trainer.loggers if isinstance(one, FolderLogger)]
        start = None if own_last_fit is None else Start(own_last_fit)
        if ckpt_path is not None and trainer.is_global_zero:
            start = resuming.find_start(trainer, ckpt_path, fitting=fitting)
        if fitting and trainer.is_global_zero:
            if start is not None:
                resuming.continue_in_place(trainer, start)
            for folder in folders if start is None else ():
                folder.begin_afresh()
        if run.strategy.connected:
            versions = [one.version for one in folders] if trainer.is_global_zero else []
            start, run.seed, versions = run.strategy.broadcast((start, run.seed, versions))
            for folder, version in zip(folders, versions, strict=True):
                folder.use_version(version)
        if start is not None and fitting:
            run.progress.become(state.progress_in(start.saved))
        if start is not None and "treadle" in start.saved:
            run.progress.seed = start.saved["treadle"].get("seed", run.seed)
        elif fitting or not run.progress.total_batches:
            run.progress.seed = run.seed
        if fitting:
            run.seed = run.progress.seed
        run.start = start
        trainer.ckpt_path = start.path if start else None
        return start

    def _set_up(self, start: Start | None) -> None:
        run, module, datamodule = self.run, self.run.module, self.run.datamodule
        # The fit's seed on every rank, so that a random split is the same wherever it is made.
        run.reseed_batch(derive(run.progress.seed, "setup"), 0)
        if datamodule is not None:
            datamodule.set_up_once(self.fn, run.strategy.shard)
        run.hooks.fire("setup", self.fn)
        call(module, "configure_model")
        if run.precision == "64-true":
            module.double()
        if start is not None:
            state.restore_model(run, start.saved)
        if self.fn != "fit" and run.strategy.is_global_zero and self.fn != "predict":
            source = "its present weights" if start is None else f"the checkpoint {start.path}"
            messages.logger.info("Running %s on %s with %s", self.fn, type(module).__name__, source)
        self._place()
        for part in modules_in(module):
            part.trainer = self.trainer
            self._undo.callback(vars(part).__setitem__, "_run", part._run)
            vars(part)["_run"] = run

    def _place(self) -> None:
        """Move the module to this rank's device, until the run ends."""
        run, module, strategy = self.run, self.run.module, self.run.strategy
        if module._run is not None:  # A hook has started this run inside another.
            run.sharding = module._run.sharding
            return
        if strategy.connected:
            if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
                raise ConfigurationError(
                    "Lazy layers would start differently on each rank. Call the model once first."
                )
            strategy.copy_from_rank_zero(chain(module.parameters(), module.buffers()))
        self._undo.callback(module.to, module.device)
        if strategy.sharded:
            run.sharding = self._sharding = Sharding(module, strategy)
            self._undo.callback(self._sharding.close)
        module.to(strategy.root_device)
        if run.settings.sync_batchnorm and strategy.connected and self.fn == "fit":
            run.batch_norm = SharedBatchNorm(module)
            self._undo.callback(run.batch_norm.close)

    def _make_whole(self) -> None:
        run = self.run
        if run.sharding is not None and run.sharding is self._sharding:
            run.sharding.gather(run.update.optimizers if run.update else [])
            run.sharding.close()
            run.module.to(run.strategy.root_device)
            run.sharding = None

    def _resume(self, start: Start) -> None:
        run, own = self.run, start.saved.get("treadle", {})
        state.restore_training(run, start.saved)
        if "progress" in own:
            run.modes.restored = own["modes"]
            if start.path is None or (start.stays_in_place and self._is_finished(own)):
                own = {**own, "loggers": []}  # Later rows, such as a test's, are then to stay.
            state.restore_loop(run, own)
            state.restore_data(run, own)
        if start.path is not None and run.strategy.is_global_zero:
            step, epoch = run.progress.global_step, run.progress.epoch
            messages.logger.info("Resuming from step %d (epoch %d): %s", step, epoch, start.path)
        start.saved.clear()  # It is as large as the model and its optimizers.

    def _is_finished(self, own: dict[str, Any]) -> bool:
        """Whether the saved fit has reached this one's limits, and has nothing left to log."""
        progress, settings = self.run.progress, self.run.settings
        epochs = -1 if settings.max_epochs is None else settings.max_epochs
        at_limit = 0 <= settings.max_steps <= progress.global_step or 0 <= epochs <= progress.epoch
        return at_limit and (progress.phase == NEW or own.get("has_ended", False))

    def _log_hyperparameters(self) -> None:
        owners = [one for one in (self.run.datamodule, self.run.module) if one is not None]
        values = {k: v for one in owners if one._log_hparams for k, v in one.hparams.items()}
        for logger in self.trainer.loggers if values and self.trainer.is_global_zero else ():
            logger.log_hyperparams(values)

    def _tear_down(self) -> None:
        datamodule = self.run.datamodule
        if datamodule is not None and hook_table.defines(datamodule, "teardown"):
            call(datamodule, "teardown", self.fn)
            datamodule.record_call("teardown", self.fn)
        self.run.hooks.fire("teardown", self.fn)

    def _fail(self, error: BaseException) -> None:
        self.run.state.status, self.run.metrics.scope = Status.INTERRUPTED, None
        with suppress(Exception):  # The error at hand is the one to report.
            self.run.saver.writer.wait()
        self.run.hooks.fire("on_exception", error)
        with suppress(Exception):
            self._finalize_loggers("failed")

    def _finalize_loggers(self, status: str) -> None:
        for logger in self.trainer.loggers if self.trainer.is_global_zero else ():
            logger.finalize(status)
