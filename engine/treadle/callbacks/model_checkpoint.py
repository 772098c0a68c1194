"""`ModelCheckpoint`: when to save, and which files to keep."""

import os
import posixpath
from datetime import timedelta
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from treadle import storage
from treadle.callbacks.base import Callback
from treadle.callbacks.naming import filled_name
from treadle.callbacks.ranking import Ranking, sign_of
from treadle.checkpoint.latest import LAST
from treadle.checkpoint.weights import weights_of
from treadle.errors import ConfigurationError
from treadle.loops.progress import BATCHES
from treadle.loops.resuming import absolute
from treadle.loops.saving import SaveRequest
from treadle.messages import logger
from treadle.metrics.series import as_tensor

if TYPE_CHECKING:
    from treadle.loops.run import Run


class ModelCheckpoint(Callback):
    """Saves after each validation, or each epoch if there is none, unless given other triggers.

    Triggers can be combined. docs/engine.md has the rules of ranking.
    """

    closing_order = 3
    CHECKPOINT_NAME_LAST = LAST.removesuffix(".ckpt")

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | None = None,
        save_top_k: int = 1,
        save_weights_only: bool = False,
        mode: str = "min",
        auto_insert_metric_name: bool = True,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        enable_version_counter: bool = True,
    ) -> None:
        if save_top_k < -1 or min(every_n_train_steps or 0, every_n_epochs or 0) < 0:
            raise ConfigurationError("save_top_k is -1 or more, and every_n_* is 0 or more.")
        if train_time_interval is not None and not isinstance(train_time_interval, timedelta):
            raise ConfigurationError("train_time_interval takes a datetime.timedelta.")
        self.dirpath = self.given_dirpath = None if dirpath is None else absolute(dirpath)
        self.filename, self.auto_insert_metric_name = filename, auto_insert_metric_name
        self.monitor, self.mode, self.verbose = monitor, mode, verbose
        self.save_last, self.save_top_k = save_last, save_top_k
        self.save_weights_only = save_weights_only
        self.save_on_train_epoch_end = save_on_train_epoch_end
        self.enable_version_counter = enable_version_counter
        self.every_n_train_steps, self.train_time_interval = (
            every_n_train_steps,
            train_time_interval,
        )
        by_batch = every_n_train_steps is not None or train_time_interval is not None
        self.every_n_epochs = int(not by_batch) if every_n_epochs is None else every_n_epochs
        self._forget()

    def _forget(self) -> None:
        self._ranking = Ranking(self.save_top_k, sign_of(self.mode))
        self._last_path = ""
        self._saved_at: tuple[int, int] | None = None
        self._step_seen = 0
        self._awaits_score = self._is_unprepared = False
        # Kept only so that a fit which a limit cut short has a best file. Resuming drops it.
        self._is_provisional = False
        self._leftovers: list[str] = []
        self._saved_before_close: list[SaveRequest] = []
        self._validated_weights: dict[str, Tensor] = {}
        self._timed_at = 0.0
        self._resumed_in: str | None = None
        self._wait_for_writer: Any = None

    # What it has kept. Asking for a path waits until that file is in place.

    @property
    def best_k_models(self) -> dict[str, Tensor]:
        self._settle()
        return {path: as_tensor(s) for path, s in self._ranking.kept.items() if s is not None}

    @property
    def best_model_path(self) -> str:
        self._settle()
        return next(iter(self._ranking.ordered()), "")

    @property
    def best_model_score(self) -> Tensor | None:
        score = self._ranking.kept.get(next(iter(self._ranking.ordered()), ""))
        return None if score is None else as_tensor(score)

    @property
    def last_model_path(self) -> str:
        self._settle()
        return self._last_path

    def _settle(self) -> None:
        if self._wait_for_writer is not None:
            self._wait_for_writer()

    # When it saves.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:
            return
        self._forget()
        self.dirpath = self.given_dirpath or storage.join(absolute(trainer.log_dir), "checkpoints")
        self._resumed_in = trainer.ckpt_path and posixpath.dirname(trainer.ckpt_path)
        self._wait_for_writer = trainer.current_run.saver.writer.wait

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._step_seen, self._timed_at = trainer.global_step, trainer.current_run.seconds
        is_first = self is trainer.checkpoint_callbacks[0]
        self._is_unprepared = is_first and not (self.save_weights_only or trainer.fast_dev_run)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *batch_and_more: Any) -> None:
        every, interval = self.every_n_train_steps, self.train_time_interval
        if self._is_unprepared and trainer.global_step > self._step_seen:
            self._is_unprepared = False
            trainer.current_run.saver.prepare()
        if not every and interval is None:
            return
        run, step = trainer.current_run, trainer.global_step
        due = bool(every and step != self._step_seen and not step % every)
        self._step_seen = step
        if interval is not None and run.seconds >= self._timed_at + interval.total_seconds():
            due, self._timed_at = True, run.seconds
        if due:
            before = len(run.saver.requests)
            self._save(run)
            if run.is_last_batch and (self.monitor is None or self._awaits_score):
                again = run.saver.requests[before:]
                self._saved_before_close = [SaveRequest(r.path, (), r.weights_only) for r in again]

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        run = trainer.current_run
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if self.monitor is not None and not run.may_log_at_epoch_end(self.monitor):
            self._require_monitor(run)
        due = self._is_due_epoch(run) and (run.is_last_batch or not self.save_on_train_epoch_end)
        if not due and not self._awaits_score:
            return
        if not run.is_last_batch:
            self._save(run)
        elif self.monitor is not None and run.has_epoch_end_hooks:
            # The save waits for the epoch's end, whose hooks might change what was measured.
            if (score := self._fresh_score(run)) is not None and self._ranking.admits(score):
                weights = weights_of(pl_module).items()
                self._validated_weights = {k: v.clone() for k, v in weights if torch.is_tensor(v)}

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        run = trainer.current_run
        self._require_monitor(run)
        validated = run.progress.validated_at == run.progress.total_batches
        value = run.metrics.measurement(self.monitor) if self.monitor else None
        scored = value is not None and not value.per_step and value.moment == run.progress.moment
        wanted = self.save_on_train_epoch_end
        wanted = scored or not run.validates if wanted is None else wanted
        early, self._saved_before_close = self._saved_before_close, []
        if (self._is_due_epoch(run) and (validated or wanted)) or (self._awaits_score and scored):
            self._save(run)
        if run.has_epoch_end_hooks:  # So that a resume need not run them with no batch before.
            run.saver.requests += early

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        run = trainer.current_run
        has_trained = run.progress.total_batches > 0 and not trainer.fast_dev_run
        unsaved = has_trained and self._saved_at != run.progress.moment and self.every_n_epochs == 1
        was_cut, has_none = run.progress.phase == BATCHES, not self._ranking.kept
        if unsaved and (has_none or (was_cut and self.monitor is None)):
            self._rank(run)
            self._is_provisional = self.monitor is not None and bool(self._ranking.kept)
        nothing_kept = unsaved and self.save_top_k != 0 and not self._ranking.kept
        if has_trained and (self.save_last or nothing_kept):
            self._request_last(run, self.save_weights_only)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._wait_for_writer = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, trainer.state.fn)

    def save_unranked(self, run: "Run") -> str:
        """Request a full last.ckpt, outside the ranking. Returns its path."""
        self._request_last(run, weights_only=False)
        return self._last_path

    def _is_due_epoch(self, run: "Run") -> bool:
        return bool(self.every_n_epochs) and not (run.progress.epoch + 1) % self.every_n_epochs

    def _require_monitor(self, run: "Run") -> None:
        if self.monitor is None or run.awaits_first_validation or run.settings.fast_dev_run:
            return
        if run.metrics.measurement(self.monitor) is None:
            raise run.never_logged(self.monitor, "ModelCheckpoint")

    def _fresh_score(self, run: "Run") -> float | None:
        """The monitored value, if it was measured on the present weights."""
        measurement = run.metrics.measurement(self.monitor or "")
        is_fresh = measurement is not None and measurement.moment == run.progress.moment
        return measurement.value if measurement and is_fresh else None

    # How it saves.

    def _save(self, run: "Run") -> None:
        if run.settings.fast_dev_run or self._saved_at == run.progress.moment:
            return
        self._rank(run)
        if self.save_last:
            self._request_last(run, self.save_weights_only)
        if type(self) is not ModelCheckpoint:  # Its hooks may go on to use the files.
            run.saver.flush()

    def _rank(self, run: "Run") -> None:
        validated, self._validated_weights = self._validated_weights, {}
        score = None if self.monitor is None else self._fresh_score(run)
        self._awaits_score = self.monitor is not None and score is None
        if self._awaits_score:
            return
        self._saved_at = run.progress.moment
        if not self._ranking.admits(score):
            return
        displaced = [*self._ranking.displaced(), *self._leftovers]
        path = self._free_path(run, displaced)
        undo = self._ranking.add(path, score)
        self._leftovers = []
        now = weights_of(run.module) if validated else {}
        changed = {k: v for k, v in validated.items() if not torch.equal(v, now[k])}
        named = run.start.path if run.start and run.start.is_named else None
        own = [old for old in displaced if old.startswith(f"{self.dirpath}/") and old != named]
        run.saver.requests.append(SaveRequest(path, own, self.save_weights_only, changed, undo))
        if self.verbose and run.strategy.is_global_zero:
            reason = "" if score is None else f" ({self.monitor} = {score:.5g})"
            logger.info("Step %d: saving %s%s", run.progress.global_step, path, reason)

    def _request_last(self, run: "Run", weights_only: bool) -> None:
        self._last_path = storage.join(self.dirpath or "", f"{self.CHECKPOINT_NAME_LAST}.ckpt")
        run.saver.requests.append(SaveRequest(self._last_path, weights_only=weights_only))

    def _free_path(self, run: "Run", displaced: list[str]) -> str:
        """A path that overwrites no kept file and no other run's. Rank 0's choice holds."""
        name = filled_name(self.filename or "{epoch}-{step}", run, self.auto_insert_metric_name)
        stem, path, exists = storage.join(self.dirpath or "", name), "", run.saver.writer.exists
        requested = {request.path for request in run.saver.requests}
        cut_off = run.start.cut_off if run.start else frozenset()
        for version in count() if run.strategy.is_global_zero else ():
            path = f"{stem}-v{version}.ckpt" if version else f"{stem}.ckpt"
            taken = path in self._ranking.kept or path in requested
            replaceable = path in displaced or not (version or self.enable_version_counter)
            if replaceable or not (taken or (path not in cut_off and exists(path))):
                break
        return run.strategy.broadcast(path)  # type: ignore[no-any-return]

    # Its own state.

    @property
    def state_key(self) -> str:
        names = ["monitor", "mode"]
        if self.monitor is None:
            names = ["filename", "save_top_k", "every_n_epochs", "every_n_train_steps"]
        return f"ModelCheckpoint{ {name: getattr(self, name) for name in names} }"

    def state_dict(self) -> dict[str, Any]:
        kept = self._ranking.kept
        return {
            "monitor": self.monitor,
            "dirpath": self.dirpath,
            "best_model_path": next(iter(self._ranking.ordered()), ""),
            "best_model_score": self.best_model_score,
            "best_k_models": {path: as_tensor(s) for path, s in kept.items() if s is not None},
            "last_model_path": self._last_path,
            "kept": dict(kept),
            "saved_at": self._saved_at,
            "awaits_score": self._awaits_score,
            "is_provisional": self._is_provisional,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "kept" not in state_dict:  # Lightning's, whose ranking starts anew.
            return
        moved = partial(self._relocated, state_dict["dirpath"])
        kept = {moved(path): score for path, score in state_dict["kept"].items()}
        if state_dict["is_provisional"]:
            self._leftovers = list(kept)
        else:
            self._ranking.kept, self._saved_at = kept, state_dict["saved_at"]
        self._awaits_score = state_dict["awaits_score"]
        self._last_path = state_dict["last_model_path"] and moved(state_dict["last_model_path"])

    def _relocated(self, saved_folder: str | None, path: str) -> str:
        """Where a kept file is now, if its folder was copied or moved."""
        if saved_folder == self.dirpath or not path.startswith(f"{saved_folder}/"):
            return path
        name = path.removeprefix(f"{saved_folder}/")
        places = (
            storage.join(folder, name) for folder in (self.dirpath, self._resumed_in) if folder
        )
        return next((place for place in places if storage.exists(place)), path)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_wait_for_writer": None}
