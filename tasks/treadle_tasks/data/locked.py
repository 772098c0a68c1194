"""What a project's dvc.lock says of its model."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from treadle_tasks import layout
from treadle_tasks.errors import DataError


def hashes(root: Path, stage: str, kind: str) -> dict[str, str]:
    """The MD5 of each of a stage's `deps` or `outs`, by path; none if there is no lock."""
    entries = _entry(root, stage).get(kind, [])
    return {entry["path"]: entry["md5"] for entry in entries if "md5" in entry}


def _entry(root: Path, stage: str) -> dict[str, Any]:
    try:
        return dict(YAML(typ="safe").load((root / layout.LOCK).read_bytes())["stages"][stage])
    except (FileNotFoundError, KeyError, TypeError, YAMLError):
        return {}


def md5(path: Path) -> str | None:
    """A file's hash as DVC takes it; None if it is absent."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def inputs_of(model: Path, root: Path) -> dict[str, str]:
    """The hashes of what a model was trained from, if it is the one in the lock."""
    is_locked = hashes(root, "fit", "outs").get(layout.MODEL.as_posix()) == md5(model)
    return hashes(root, "fit", "deps") if is_locked else {}


def changed_inputs(model: Path, root: Path, but: Collection[str]) -> list[str]:
    """The files and parameters that the user has added to `fit`, and that have since changed."""
    ours = {path.as_posix() for path in (*layout.outputs(), layout.VERSION_PIN, layout.PARAMS)}
    added = {*hashes(root, "fit", "deps"), *_entry(root, "fit").get("params", ())} - {*ours, *but}
    if not (added and (root / ".dvc").is_dir() and inputs_of(model, root)):
        return []

    from dvc.repo import Repo

    with Repo(str(root)) as repo:
        deps = repo.stage.get_target(f"{root / layout.PIPELINE}:fit").deps
        return [
            one.def_path for one in deps if one.def_path in added and one.exists and one.status()
        ]


def require_prepared(model: Path, root: Path) -> None:
    """Stop unless the project's prepared data is what the model was trained on."""
    name = layout.PREPARED.as_posix()
    then, now = inputs_of(model, root).get(name), hashes(root, "prepare_data", "outs").get(name)
    if then is None or then != now or not (root / name).is_dir():
        raise DataError(
            f"prepare_data writes files, and those of the model's training are not in {name}. "
            "Train again with `treadle run`, or name files that are only the input in another "
            "form with `treadle predict --converted FILE`."
        )
