"""`CSVLogger`: one row for each logged step or epoch, in metrics.csv."""

import csv
import io
import os
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Any

from treadle import storage
from treadle.loggers.folder import FolderLogger

_FLUSH_SECONDS = 5.0


class CSVLogger(FolderLogger):
    """Rows are written after `flush_logs_every_n_steps` of them, a few seconds, or a checkpoint."""

    FILE_PREFIX = "metrics.csv"

    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
    ) -> None:
        super().__init__(save_dir, name, version, prefix)
        self._flush_rows = flush_logs_every_n_steps
        self._flushed_at = monotonic()
        self._waiting: list[dict[str, Any]] = []
        self._columns: list[str] | None = None
        self._rows = 0

    @property
    def experiment(self) -> "CSVLogger":
        return self

    @property
    def metrics_file_path(self) -> str:
        return storage.join(self.log_dir, self.FILE_PREFIX)

    def _record(self, metrics: dict[str, float], step: int | None) -> None:
        self._waiting.append({**{_as_text(key): v for key, v in metrics.items()}, "step": step})
        if (
            len(self._waiting) >= self._flush_rows
            or monotonic() > self._flushed_at + _FLUSH_SECONDS
        ):
            self._flush()

    def _flush(self) -> None:
        rows, self._waiting, self._flushed_at = self._waiting, [], monotonic()
        if not rows:
            return
        known = self._open()
        columns = sorted({*known, *(name for row in rows for name in row)})
        if columns != known:
            self._rewrite(columns, self._rows)
        with self._path().open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, columns).writerows(rows)
        self._rows += len(rows)

    def _close(self) -> None:
        self._columns = None

    def _position(self) -> Any:
        return list(self._open()), self._rows

    def _rewind(self, position: Any) -> None:
        columns, rows = position
        if columns:
            self._rewrite(columns, rows)
        else:
            self._path().unlink(missing_ok=True)

    def _path(self) -> Path:
        return self._local_folder() / self.FILE_PREFIX

    def _open(self) -> list[str]:
        """The file's columns, reading it if this logger has not written it."""
        if self._columns is None:
            self._columns, self._rows = [], 0
            if self._path().exists():
                with self._path().open(newline="", encoding="utf-8") as file:
                    lines = csv.reader(file)
                    self._columns, self._rows = next(lines, []), sum(1 for _ in lines)
        return self._columns

    def _rewrite(self, columns: list[str], rows: int) -> None:
        """Replace the file with its first `rows` rows under new columns."""
        self._path().touch()
        with (
            self._path().open(newline="", encoding="utf-8") as old,
            storage.writing(old.name) as new,
        ):
            text = io.TextIOWrapper(new, newline="", encoding="utf-8")
            writer = csv.DictWriter(text, columns, extrasaction="ignore")
            writer.writeheader()
            self._columns, self._rows = columns, 0
            for row in islice(csv.DictReader(old), rows):
                writer.writerow(row)
                self._rows += 1
            text.detach()


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
