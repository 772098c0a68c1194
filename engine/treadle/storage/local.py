"""Files on a disk, replaced by rename."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from treadle.storage.base import Entry

_UNFINISHED = ".treadle-partial"


class LocalFiles:
    """The local backend. Unfinished files are hidden from its listings."""

    @contextmanager
    def writing(self, location: str, *, exclusive: bool) -> Iterator[IO[bytes]]:
        target = Path(location)
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(target.parent)
        with _unfinished_file(target.parent) as (path, file):
            yield file
            file.flush()
            os.fsync(file.fileno())
            if exclusive:
                os.link(path, target)
            else:
                path.replace(target)
        _sync_folder(target.parent)

    def reading(self, location: str) -> IO[bytes]:
        return Path(location).open("rb")

    def exists(self, location: str) -> bool:
        return Path(location).exists()

    def list_names(self, folder: str) -> list[str]:
        try:
            names = [path.name for path in Path(folder).iterdir()]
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
        Path(location).unlink(missing_ok=True)

    def remove_tree(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)


@contextmanager
def _unfinished_file(folder: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    """A new file, locked for as long as its writer lives, and deleted afterwards."""
    while True:
        path = folder / f".{os.urandom(8).hex()}{_UNFINISHED}"
        try:
            with path.open("xb") as file:
                with suppress(OSError):  # Some cluster file systems have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX)
                # Another writer may have cleared it in the instant before it was locked.
                if path.exists():
                    yield path, file
                    return
        finally:
            path.unlink(missing_ok=True)


def _clear_abandoned(folder: Path) -> None:
    """Delete what killed writers left: unfinished files that nobody has locked."""
    for path in folder.glob(f".*{_UNFINISHED}"):
        with suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
