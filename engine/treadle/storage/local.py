"""Files on a disk, replaced by rename."""

# pathlib would be a tenth of a small checkpoint's cost.
# ruff: noqa: PTH103, PTH108, PTH110, PTH118, PTH120, PTH123, PTH208

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from treadle.storage.base import Entry

_UNFINISHED = ".treadle-partial"
# torch.save makes many small writes, and after each system call its thread queues for the GIL.
_BUFFER_BYTES = 2**18


class LocalFiles:
    """The local backend. Unfinished files are hidden from its listings."""

    @contextmanager
    def writing(self, location: str, *, exclusive: bool) -> Iterator[IO[bytes]]:
        folder = os.path.dirname(location) or "."
        _make_ready(folder)
        with _unfinished_file(folder) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            (os.link if exclusive else os.replace)(file.name, location)
        _sync_folder(folder)

    def reading(self, location: str) -> IO[bytes]:
        return open(location, "rb")

    def exists(self, location: str) -> bool:
        return os.path.exists(location)

    def list_names(self, folder: str) -> list[str]:
        try:
            names = os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [name for name in names if not name.endswith(_UNFINISHED)]

    def walk(self, folder: str) -> Iterator[Entry]:
        for parent, _, names in os.walk(folder):
            for path in (Path(parent, name) for name in names if not name.endswith(_UNFINISHED)):
                with suppress(FileNotFoundError):  # Deleted since it was listed.
                    stat = path.stat()
                    tag = f"{stat.st_ino}-{stat.st_mtime_ns}-{stat.st_size}"
                    name = path.relative_to(folder).as_posix()
                    yield Entry(name, stat.st_size, stat.st_mtime, tag)

    def remove(self, location: str) -> None:
        _unlink(location)

    def remove_tree(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)


@contextmanager
def _unfinished_file(folder: str) -> Iterator[IO[bytes]]:
    """A new file, locked for as long as its writer lives, and deleted afterwards."""
    while True:
        path = os.path.join(folder, f".{os.urandom(8).hex()}{_UNFINISHED}")
        try:
            with open(path, "xb", _BUFFER_BYTES) as file:
                with suppress(OSError):  # Some cluster file systems have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX)
                # Another writer may have cleared it in the instant before it was locked.
                if os.path.exists(path):
                    yield file
                    return
        finally:
            _unlink(path)


def _make_ready(folder: str) -> None:
    """Make the folder, or delete what killed writers left: unfinished files that nobody locks."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        os.makedirs(folder, exist_ok=True)
        return
    for name in names:
        if name.endswith(_UNFINISHED):
            with suppress(OSError), open(os.path.join(folder, name), "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(file.name)


def _unlink(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
