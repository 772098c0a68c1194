"""The files that a user's `prepare_data` writes: learnt from the data, or converted from it."""

import fnmatch
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from treadle import storage
from treadle_tasks.errors import DataError, listing

_EARLIER_NS = 10**10

Hashes = dict[str, str | None]
"""By name within `data_dir`; None for a file that is not there."""


def place(source: Path, target: Path) -> None:
    """Copy a file into `data_dir`. It is dated back, so that `watching` sees the quickest edit."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    earlier = target.stat().st_mtime_ns - _EARLIER_NS
    os.utime(target, ns=(earlier, earlier))


@contextmanager
def watching(folder: Path) -> Iterator[list[str]]:
    """A list that, after the block, names the files which it has written or deleted."""
    before = set(storage.walk(folder))
    changed: list[str] = []
    yield changed
    changed += sorted({entry.name for entry in before ^ set(storage.walk(folder))})


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """The names that a pattern such as `*.npy` matches, or that lie in a folder which it does."""
    wanted = [os.path.normpath(one) + ending for one in patterns for ending in ("", "/*")]
    return [name for name in names if any(fnmatch.fnmatchcase(name, one) for one in wanted)]


def hashes(folder: Path, names: Iterable[str]) -> Hashes:
    """What these files hold now."""
    return {name: sha256(folder / name) if (folder / name).is_file() else None for name in names}


def sha256(path: Path) -> str:
    """A file's hash."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class TrainingFiles:
    """A model's `data_dir` as it was in training, as far as that is kept in `folder`."""

    def __init__(self, folder: Path, made: Hashes | None, fetch: Callable[[], object]) -> None:
        """A model from before seals has no list `made`. `fetch` then fills the whole folder."""
        self.folder, self.is_listed, self.made = folder, made is not None, made or {}
        self._fetch = cache(fetch)

    def names(self, pattern: str) -> list[str]:
        """The files that a pattern for learnt files stands for."""
        if self.is_listed:
            names = [name for name, digest in self.made.items() if digest]
        else:
            self._fetch()
            names = [entry.name for entry in storage.walk(self.folder)]
        if not (found := matching(names, [pattern])):
            raise DataError(
                f"In training, prepare_data wrote no file {pattern!r}. "
                f"It wrote {listing(names, 10) or 'none'}."
            )
        return found

    def hash(self, name: str) -> str | None:
        """What a file held; None if `prepare_data` made none of this name."""
        if self.is_listed:
            return self.made.get(name)
        self._fetch()
        return hashes(self.folder, [name])[name]

    def path(self, name: str) -> Path:
        """Where a file is, once it is known to be the one from training."""
        if hashes(self.folder, [name])[name] != self.hash(name):
            raise DataError(
                f"The model learnt {name}, and that file is gone or has changed. List it in "
                "data.learnt, and train again with `treadle run`."
            )
        return self.folder / name
