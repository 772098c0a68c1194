"""Loggers that keep files in `save_dir/name/version_N`, on a disk or on S3."""

import json
import os
import re
import tempfile
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle import storage
from treadle.loggers.base import Logger, loggable
from treadle.utilities import is_rank_zero


class FolderLogger(Logger):
    """A subclass writes to a local folder, and says how far it has come and how to go back."""

    FILE_PREFIX: str
    """How the names of the files that hold its values begin."""

    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
    ) -> None:
        self.save_dir, self._name, self._prefix = os.fspath(save_dir), name or "", prefix
        self.has_fixed_version = version is not None
        self._version = version
        self._folder: Path | None = None
        self._spool: tempfile.TemporaryDirectory[str] | None = None

    @property
    def name(self) -> str:
        return self._name

    @property
    def root_dir(self) -> str:
        return storage.join(self.save_dir, self._name) if self._name else self.save_dir

    @property
    def version(self) -> int | str:
        if self._version is None:
            self._version = self._claim_version()
        return self._version

    @property
    def log_dir(self) -> str:
        return self.dir_of(self.version)

    def dir_of(self, version: int | str) -> str:
        folder = version if isinstance(version, str) else f"version_{version}"
        return storage.join(self.root_dir, folder) if folder else self.root_dir

    def existing_versions(self) -> list[int]:
        """The numbered runs in `root_dir`, newest first."""
        matches = (re.fullmatch(r"version_(\d+)", n) for n in storage.list_names(self.root_dir))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def use_version(self, version: int | str) -> None:
        """Continue in an earlier run's folder, or in the one that rank 0 has chosen."""
        if version != self._version:
            self._close()
            self._version, self._folder = version, None

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if is_rank_zero():
            start = f"{self._prefix}-" if self._prefix else ""
            numbers = {k: v if type(v) is int else float(v) for k, v in metrics.items()}
            self._record({k if k == "epoch" else start + k: v for k, v in numbers.items()}, step)

    def log_hyperparams(self, params: Any) -> None:
        if is_rank_zero():
            text = json.dumps(loggable(params), indent=2, default=str)  # JSON is also YAML.
            storage.write_bytes(storage.join(self.log_dir, "hparams.yaml"), f"{text}\n".encode())

    def save(self) -> None:
        self._flush()
        if self._folder is not None and storage.is_remote(self.log_dir):
            for file in self._files():
                storage.copy(file, storage.join(self.log_dir, file.name))

    def finalize(self, status: str) -> None:
        self.save()
        self._close()

    def begin_afresh(self) -> None:
        """Move another run's values out of a fixed folder, into `earlier/N`."""
        if self._folder is None and self.has_fixed_version:
            earlier = storage.join(self.log_dir, "earlier")
            target = storage.join(earlier, str(len(storage.list_names(earlier))))
            for name in self._names_in(self.log_dir):
                storage.copy(storage.join(self.log_dir, name), storage.join(target, name))
                storage.remove(storage.join(self.log_dir, name))

    def state_dict(self) -> dict[str, Any]:
        self.save()
        return {"version": self.version, "log_dir": self.log_dir, "position": self._position()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._flush()
        self._close()
        if not self._files():  # A new folder starts with a copy of the log so far.
            sources = (self.dir_of(state["version"]), state["log_dir"])
            self._fetch(next((s for s in sources if self._names_in(s)), self.log_dir))
        before = self._files()
        self._rewind(state["position"])
        for gone in set(before) - set(self._files()):
            storage.remove(storage.join(self.log_dir, gone.name))

    def __getstate__(self) -> dict[str, Any]:
        self.finalize("success")
        return {**vars(self), "_folder": None, "_spool": None}

    def _local_folder(self) -> Path:
        if self._folder is None:
            if storage.is_remote(self.log_dir):
                self._spool = tempfile.TemporaryDirectory(prefix="treadle-logs-")
                self._folder = Path(self._spool.name)
                self._fetch(self.log_dir)
            else:
                self._folder = Path(self.log_dir).absolute()
                self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder

    def _files(self) -> list[Path]:
        return sorted(self._local_folder().glob(f"{self.FILE_PREFIX}*"))

    def _names_in(self, folder: str) -> list[str]:
        return [name for name in storage.list_names(folder) if name.startswith(self.FILE_PREFIX)]

    def _fetch(self, folder: str) -> None:
        for name in self._names_in(folder):
            storage.copy(storage.join(folder, name), self._local_folder() / name)

    def _claim_version(self) -> int:
        """The next number. Making its folder keeps two runs that start together apart."""
        version = max(self.existing_versions(), default=-1) + 1
        while is_rank_zero() and not storage.is_remote(self.root_dir):
            Path(self.root_dir).mkdir(parents=True, exist_ok=True)
            try:
                Path(self.dir_of(version)).mkdir()
                break
            except FileExistsError:
                version += 1
        return version

    @abstractmethod
    def _record(self, metrics: dict[str, float], step: int | None) -> None: ...
    @abstractmethod
    def _flush(self) -> None: ...
    @abstractmethod
    def _close(self) -> None: ...
    @abstractmethod
    def _position(self) -> Any: ...
    @abstractmethod
    def _rewind(self, position: Any) -> None: ...
