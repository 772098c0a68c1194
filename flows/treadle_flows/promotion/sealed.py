"""A version's own code and learnt files: storing them, and laying them out to be used."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from treadle import storage
from treadle.errors import TreadleError
from treadle_flows.promotion import registry
from treadle_flows.promotion.registry import Registry, Version
from treadle_flows.runs import snapshot
from treadle_flows.runs.store import Store
from treadle_tasks import layout
from treadle_tasks.data import Prepared, locked

if TYPE_CHECKING:  # These import Prefect and torch, which take seconds.
    from treadle_flows.runs.deployed import DeployedRun
    from treadle_tasks.scoring import TrainedModel

_DATA_DIR = layout.PREPARED / "files"
# A larger dependency is taken for data, and not copied into every version.
_MOST_BYTES = 100 << 20


@dataclass(frozen=True)
class ModelFiles:
    """A checkpoint, and the folder with the code and files that belong to it."""

    path: Path
    home: Path
    name: str
    fetch_prepared: Callable[[], object] | None = None

    def load(self, use_gpu: bool = True) -> "TrainedModel":
        """The model, once it has given its stored outputs again."""
        from treadle_tasks.scoring import TrainedModel

        fetch = self.fetch_prepared
        return TrainedModel(
            self.path, self.home, name=self.name, fetch_prepared=fetch, use_gpu=use_gpu
        )


def pack(run: "DeployedRun", path: Path) -> None:
    """Archive what a user's own model needs in order to answer."""
    settings = run.params
    source = os.path.normpath(settings.data.source or "/")
    unneeded = {source, settings.model.init_from}
    named = [one for one in _dependencies(run.root) if one not in unneeded]
    files = [name for name in run.files if not Path(name).is_relative_to(source)]
    files += [one for one in named if _size(run.root / one) <= _MOST_BYTES]
    kept = Prepared(run.root / layout.PREPARED).manifest["kept"]
    files += [(_DATA_DIR / name).as_posix() for name in kept]
    snapshot.save(Store(str(path.parent), {}), path.name, run.root, files, run.checkout.credentials)


@contextmanager
def unpacked(models: Registry, version: Version, project: Path) -> Iterator[ModelFiles]:
    """The version's files. Its code lies in a fresh folder for as long as the block runs."""
    kept, name = project.resolve() / layout.WORK / "models", f"Version {version.version}"
    path = models.fetch_model(version, kept)
    if not version.is_custom:
        yield ModelFiles(path, project, name)
        return
    with tempfile.TemporaryDirectory(prefix="treadle-") as scratch:
        # With room above it, for dependencies such as ../vocabulary.txt.
        home = Path(scratch, "_", "_", "_", "project")
        if version.code_sha256:
            archive = models.fetch_checked(version, registry.CODE, version.code_sha256, kept)
            snapshot.restore(Store(str(kept), {}), archive.name, home)
        else:
            snapshot.restore(models.store, version.file(registry.SNAPSHOT), home)
        for one, digest in _dependencies(home).items():
            link, original = Path(os.path.normpath(home / one)), (project / one).resolve()
            if link.is_relative_to(scratch) and not link.exists():
                if original.is_dir() or locked.md5(original) == digest:
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(original)
        yield ModelFiles(path, home, name, partial(_fetch_data_dir, models, version, home))


def _dependencies(root: Path) -> dict[str, str]:
    """What the stages read besides each other's outputs, with the locked hashes."""
    ours = {path.as_posix() for path in (*layout.outputs(), layout.SOURCE_COPY)}
    found = {k: v for one in layout.STAGES for k, v in locked.hashes(root, one, "deps").items()}
    return {os.path.normpath(path): digest for path, digest in found.items() if path not in ours}


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else sum(one.size for one in storage.walk(path))


def _fetch_data_dir(models: Registry, version: Version, home: Path) -> None:
    """A version from before seals has its learnt files only among its prepared data."""

    def fetch(digest: str, path: Path) -> Path:
        with suppress(FileNotFoundError):
            url = models.store.remote["url"]
            storage.copy(storage.join(url, "files/md5", digest[:2], digest[2:]), path)
        if locked.md5(path) != digest.removesuffix(".dir"):
            raise TreadleError(
                f"prepare_data writes files, and those of version {version.version} are no longer "
                "whole in DVC's remote. Train a new version, or name files that are only the input "
                "in another form with `treadle predict --converted FILE`."
            )
        return path

    for entry in json.loads(fetch(version.data_hash, home / layout.WORK / "listing").read_bytes()):
        path = Path(os.path.normpath(home / layout.PREPARED / entry["relpath"]))
        if path.is_relative_to(home / _DATA_DIR):
            fetch(entry["md5"], path)
