"""What a project's dvc.lock says of its model. It is all that a model from before seals has."""

import hashlib
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from treadle_tasks import layout
from treadle_tasks.errors import DataError


def hashes(root: Path, stage: str, kind: str) -> dict[str, str]:
    """The MD5 of each of a stage's `deps` or `outs`, by path; none if there is no lock."""
    try:
        entries = YAML(typ="safe").load((root / "dvc.lock").read_bytes())["stages"][stage][kind]
        return {entry["path"]: entry["md5"] for entry in entries if "md5" in entry}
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
