"""`Trainer`: takes a module and its data, and runs a loop on every rank."""

import copy
import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from treadle.callbacks import Callback, ModelCheckpoint, ModelSummary, ProgressBar
from treadle.datamodule import DataModule
from treadle.distributed.launch import on_every_rank
from treadle.distributed.strategy import Strategy
from treadle.errors import ConfigurationError
from treadle.hook_table import call
from treadle.loggers import CSVLogger, Logger
from treadle.loggers.base import SilentLogger
from treadle.loops import state
from treadle.loops.loaders import Loaders
from treadle.loops.precision import precision_name
from treadle.loops.progress import Progress, Status, TrainerState
from treadle.loops.resuming import absolute
from treadle.loops.run import Run
from treadle.loops.saving import SaveRequest, save_now
from treadle.loops.session import Session
from treadle.module import Module, modules_in
from treadle.profilers import Profiler, profiler_for
from treadle.readings import Readings
from treadle.settings import refuse_unknown, translate_lightning_1

PathLike = str | os.PathLike[str]
_Result = TypeVar("_Result")


class Trainer(Readings):
    """docs/engine-reference.md lists the arguments: those of `_configure`, and of `Settings`."""

    def __init__(self, **arguments: Any) -> None:
        arguments = translate_lightning_1(arguments)
        parts = list(inspect.signature(self._configure).parameters)
        settings = {name: value for name, value in arguments.items() if name not in parts}
        refuse_unknown(settings, parts)
        super().__init__(**settings)
        self.state = TrainerState()
        self.should_stop = False
        self.ckpt_path: str | None = None
        self.datamodule: DataModule | None = None
        self._passed_loaders: dict[str, Any] = {}
        self._earlier_loaders: dict[str, Any] = {}
        self.current_run, self._last_fit = None, None
        self._loaders, self._progress = {}, Progress()
        self._configure(**{name: arguments[name] for name in parts if name in arguments})

    def _configure(
        self,
        accelerator: str = "auto",
        devices: int | str | Sequence[int] = "auto",
        num_nodes: int = 1,
        strategy: str = "auto",
        precision: int | str | None = None,
        callbacks: Callback | Iterable[Callback] | None = None,
        logger: Logger | Iterable[Logger] | bool | None = None,
        profiler: Profiler | str | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | str | None = None,
        default_root_dir: PathLike | None = None,
    ) -> None:
        self.strategy = Strategy(strategy or "auto", accelerator, devices, num_nodes)
        self.precision = precision_name(precision, self.strategy.root_device)
        self.profiler = profiler_for(profiler)
        self.default_root_dir = absolute(default_root_dir or ".")
        if logger is None or logger is True:
            logger = CSVLogger(self.default_root_dir)
        self.loggers = [] if logger is False else _listed(logger, Logger)
        if self.fast_dev_run and self.loggers:
            self.loggers = [SilentLogger()]
        self.callbacks = _listed(callbacks, Callback)
        depth = -1 if enable_model_summary == "full" else 1
        self._add_default(ProgressBar, "enable_progress_bar", enable_progress_bar)
        self._add_default(ModelSummary, "enable_model_summary", enable_model_summary, depth)
        self._add_default(ModelCheckpoint, "enable_checkpointing", enable_checkpointing)

    def fit(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: DataModule | None = None,
        ckpt_path: PathLike | None = None,
    ) -> None:
        """Train. With `ckpt_path`, go on exactly where that checkpoint was taken."""
        model = self._attach(model, datamodule, train=train_dataloaders, val=val_dataloaders)
        last, own_last_fit = self._last_fit, None
        if ckpt_path is None and last and last.module is model and last.final_state:
            own_last_fit = state.collect(last)
        self.should_stop = False
        self._launch("fit", model, partial(Session.fit, own_last_fit=own_last_fit), ckpt_path)

    def validate(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        ckpt_path: PathLike | None = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
    ) -> list[dict[str, float]]:
        """One validation pass; one dict of results for each loader."""
        module, ckpt_path = self._to_evaluate(model, ckpt_path, datamodule, val=dataloaders)
        return self._launch(
            "validate", module, partial(Session.evaluate, verbose=verbose), ckpt_path
        )

    def test(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        ckpt_path: PathLike | None = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
    ) -> list[dict[str, float]]:
        """One test pass. With no model, it uses the fitted model's best checkpoint."""
        module, ckpt_path = self._to_evaluate(model, ckpt_path, datamodule, test=dataloaders)
        return self._launch("test", module, partial(Session.evaluate, verbose=verbose), ckpt_path)

    def predict(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: PathLike | None = None,
    ) -> list[Any] | None:
        """Each batch's output, on the CPU, in the data set's order. A list per loader if many."""
        module, ckpt_path = self._to_evaluate(model, ckpt_path, datamodule, predict=dataloaders)
        work = partial(Session.predict, keep=return_predictions is not False)
        return self._launch("predict", module, work, ckpt_path)

    def save_checkpoint(self, filepath: PathLike, weights_only: bool | None = False) -> None:
        """Write a checkpoint now. During a run on several ranks, all of them must call this."""
        if self.current_run is None:
            raise ConfigurationError("There is no model to save. Call fit, validate or test first.")
        run = self.current_run
        if self._last_fit is not None and self._last_fit.module is run.module:
            run = self._last_fit
        save_now(run, SaveRequest(absolute(filepath), weights_only=bool(weights_only)))
        self.strategy.barrier()

    def _add_default(self, kind: Callable[..., Callback], name: str, on: Any, *args: Any) -> None:
        given = any(isinstance(callback, kind) for callback in self.callbacks)  # type: ignore[arg-type]
        if on is False and given and kind is not ModelSummary:
            raise ConfigurationError(f"{name}=False, but such a callback is given. Drop either.")
        if on is not False and not given:
            self.callbacks.append(kind(*args))

    def _to_evaluate(
        self, model: Module | None, ckpt_path: PathLike | None, datamodule: Any, **loaders: Any
    ) -> tuple[Module, PathLike | None]:
        if model is None:
            if self.current_run is None:
                raise ConfigurationError("There is no model. Pass one, or call fit first.")
            model, best = self.current_run.module, self.checkpoint_callback
            was_fitted = self._last_fit is not None and self._last_fit.module is model
            if ckpt_path is None and was_fitted and best and best.best_model_path:
                ckpt_path = "best" if self.state.status != Status.RUNNING else None
        return self._attach(model, datamodule, **loaders), ckpt_path

    def _attach(self, model: Any, datamodule: DataModule | None, **loaders: Any) -> Module:
        """Remember the data for later calls, and point the module and data module here."""
        if isinstance(getattr(model, "_orig_mod", None), Module):
            model, self.compile = model._orig_mod, True
        if not isinstance(model, Module):
            raise ConfigurationError(
                f"The model must be a treadle.Module, and {type(model).__name__} is not."
            )
        first = next(iter(loaders))
        if isinstance(loaders[first], DataModule) and datamodule is None:
            datamodule, loaders[first] = loaders[first], None
        passed = {stage: given for stage, given in loaders.items() if given is not None}
        if datamodule is not None and (passed or not isinstance(datamodule, DataModule)):
            raise ConfigurationError("Pass either loaders or one treadle.DataModule, not both.")
        is_new, is_new_data = (
            model is not self.lightning_module,
            datamodule is not None or "train" in passed,
        )
        if is_new_data:
            self.datamodule = datamodule
        earlier = {} if is_new or is_new_data else {**self._earlier_loaders, **self._passed_loaders}
        self._earlier_loaders, self._passed_loaders = earlier, passed
        if is_new:
            own = _listed(call(model, "configure_callbacks"), Callback)
            replaced = {type(callback) for callback in own}
            self.callbacks = [*(one for one in self.callbacks if type(one) not in replaced), *own]
        return model

    def _launch(
        self, fn: str, module: Module, work: Callable[..., _Result], ckpt_path: PathLike | None
    ) -> _Result:
        job = partial(
            self._run, fn, module, work, None if ckpt_path is None else os.fspath(ckpt_path)
        )
        before = copy.copy(self.state), self.current_run, self.ckpt_path
        self.state.status, self.state.fn = Status.RUNNING, fn
        status = Status.INTERRUPTED
        try:
            result: _Result = on_every_rank(self.strategy, job)
            status = Status.FINISHED
            return result
        finally:
            if before[0].status == Status.RUNNING:  # Called from a hook, inside another run.
                vars(self.state).update(vars(before[0]))
                self.current_run, self.ckpt_path = before[1:]
            else:
                self.state.status, self.state.stage = status, None

    def _run(self, fn: str, module: Module, work: Any, ckpt_path: str | None) -> Any:
        """This rank's part of a call."""
        for part in modules_in(module):
            part.trainer = self
        if self.datamodule is not None:
            self.datamodule.trainer = self
        stages = {"fit": ("train", "val"), "validate": ("val",)}.get(fn, (fn,))
        loaders = {
            stage: Loaders(
                stage,
                self.strategy,
                self._passed_loaders.get(stage),
                self._earlier_loaders.get(stage),
            )
            for stage in stages
        }
        progress = Progress() if fn == "fit" else copy.copy(self._progress)
        self.current_run = Run(self, module, self.datamodule, loaders, progress)
        if fn == "fit":
            self._last_fit, self._progress = self.current_run, progress
        self._loaders.update(loaders)
        return work(Session(self.current_run, fn), ckpt_path)

    def __getstate__(self) -> dict[str, Any]:
        """A rank in a new process gets the trainer without its earlier runs."""
        return {**vars(self), "current_run": None, "_last_fit": None, "_loaders": {}}


def _listed(given: Any, kind: type) -> list[Any]:
    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    hook = "log_metrics" if kind is Logger else "state_key"
    for item in items:
        if isinstance(item, type) or not hasattr(item, hook):
            raise ConfigurationError(f"{item!r} is not a {kind.__name__}. Give an instance of one.")
    return items
