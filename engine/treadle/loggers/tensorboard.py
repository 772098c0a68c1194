"""`TensorBoardLogger`: event files, through torch's `SummaryWriter`."""

import os
from importlib.util import find_spec
from typing import Any

from treadle.errors import ConfigurationError
from treadle.loggers.base import Silent
from treadle.loggers.folder import FolderLogger
from treadle.utilities import is_rank_zero


class TensorBoardLogger(FolderLogger):
    """`experiment` is the `SummaryWriter`, for images, text and histograms."""

    FILE_PREFIX = "events.out.tfevents"

    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        default_hp_metric: bool = False,
    ) -> None:
        if default_hp_metric:
            raise ConfigurationError("No hp_metric is ever logged. Remove default_hp_metric.")
        if find_spec("tensorboard") is None:
            raise ConfigurationError("TensorBoardLogger needs TensorBoard: pip install tensorboard")
        super().__init__(save_dir, name, version, prefix)
        self._writer: Any = None

    @property
    def experiment(self) -> Any:
        if not is_rank_zero():
            return Silent()
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(self._local_folder()), flush_secs=5)
        return self._writer

    def _record(self, metrics: dict[str, float], step: int | None) -> None:
        writer = self.experiment
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    def _flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def _close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = None

    def _position(self) -> Any:
        return {file.name: file.stat().st_size for file in self._files()}

    def _rewind(self, position: Any) -> None:
        # Purging by step would miss values logged after the checkpoint under an earlier step.
        for file in self._files():
            if file.name not in position:
                file.unlink()
            elif file.stat().st_size > position[file.name]:
                os.truncate(file, position[file.name])
