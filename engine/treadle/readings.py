"""What callbacks and modules can read from the trainer."""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from treadle.callbacks import Callback, EarlyStopping, ModelCheckpoint, ProgressBar
from treadle.distributed.strategy import Strategy
from treadle.errors import ConfigurationError
from treadle.loggers import Logger
from treadle.loops.evaluation import sanity_limits
from treadle.loops.loaders import Loaders
from treadle.loops.optimizers import SchedulerConfig
from treadle.loops.progress import Progress, Status, TrainerState
from treadle.loops.run import Run
from treadle.settings import Settings


class Readings(Settings):
    """The read-only half of `Trainer`."""

    state: TrainerState
    strategy: Strategy
    callbacks: list[Callback]
    loggers: list[Logger]
    default_root_dir: str
    current_run: Run | None
    """The run under way, or else the last one. It is the engine's own, and may change."""
    _last_fit: Run | None
    _loaders: dict[str, Loaders]
    _progress: Progress

    # Position.

    @property
    def current_epoch(self) -> int:
        return self._progress.epoch

    @property
    def global_step(self) -> int:
        """Completed update rounds, however many optimizers take part."""
        return self._progress.global_step

    @property
    def is_last_batch(self) -> bool:
        """A stream is read ahead only when this asks, and only in one process."""
        if (run := self._last_fit) is None:
            return False
        sources = [] if run.strategy.connected else run.loaders["train"].sources
        return run.is_last_batch or any(source.has_run_out() for source in sources)

    @property
    def training(self) -> bool:
        return self.state.stage == "train"

    @property
    def sanity_checking(self) -> bool:
        return self.state.stage == "sanity_check"

    @property
    def validating(self) -> bool:
        return self.state.stage == "validate"

    @property
    def testing(self) -> bool:
        return self.state.stage == "test"

    @property
    def predicting(self) -> bool:
        return self.state.stage == "predict"

    @property
    def interrupted(self) -> bool:
        return self.state.status == Status.INTERRUPTED

    # Ranks.

    @property
    def global_rank(self) -> int:
        return self.strategy.global_rank

    @property
    def local_rank(self) -> int:
        return self.strategy.local_rank

    @property
    def node_rank(self) -> int:
        return self.strategy.node_rank

    @property
    def world_size(self) -> int:
        return self.strategy.world_size

    @property
    def is_global_zero(self) -> bool:
        return self.strategy.is_global_zero

    @property
    def num_devices(self) -> int:
        return len(self.strategy.devices)

    @property
    def num_nodes(self) -> int:
        return self.strategy.num_nodes

    # Logged values.

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        return self.current_run.metrics.callback_metrics() if self.current_run else {}

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        return self.current_run.metrics.logged_metrics() if self.current_run else {}

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        return self.current_run.metrics.progress_bar_metrics() if self.current_run else {}

    # Parts.

    @property
    def lightning_module(self) -> Any:
        return self.current_run and self.current_run.module

    @property
    def model(self) -> Any:
        return self.lightning_module

    @property
    def optimizers(self) -> list[Optimizer]:
        update = self._last_fit and self._last_fit.update
        return update.optimizers if update else []

    @property
    def lr_scheduler_configs(self) -> list[SchedulerConfig]:
        update = self._last_fit and self._last_fit.update
        return update.schedulers if update else []

    @property
    def checkpoint_callbacks(self) -> list[ModelCheckpoint]:
        return [one for one in self.callbacks if isinstance(one, ModelCheckpoint)]

    @property
    def checkpoint_callback(self) -> ModelCheckpoint | None:
        """The first that monitors a value, or else the first."""
        return min(self.checkpoint_callbacks, key=lambda one: one.monitor is None, default=None)

    @property
    def early_stopping_callback(self) -> EarlyStopping | None:
        return next((one for one in self.callbacks if isinstance(one, EarlyStopping)), None)

    @property
    def progress_bar_callback(self) -> ProgressBar | None:
        return next((one for one in self.callbacks if isinstance(one, ProgressBar)), None)

    @property
    def logger(self) -> Logger | None:
        return self.loggers[0] if self.loggers else None

    @logger.setter
    def logger(self, logger: Logger | None) -> None:
        self.loggers = [logger] if logger else []

    @property
    def log_dir(self) -> str:
        folder = getattr(self.logger, "log_dir", None)
        return folder if isinstance(folder, str) else self.default_root_dir

    # Data. Loaders are as the user gave them; a count is infinite where it is unknown.

    @property
    def train_dataloader(self) -> Any:
        return self._given("train")

    @property
    def val_dataloaders(self) -> Any:
        return self._given("val")

    @property
    def test_dataloaders(self) -> Any:
        return self._given("test")

    @property
    def predict_dataloaders(self) -> Any:
        return self._given("predict")

    @property
    def num_training_batches(self) -> int | float:
        return next(iter(self._counts("train")), 0)

    @property
    def num_val_batches(self) -> list[int | float]:
        return self._counts("val")

    @property
    def num_test_batches(self) -> list[int | float]:
        return self._counts("test")

    @property
    def num_predict_batches(self) -> list[int | float]:
        return self._counts("predict")

    @property
    def num_sanity_val_batches(self) -> list[int | float]:
        return _or_infinite(sanity_limits(self._last_fit)) if self._last_fit else []

    @property
    def estimated_stepping_batches(self) -> int | float:
        """The updates that the fit will make. It asks for the training loader if need be."""
        if self._last_fit is None:
            raise ConfigurationError("estimated_stepping_batches is known only once fit has begun.")
        if not self._loaders["train"].loaded:
            self._loaders["train"].load(self._last_fit)
        steps = math.inf if self.max_steps == -1 else self.max_steps
        if self.max_epochs in (None, -1) or self.num_training_batches == math.inf:
            return steps
        per_epoch = math.ceil(self.num_training_batches / self.accumulate_grad_batches)
        return min(steps, per_epoch * (self.max_epochs or 0))

    def _given(self, stage: str) -> Any:
        return self._loaders[stage].given if stage in self._loaders else None

    def _counts(self, stage: str) -> list[int | float]:
        return _or_infinite(self._loaders[stage].counts) if stage in self._loaders else []


def _or_infinite(counts: list[int | None]) -> list[int | float]:
    return [math.inf if count is None else count for count in counts]
