"""Reading and writing single checkpoint files."""

import os
import pickle
import zipfile
from typing import Any

import torch

from treadle import storage
from treadle.checkpoint import shards
from treadle.checkpoint.plain import revive
from treadle.checkpoint.snapshot import FORMAT_VERSION, Snapshots
from treadle.errors import CheckpointError

__all__ = ["FORMAT_VERSION", "DamagedCheckpointError", "load", "remove", "save", "write"]


class DamagedCheckpointError(CheckpointError):
    """The file is cut short or corrupt, or is not a checkpoint."""


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """There is no such file."""


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a checkpoint onto the CPU, joining its shards if it has any."""
    path = os.fspath(path)
    try:
        flat = _read(path)
    except FileNotFoundError:
        raise MissingCheckpointError(f"There is no checkpoint at {path}. Check the path.") from None
    if not isinstance(flat, dict) or not isinstance(flat.get("state_dict"), dict):
        raise DamagedCheckpointError(
            f"{path} is not a checkpoint: it has no 'state_dict'. Load bare weights with "
            "module.load_state_dict(torch.load(path))."
        )
    own = flat.get("treadle", {})
    if own.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {own['format_version']}, and this Treadle reads up to "
            f"{FORMAT_VERSION}. Upgrade Treadle."
        )
    if layout := own.pop("shards", None):
        files = [shards.shard_file(path, layout["token"], rank) for rank in range(layout["ranks"])]
        try:
            shards.join_into(flat, layout["paths"], [_read(file) for file in files])
        except FileNotFoundError:
            raise DamagedCheckpointError(
                f"{path} lacks some of its shards. Keep it with {shards.shard_folder(path)}."
            ) from None
    return revive(flat, own.pop("kinds", []))


def save(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Write a checkpoint, such as one from `load`, as one ordinary file."""
    write(Snapshots().take(checkpoint)[0], os.fspath(path))


def write(flat: object, path: str) -> None:
    try:
        with storage.writing(path) as file:
            torch.save(flat, file)
    except (OSError, RuntimeError) as error:
        # torch reports a full disk as a RuntimeError, raised while handling the OSError.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(
            f"Could not write the checkpoint {path}: {cause}. Earlier checkpoints are unharmed. "
            "Make sure that the folder is writable and has room."
        ) from error


def remove(path: str) -> None:
    storage.remove(path)
    storage.remove_tree(shards.shard_folder(path))


def _read(path: str) -> Any:
    try:
        with storage.reading(path) as file:
            # torch.load does not verify the checksums that torch.save writes.
            if (part := zipfile.ZipFile(file).testzip()) is not None:
                raise zipfile.BadZipFile(f"the checksum of {part} is wrong")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
    except IsADirectoryError:
        raise CheckpointError(f"{path} is a folder. Name a .ckpt file in it.") from None
    except pickle.UnpicklingError:
        raise DamagedCheckpointError(
            f"{path} holds pickled objects, which Treadle never loads. If you trust the file, "
            "open it with torch.load(weights_only=False) and save its plain parts again."
        ) from None
    except (storage.StorageError, FileNotFoundError, PermissionError):
        raise
    except (zipfile.BadZipFile, RuntimeError, EOFError, ValueError, OSError) as error:
        raise DamagedCheckpointError(
            f"{path} is truncated, corrupt or not a checkpoint ({str(error).splitlines()[0]}). "
            "Use an earlier checkpoint."
        ) from None
