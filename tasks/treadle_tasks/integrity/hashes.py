"""Files' true hashes.

DVC notes the hash that a file should have when it checks it out, and never reads it. Here a hash
is remembered only once the file has been read, and only until anything is done to the file.
"""

import os
import sqlite3
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from dvc_data.hashfile.hash import file_md5

_NOT_INPUTS = {"__pycache__", ".DS_Store", "Thumbs.db"}  # as in .dvcignore


class Hashes:
    """Reads each file once. The memory is a shortcut, so a full disk or a bad database is none."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._database = sqlite3.connect(folder / "treadle-hashes.db", timeout=30)
        self._new: dict[str, tuple[str, str]] = {}
        self._accepted: dict[tuple[str, str], str] = {}
        with suppress(sqlite3.Error):
            self._database.execute("PRAGMA synchronous = OFF")
            self._database.execute("CREATE TABLE IF NOT EXISTS hashes (file UNIQUE, stamp, value)")

    def of(self, path: str, algorithm: str = "md5") -> str:
        """The hash of a file's contents."""
        file, written, stamp = _describe(path, algorithm)
        known = self._new.get(file) or self._recall(file)
        if known and known[0] == stamp:
            return known[1]
        value = self._accepted.get((file, written)) or file_md5(path, name=algorithm)
        self._new[file] = (stamp, value)
        return value

    def accept(self, path: str, algorithm: str, value: str) -> None:
        """Take the hash of a file that DVC has just read, and may go on to link."""
        file, written, stamp = _describe(path, algorithm)
        self._accepted[file, written] = value
        self._new[file] = (stamp, value)

    def save(self) -> None:
        """Let other processes know what has been read."""
        with suppress(sqlite3.Error), self._database:
            rows = ((file, *known) for file, known in self._new.items())
            self._database.executemany("REPLACE INTO hashes VALUES (?, ?, ?)", rows)
            self._new.clear()

    def close(self) -> None:
        """Save, and close the database."""
        with closing(self._database):
            self.save()

    def _recall(self, file: str) -> tuple[str, str] | None:
        row = None
        with suppress(sqlite3.Error):
            query = "SELECT stamp, value FROM hashes WHERE file = ?"
            row = self._database.execute(query, [file]).fetchone()
        return row


def files_under(paths: Iterable[str]) -> list[str]:
    """Every file at or under these paths, in a fixed order. Links are followed, as readers do."""
    found = []
    for path in paths:
        if Path(path).is_file():
            found.append(path)
        for parent, folders, names in os.walk(path, followlinks=True):
            folders[:] = sorted(set(folders) - _NOT_INPUTS)
            found += [f"{parent}/{name}" for name in sorted(set(names) - _NOT_INPUTS)]
    return found


def _describe(path: str, algorithm: str) -> tuple[str, str, str]:
    """Which file it is, when it was written, and also its change time, which nobody can set."""
    status = Path(path).stat()
    written = f"{status.st_size} {status.st_mtime_ns}"
    file = f"{status.st_dev} {status.st_ino} {algorithm}"
    return file, written, f"{written} {status.st_ctime_ns}"
