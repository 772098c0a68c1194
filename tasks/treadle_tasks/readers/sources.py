"""What all readers share: finding a source's files, its own splits, and showing progress."""

import os
import re
import sys
import time
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from treadle_tasks.data import Array, Json, Prepared, Role, write_json
from treadle_tasks.errors import DataError, listing

_ROLES = {
    "train": Role.TRAIN,
    "training": Role.TRAIN,
    "val": Role.VALIDATION,
    "valid": Role.VALIDATION,
    "validation": Role.VALIDATION,
    "test": Role.TEST,
    "testing": Role.TEST,
    "t10k": Role.TEST,
}
_LITTER = re.compile(r"\.|~\$|(__MACOSX|@eaDir|Thumbs\.db|desktop\.ini)$", re.IGNORECASE)
# Among hidden files, which some formats (such as Zarr) need.
_HIDDEN_LITTER = re.compile(r"\._|\.(DS_Store|git|ipynb_checkpoints)$")


class Source:
    """A file, or a folder's files, without what systems and editors leave lying about."""

    def __init__(self, path: Path, *, hidden: bool = False) -> None:
        def is_kept(name: str) -> bool:
            return not (_HIDDEN_LITTER if hidden and name[0] == "." else _LITTER).match(name)

        if not path.exists():
            raise DataError(f"There is nothing at {path}.")
        self.path = path
        self.root = path if path.is_dir() else path.parent
        self.folders: list[str] = []
        self.names = [] if path.is_dir() else [path.name]
        for parent, folders, names in os.walk(path, followlinks=True):
            inside = Path(parent).relative_to(path).as_posix()
            prefix = "" if inside == "." else f"{inside}/"
            folders[:] = [name for name in folders if is_kept(name)]
            self.folders += [prefix + name for name in folders]
            self.names += [prefix + name for name in names if is_kept(name)]
        self.names.sort()

    def select(self, endings: Collection[str], kind: str) -> list[str]:
        """The files with one of these endings, in any letter case. The rest are mentioned."""
        endings = tuple(endings)
        chosen = [name for name in self.names if name.lower().endswith(endings)]
        if not chosen:
            raise DataError(
                f"There are no {kind} at {self.path}. Expected files that end in "
                f"{listing(list(endings))}; for another kind of data, choose another recipe."
            )
        if others := [name for name in self.names if not name.lower().endswith(endings)]:
            print(f"Passed over, as they are not {kind}: {listing(others, 5)}.")
        return chosen


def role_of_word(word: str) -> Role | None:
    """The split that a folder's or file's name stands for, if any."""
    return _ROLES.get(word.lower())


def role_of_path(name: str, *, whole: bool = False) -> Role | None:
    """The split named by a whole part of a path, as in v2/test/a.csv, or else by a word in one."""
    *folders, last = name.split("/")
    words = [*folders, last.partition(".")[0], *([] if whole else re.split(r"[\W_]+", name))]
    return next((role for role in map(role_of_word, words) if role is not None), None)


def roles_of_files(names: list[str]) -> Array:
    """A source's own splits: folders named train, val and test, or files such as cars_test.csv."""
    roles = [role_of_path(name) for name in names]
    if Role.TRAIN not in roles:  # then test_results.csv is just a name, but test.csv is not
        roles = [role_of_path(name, whole=True) for name in names]
        if None not in roles:
            return np.zeros(len(names), np.int8)
    return np.array([role or Role.TRAIN for role in roles], np.int8)


def count_rows(counts: Iterable[int]) -> dict[str, Array]:
    """The arrays `file` and `row` for files that hold this many samples each, in order."""
    sizes = list(counts)
    return {
        "file": np.repeat(np.arange(len(sizes), dtype=np.int32), sizes),
        "row": np.concatenate([np.arange(1, size + 1, dtype=np.int32) for size in sizes]),
    }


def finish(folder: Path, manifest: Json, files: list[str], **arrays: Array) -> Prepared:
    """Write the last of a folder of prepared data."""
    write_json(folder / "files.json", files, indent=0)
    return Prepared.write(folder, manifest, **arrays)


class Progress:
    """Says how far a long job has come: in place on a terminal, else a line now and then."""

    def __init__(self, doing: str, total: int) -> None:
        self._doing, self._total, self._done = doing, total, 0
        self._in_place = sys.stdout.isatty()
        self._interval = 0.2 if self._in_place else 2.0
        self._due = time.monotonic() + self._interval
        self._shown = False

    def advance(self, count: int = 1) -> None:
        """Count finished items."""
        self._done = min(self._total, self._done + count)
        finished = self._done >= self._total
        if time.monotonic() >= self._due or (finished and self._shown):
            end = "\r" if self._in_place and not finished else "\n"
            share = self._done / self._total
            print(f"{self._doing}: {self._done:,} of {self._total:,} ({share:.0%})", end=end)
            self._due, self._shown = time.monotonic() + self._interval, not finished
