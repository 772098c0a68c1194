"""Snapshots: which of a project's files a run takes, and the archives that carry them."""

import gzip
import os
import tarfile
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from treadle import storage
from treadle.errors import ConfigurationError
from treadle_flows.runs.checkout import Checkout
from treadle_flows.runs.credentials import Credentials
from treadle_flows.runs.store import Store
from treadle_tasks import dependencies, layout
from treadle_tasks.params import Params

PIPELINE_FILES = (
    ".dvcignore",
    *map(str, (layout.LOCK, layout.PARAMS, layout.PIPELINE, layout.VERSION_PIN, layout.SOURCE_PIN)),
)


def declared_inputs(root: Path, params: Params) -> list[str]:
    """The relative paths that stages read and no stage writes."""
    read = {path for stage in layout.STAGES for path in dependencies.files(stage, params, root)}
    written = {layout.SOURCE_COPY.as_posix()} if _has_pinned_source(params) else set()
    try:
        pipeline = YAML(typ="safe", pure=True).load((root / layout.PIPELINE).read_bytes())
        stages = pipeline["stages"].values()
        for part in (pipeline, *stages):  # `FILE:KEY` takes a part of a file.
            read.update(one.partition(":")[0] for one in part.get("vars", []) if type(one) is str)
        for stage in stages:
            read.update(stage.get("deps", []))
            read.update(*(files for files in stage.get("params", []) if type(files) is dict))
            for entry in (e for kind in ("outs", "metrics", "plots") for e in stage.get(kind, [])):
                written.update([entry] if isinstance(entry, str) else entry)
    except (YAMLError, KeyError, TypeError, AttributeError):
        raise ConfigurationError(
            f"{layout.PIPELINE} cannot be read. `dvc status` says what is wrong with it."
        ) from None
    read.add(params.data.source or "")
    return sorted(
        os.path.normpath(path)
        for path in read
        if path
        and not ("${" in path or "://" in path or Path(path).is_absolute())
        and not any(map(Path(path).is_relative_to, written))
    )


def select(checkout: Checkout, params: Params) -> list[str]:
    """A run's files: those in git, and untracked ones that the pipeline names, but for its data."""
    source = os.path.normpath(params.data.source or ".")
    inputs = declared_inputs(checkout.root, params)
    named = [path for path in inputs if path != source and not path.startswith("..")]
    files = {*checkout.tracked_files(), *PIPELINE_FILES}
    files.update(checkout.untracked_files([*PIPELINE_FILES, *named]))
    # Code is copied even if git ignores it, since a version must hold what it ran.
    code = (path for path in named if path.endswith(".py"))
    files.update(path for path in code if not {*map(str, Path(path).parents)} & {*inputs})
    # git lists a link to a folder as one file. A run links it again if a stage reads it.
    root, credentials = checkout.root, checkout.credentials
    return sorted(n for n in files if not (credentials.include(root, n) or (root / n).is_dir()))


def save(
    store: Store, name: str, folder: Path, paths: Iterable[str], credentials: Credentials
) -> None:
    """Put the files at or under `paths` into the store as one archive. Links are followed."""
    with tempfile.NamedTemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1, dereference=True) as archive:
            files = {found for path in paths for found in _files(folder, path)}
            for path in sorted(one for one in files if not credentials.include(folder, one)):
                archive.add(folder / path, arcname=path)
        file.flush()
        store.upload(Path(file.name), name)


def restore(store: Store, name: str, folder: Path) -> None:
    """Unpack an archive from the store."""
    with tempfile.TemporaryDirectory() as scratch:
        store.download(name, Path(scratch, "archive"))
        try:
            with gzip.open(Path(scratch, "archive")) as file:
                while file.read(1 << 20):  # tarfile stops short of the checksum at the end.
                    pass
        except (gzip.BadGzipFile, zlib.error, EOFError):
            raise store.damaged(name) from None
        with tarfile.open(Path(scratch, "archive")) as archive:
            archive.extractall(folder, filter="data")


def _files(folder: Path, path: str) -> Iterator[str]:
    if Path(path).is_absolute() or path.startswith(".."):
        return  # Outside the project, so each machine must have its own.
    if (folder / path).is_file():
        yield path
    for entry in storage.walk(folder / path):
        yield f"{path}/{entry.name}"


def _has_pinned_source(params: Params) -> bool:
    return storage.is_remote(params.data.source or "")
