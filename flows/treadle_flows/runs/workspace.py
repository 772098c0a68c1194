"""A folder that one run has to itself, set up as a DVC project without git."""

import itertools
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dvc.config import Config

from treadle_flows.runs.locks import try_lock
from treadle_tasks.orchestration.driver import Dvc
from treadle_tasks.orchestration.stage_tasks import log


@dataclass(frozen=True)
class Workspace:
    """The run's copy of the project, at `root`."""

    root: Path
    lock: int

    def dvc(self, environment: Mapping[str, str] | None = None, locks: Sequence[int] = ()) -> Dvc:
        """DVC for this folder. The folder stays taken for as long as a stage runs in it."""
        return Dvc(self.root, log, environment, [self.lock, *locks])

    def link(self, path: str, original: Path) -> None:
        """Show a file or folder at a relative path, in place of any copy."""
        link = Path(os.path.normpath(self.root / path))
        if link.resolve() == original.resolve():  # Inside a folder that is linked already.
            return
        if link.is_dir():
            shutil.rmtree(link)
        link.unlink(missing_ok=True)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(original)

    def complete(self, path: str, original: Path, but: Collection[str]) -> None:
        """Link what the workspace lacks of a file or folder, leaving the paths `but` to DVC."""
        if any(map(Path(path).is_relative_to, but)):
            return
        here = self.root / path
        if not here.exists():
            self.link(path, original.resolve())
        elif original.is_dir() and not here.is_symlink():
            # DVC does not look into a linked folder within a dependency, so files are linked.
            for entry in original.iterdir():
                inner = f"{path}/{entry.name}"
                if entry.is_dir() and not entry.is_symlink() and inner not in but:
                    (self.root / inner).mkdir(exist_ok=True)
                self.complete(inner, entry, but)


@contextmanager
def workspace(home: Path, cache: Path, depth: int = 0) -> Iterator[Workspace]:
    """An empty workspace under `home`, with room for paths that start with `depth` times `..`.

    Folders are numbered and used again. So the next run clears what a killed one left, and DVC,
    which remembers hashes by path, need not read unchanged data a second time.
    """
    slots = (home / str(number) for number in itertools.count())
    slot, lock = next((one, held) for one in slots if (held := try_lock(one / "lock")) is not None)
    tree = slot / "tree"
    try:
        shutil.rmtree(tree, ignore_errors=True)
        root = tree.joinpath(*["_"] * depth)
        _configure(root, cache, slot / "hashes")
        yield Workspace(root, lock)
    finally:
        shutil.rmtree(tree, ignore_errors=True)
        os.close(lock)


def _configure(root: Path, cache: Path, hashes: Path) -> None:
    (root / ".dvc/tmp").mkdir(parents=True)
    with Config(str(root / ".dvc")).edit("repo") as config:
        config["core"] = {"no_scm": True, "analytics": False, "site_cache_dir": str(hashes)}
        config["cache"] = {"dir": str(cache), "type": "reflink,hardlink,copy"}
    # DVC forgets a folder's hashes when this file's time changes.
    (root / ".dvc/tmp/btime").touch()
    os.utime(root / ".dvc/tmp/btime", (1, 1))
