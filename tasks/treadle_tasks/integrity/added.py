"""Data that `dvc add` tracks, as it is now: its `.dvc` file may be many rows behind."""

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
            stage.md5 = stage.compute_md5()
            text = dumps_yaml(to_single_stage_file(stage))
            storage.write_bytes(folder / stage.path_in_repo, text.encode())
        else:
            storage.copy(stage.path, folder / stage.path_in_repo)
        found["files"].append(stage.path_in_repo)
    return found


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
