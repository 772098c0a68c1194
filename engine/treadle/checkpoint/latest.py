"""Finding the checkpoint that `ckpt_path="last"` means."""

import posixpath
from collections.abc import Iterable
from typing import Any

from treadle import storage
from treadle.checkpoint.files import DamagedCheckpointError, load
from treadle.errors import CheckpointError
from treadle.messages import logger

LAST = "last.ckpt"


def checkpoints_in(folders: Iterable[str]) -> list[tuple[float, str]]:
    """The time and path of each checkpoint, newest first."""
    found = {
        (entry.modified, storage.join(folder, entry.name))
        for folder in folders
        for entry in storage.walk(folder)
        if entry.name.endswith(".ckpt")
    }
    return sorted(found, reverse=True)


def load_latest(folders: Iterable[str], *, resumable: bool) -> tuple[str, dict[str, Any]] | None:
    """The newest good checkpoint in `folders`, and its path; `None` if they hold none at all."""
    candidates = checkpoints_in(folders)
    best: tuple[float, str, dict[str, Any]] | None = None
    for modified, path in candidates:
        # File times can tie, or be shuffled by a copy, so two more kinds of file get a look.
        is_last = posixpath.basename(path) == LAST
        if best is not None and modified < best[0] and not is_last:
            continue
        try:
            saved = load(path)
        except DamagedCheckpointError as error:
            logger.warning("%s Falling back to the previous good checkpoint.", error)
            continue
        if resumable and "optimizer_states" not in saved:
            continue
        related = best is None or modified == best[0] or _keeps(saved, best[1])
        if best is None or (related and _position(saved) > _position(best[2])):
            best = modified, path, saved
    if best is None and candidates:
        raise CheckpointError(
            f"None of the checkpoints in {posixpath.dirname(candidates[0][1])} can be resumed: "
            "they are damaged, or hold weights only. Move them away to start afresh."
        )
    return best and best[1:]


def _position(saved: dict[str, Any]) -> tuple[int, ...]:
    progress = saved.get("treadle", {}).get("progress", {})
    later = (progress.get(name, 0) for name in ("total_batches", "validated_at", "epoch", "phase"))
    return saved.get("global_step", 0), *later


def _keeps(saved: dict[str, Any], path: str) -> bool:
    """Whether `saved` was written after `path` by the same run."""
    states = (s for s in saved.get("callbacks", {}).values() if isinstance(s, dict))
    kept = (
        file for s in states for file in (*s.get("best_k_models", ()), s.get("best_model_path"))
    )
    return posixpath.basename(path) in {posixpath.basename(file) for file in kept if file}
