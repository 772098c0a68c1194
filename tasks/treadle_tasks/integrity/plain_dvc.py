"""Looking after a stage that DVC's own command runs, where Treadle has no say in what DVC does."""

import fcntl
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from dvc.stage.loader import StageLoader
from dvc.stage.serialize import to_single_stage_lockfile
from dvc.utils.serialize import load_yaml, modify_yaml
from dvc_data.hashfile.tree import Tree

from treadle_tasks import layout
from treadle_tasks.errors import DamageError
from treadle_tasks.integrity.cache import LISTING, Cache
from treadle_tasks.integrity.changes import DRIVEN
from treadle_tasks.integrity.inputs import Inputs
from treadle_tasks.lifetime import is_alive

_POLL_SECONDS = 0.005
_READ = ("cmd", "deps", "params")


class LockKeeper:
    """DVC hashes the inputs after the stage's process has ended. This corrects what it records."""

    def __init__(self, inputs: Inputs, dvc: psutil.Process) -> None:
        self._inputs = inputs
        self._stage = inputs.stage
        self._repo = inputs.cache.repo
        self._start = time.time()
        self._dvc = dvc
        self._stage.save_deps()
        entry = to_single_stage_lockfile(self._stage)
        self._read = {key: entry[key] for key in _READ if key in entry}

    def see_through(self) -> None:
        """Wait until DVC has hashed the inputs. If they have changed, lock those that were read."""
        while is_alive(self._dvc) and self._is_claimed():
            time.sleep(_POLL_SECONDS)
        if not any(changes := self._inputs.changes()):
            return
        with self._between_commands():
            self._inputs.cache.forget_runs(self._is_false)
            self._correct_lock()
            print(
                f"The inputs of {self._stage.name} changed as it ended: {changes}. "
                "It is stale; run `dvc repro` again.",
                file=sys.stderr,
                flush=True,
            )

    def _is_claimed(self) -> bool:
        """DVC claims a stage's outputs from before its command until it has saved the result."""
        try:
            return bool(_claimant(self._inputs) == self._dvc.pid)
        except ValueError:  # DVC is rewriting the file.
            return True

    @contextmanager
    def _between_commands(self) -> Iterator[None]:
        if self._repo.config["core"].get("hardlink_lock"):
            with self._repo.lock:
                yield
            return
        # DVC's way to wait is to try twice a second, which would let the next command in first.
        with Path(self._repo.lock.lockfile).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _is_false(self, run: Path) -> bool:
        if run.stat().st_mtime < self._start - 2:  # Some file systems round times down.
            return False
        entry = load_yaml(run)
        outs = {out["path"] for out in entry["outs"]}
        return outs == {out.def_path for out in self._stage.outs} and any(
            entry.get(key) != value for key, value in self._read.items()
        )

    def _correct_lock(self) -> None:
        with modify_yaml(layout.LOCK) as lock:
            entry = lock.get("stages", {}).get(self._stage.name)
            StageLoader.fill_from_lock(self._stage, entry)
            # Had DVC failed before it wrote the lock, the entry would be an earlier run's.
            if entry and not any(out.workspace_status() for out in self._stage.outs):
                entry.update(self._read)


def keeper(inputs: Inputs) -> LockKeeper | None:
    """For a stage that DVC's command is running."""
    if "DVC_STAGE" not in os.environ or DRIVEN in os.environ or os.environ.get("RANK", "0") != "0":
        return None
    _refuse_misread_folders(inputs.cache)
    for _ in range(100):
        with suppress(ValueError):  # Another DVC command is rewriting the file.
            pid = _claimant(inputs)
            return LockKeeper(inputs, psutil.Process(pid)) if pid else None
        time.sleep(_POLL_SECONDS)
    return None


def _claimant(inputs: Inputs) -> int | None:
    claims = json.loads(Path(inputs.cache.repo.tmp_dir, "rwlock").read_bytes())
    pid: int | None = claims.get("write", {}).get(inputs.stage.outs[0].fs_path, {}).get("pid")
    return pid


def _refuse_misread_folders(cache: Cache) -> None:
    """DVC checks out whatever a damaged listing says, and locks that as the stage's output."""
    objects, misread = cache.repo.cache.local, set()
    for path in Path(objects.path).glob(f"*/*{LISTING}"):
        name = path.parent.name + path.name
        with suppress(FileNotFoundError):
            if cache.hashes.of(str(path)) != name.removesuffix(LISTING):
                misread.add(_as_read(path))
                cache.has(objects, name)
    if not (names := set(filter(None, misread))):
        return
    cache.forget_runs(lambda run: any(name in run.read_text() for name in names))
    outs = [out for out in cache.repo.index.outs if out.hash_info.value in names]
    for out in outs:
        if not out.stage.cmd:
            raise DamageError(
                f"{out} was checked out from a damaged listing, so its files may have wrong names. "
                f"Compare it with its origin, and {out.stage.relpath} with the one in git."
            )
        objects.delete(out.hash_info.value)
        shutil.rmtree(out.fs_path)
    if outs:
        raise DamageError(f"{outs[0]} was damaged. Run `dvc repro`, which makes it again.")


def _as_read(listing: Path) -> str | None:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        tree: Any = Tree.from_list(json.loads(listing.read_bytes()))
        tree.digest()
        return str(tree.hash_info.value)
    return None
