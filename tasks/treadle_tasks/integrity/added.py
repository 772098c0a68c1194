"""Data that `dvc add` tracks, as it is now: its `.dvc` file may be many rows behind."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

from dvc.stage.serialize import to_single_stage_file
from dvc.utils.serialize import dumps_yaml

from treadle import storage
from treadle_tasks import layout
from treadle_tasks.errors import StageError
from treadle_tasks.integrity import transfer
from treadle_tasks.integrity.cache import Cache, unmendable

_TRIES = 3


def record(cache: Cache, folder: Path, wanted: list[str]) -> dict[str, list[str]]:
    """Write the project's `.dvc` files into a folder, brought up to date.

    What has changed goes into the cache, and so does all at, above or under the paths `wanted`.
    The project stays as it is. Returns the `files` written, and the wanted `data`.
    """
    found: dict[str, list[str]] = {"files": [], "data": []}
    for stage in cache.repo.index.stages:
        if stage.cmd or stage.path_in_repo == layout.SOURCE_PIN.as_posix():
            continue
        has_changed = False
        for out in (one for one in stage.outs if one.use_cache and one.exists):
            path = Path(out.fs_path).relative_to(cache.repo.root_dir)
            is_wanted = any(path.is_relative_to(p) or Path(p).is_relative_to(path) for p in wanted)
            before = out.hash_info
            if is_wanted or out.changed_checksum():
                _take(cache, out, path)
            has_changed |= out.hash_info != before
            found["data"] += [path.as_posix()] if is_wanted else []
        if has_changed:
            _write(stage, folder)
        else:
            storage.copy(stage.path, folder / stage.path_in_repo)
        found["files"].append(stage.path_in_repo)
    return found


def catch_up(cache: Cache, folder: Path) -> dict[str, list[str]]:
    """Write into a folder the `.dvc` files that are behind the lock, as release 0.1 left them.

    Returns the `files` written, and the data that is `lost`: what was read is nowhere to be had.
    """
    found: dict[str, list[str]] = {"files": [], "lost": []}
    index = cache.repo.index
    read = {dep.fs_path: dep for stage in index.stages if stage.cmd for dep in stage.deps}
    for out in (one for one in index.outs if one.use_cache and one.stage.is_data_source):
        dep, before = read.get(out.fs_path), (out.hash_info, out.meta)
        if not dep or dep.hash_info.name != out.hash_info.name or dep.hash_info == out.hash_info:
            continue
        path = Path(out.fs_path).relative_to(cache.repo.root_dir)
        out.hash_info, out.meta, out.obj = dep.hash_info, dep.meta, None
        if transfer.download(cache, out) or _take_beginning(out, path):
            _write(out.stage, folder)
            found["files"].append(out.stage.path_in_repo)
        else:
            out.hash_info, out.meta = before
            found["lost"].append(path.as_posix())
    return found


def _take_beginning(out: Any, path: Path) -> bool:
    """A file that has only grown since still begins with what was read."""
    if not (path.is_file() and out.meta.size):
        return False
    digest, left = hashlib.md5(usedforsecurity=False), out.meta.size
    with path.open("rb") as file, tempfile.NamedTemporaryFile() as part:
        while block := file.read(min(left, 1 << 20)):
            digest.update(block)
            left -= part.write(block)
        part.flush()
        if digest.hexdigest() == out.hash_info.value:
            out.cache.add(part.name, out.cache.fs, out.hash_info.value)
    return not out.changed_cache()


def _write(stage: Any, folder: Path) -> None:
    stage.md5 = stage.compute_md5()
    text = dumps_yaml(to_single_stage_file(stage))
    storage.write_bytes(folder / stage.path_in_repo, text.encode())


def _take(cache: Cache, out: Any, path: Path) -> None:
    for _ in range(_TRIES):
        out.save()
        if transfer.secure(out):
            return
        if not out.changed_checksum():  # Nobody is writing to it, so it is not what DVC thinks.
            if transfer.download(cache, out):
                return
            raise unmendable(out, path)
    raise StageError(f"{path} keeps changing. Try again when it has been written.")
