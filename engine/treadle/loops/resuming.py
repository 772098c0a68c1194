"""Which checkpoint a run starts from, and which folders it goes on writing to. Rank 0 decides."""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle import storage
from treadle.checkpoint import files
from treadle.checkpoint.latest import LAST, checkpoints_in, load_latest
from treadle.errors import CheckpointError
from treadle.loggers.folder import FolderLogger
from treadle.messages import logger

if TYPE_CHECKING:
    from treadle.trainer import Trainer


@dataclass
class Start:
    saved: dict[str, Any]
    path: str | None = None
    """`None` where a trainer continues its own last fit."""
    is_newest: bool = False
    is_named: bool = False
    """The user gave its path, and may do so again, so it is never deleted."""
    cut_off: frozenset[str] = frozenset()
    """Newer files that the stopped run left, which the resumed one may write again."""
    stays_in_place: bool = False
    """Whether the loggers go on in the folders that they had."""


def absolute(location: str | os.PathLike[str]) -> str:
    text = os.fspath(location)
    return text.rstrip("/") if storage.is_remote(text) else str(Path(text).expanduser().absolute())


def find_start(trainer: "Trainer", ckpt_path: str, *, fitting: bool) -> Start | None:
    if ckpt_path == "last":
        start = _latest(trainer, resumable=fitting)
        if start is None and not fitting:
            raise CheckpointError('ckpt_path="last", but there is no checkpoint. Give a path.')
        if start is None:
            logger.info("There is no checkpoint to resume from, so training starts afresh.")
            return None
    else:
        path = _best(trainer) if ckpt_path == "best" else absolute(ckpt_path)
        start = Start(files.load(path), path, is_named=ckpt_path != "best")
        if fitting and "save" in start.saved.get("treadle", {}):
            newest = checkpoints_in([posixpath.dirname(path)])[0][1]
            is_last = posixpath.basename(path) == LAST
            start.is_newest = is_last or newest == path or _was_written_with(start, newest)
    if fitting and "optimizer_states" not in start.saved:
        raise CheckpointError(
            f"{start.path} holds weights only, so a fit cannot resume from it. To start from "
            "those weights, use load_from_checkpoint."
        )
    return start


def continue_in_place(trainer: "Trainer", start: Start) -> None:
    """Go on in the same folders, if that overwrites nothing but what the kill cut off."""
    if not start.is_newest or start.path is None:
        return
    own, folder = start.saved.get("treadle", {}), posixpath.dirname(start.path)
    found = [path for _, path in checkpoints_in([folder])]
    start.cut_off = frozenset(found[: found.index(start.path)])
    save = own.get("save", {"paths": []})
    unmoved = start.path in save["paths"]
    if unmoved and not trainer.strategy.sharded:
        for path in save["paths"][save["paths"].index(start.path) + 1 :]:
            files.save(start.saved, path)
        for path in save["remove"]:
            files.remove(path)
    named = {
        absolute(one.given_dirpath) for one in trainer.checkpoint_callbacks if one.given_dirpath
    }
    continues = unmoved and folder in named
    for one, (_, state) in zip(trainer.loggers, own.get("loggers", []), strict=False):
        if isinstance(one, FolderLogger) and state and "version" in state:
            earlier = absolute(one.dir_of(state["version"]))
            continues = continues or folder == storage.join(earlier, "checkpoints")
            if continues and not one.has_fixed_version and storage.exists(earlier):
                one.use_version(state["version"])
            start.stays_in_place = absolute(one.log_dir) == earlier and storage.exists(earlier)


def _latest(trainer: "Trainer", *, resumable: bool) -> Start | None:
    callbacks = trainer.checkpoint_callbacks
    folders = [absolute(one.dirpath) for one in callbacks if one.dirpath]
    if not callbacks or not all(one.dirpath for one in callbacks):
        used = (folder for folder in _default_folders(trainer) if checkpoints_in([folder]))
        folders += [folder] if (folder := next(used, None)) else []
    found = load_latest(folders, resumable=resumable)
    return found and Start(found[1], found[0], is_newest=True)


def _default_folders(trainer: "Trainer") -> Iterator[str]:
    """Where runs like this one keep checkpoints, the newest run first."""
    first = trainer.logger
    if isinstance(first, FolderLogger) and not first.has_fixed_version:
        parents = [first.dir_of(version) for version in first.existing_versions()]
    else:
        parents = [trainer.log_dir]
    return (storage.join(absolute(parent), "checkpoints") for parent in parents)


def _best(trainer: "Trainer") -> str:
    callback = trainer.checkpoint_callback
    path = callback and callback.best_model_path
    if callback and not path and (start := _latest(trainer, resumable=False)) and start.path:
        state = start.saved.get("callbacks", {}).get(callback.state_key, {})
        if name := posixpath.basename(state.get("best_model_path", "")):
            path = storage.join(callback.dirpath or posixpath.dirname(start.path), name)
    if not path:
        raise CheckpointError(
            'ckpt_path="best", but no ModelCheckpoint has kept a checkpoint. Fit with '
            "checkpointing on, or give a path."
        )
    return path


def _was_written_with(start: Start, path: str) -> bool:
    """Whether `path` holds the same state, as last.ckpt does beside the ranked file."""
    try:
        other = files.load(path).get("treadle", {}).get("progress", {})
    except files.DamagedCheckpointError:
        return False
    own = start.saved["treadle"]["progress"]
    return all(other.get(name) == own[name] for name in ("seed", "total_batches", "global_step"))
