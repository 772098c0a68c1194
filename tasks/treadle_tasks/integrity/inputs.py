"""All that DVC lists for a stage, as it is when the stage begins."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pprint import pformat
from typing import Any

from dvc.dvcfile import ProjectFile
from dvc.exceptions import DvcException
from dvc.stage.loader import StageLoader

from treadle.errors import ConfigurationError
from treadle_tasks import layout
from treadle_tasks.integrity.cache import Cache, opened
from treadle_tasks.integrity.changes import Changes
from treadle_tasks.integrity.hashes import files_under


class Inputs:
    """A stage's inputs, checked against their hashes. It tells whether they change from now on."""

    def __init__(self, cache: Cache, stage: Any) -> None:
        self.cache = cache
        self.stage = stage
        self._untouched = self._survey()
        files = files_of(stage)
        # DVC first hashes a dependency that is new to a lock in its old way, and forgets its notes.
        if any(dep.hash_name == "md5-dos2unix" for dep in stage.deps):
            cache.note_again(files)
        self._hashes = cache.verify(files)
        self._signatures = _signatures(files)
        self._values = _values(stage)
        self._parameter_files = _signatures([dep.fs_path for dep in stage.params])
        self._changed_values: set[tuple[str, str]] = set()

    def fingerprint(self) -> str:
        """A hash of the command, the parameters, and the dependencies' names and contents."""
        deps = {dep.def_path: self._contents(dep) for dep in _besides_parameters(self.stage)}
        self.cache.hashes.save()
        parts = [self.stage.cmd, deps, sorted(self._values.items())]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def look_at_parameters(self) -> None:
        """Called now and then, it also catches a value that is changed and changed back."""
        now = _signatures([dep.fs_path for dep in self.stage.params])
        if now != self._parameter_files:
            self._parameter_files = now
            with suppress(DvcException):  # An editor may be in the middle of writing the file.
                differing = _values(self.stage).items() - self._values.items()
                self._changed_values.update(name for name, _ in differing)

    def are_touched(self) -> bool:
        """Whether any file has been written to. It reads none, so it is quicker than `changes`."""
        return self._survey() != self._untouched

    def changes(self) -> Changes:
        """What is no longer as it was."""
        now = _signatures(files_of(self.stage))
        files = {path for path, _ in self._signatures.items() ^ now.items()}
        for path, noted in self._hashes.items():
            if path not in files and self.cache.hashes.of(path, noted.name) != noted.value:
                files.add(path)
        try:
            differing = {name for name, _ in _values(self.stage).items() ^ self._values.items()}
        except DvcException:
            differing = set(self._values)
        values = sorted(differing | self._changed_values)
        return Changes(sorted(os.path.relpath(path) for path in files), values)

    def ignored(self) -> list[str]:
        """The files among the dependencies that .dvcignore keeps out of their hashes."""
        local = (dep.fs_path for dep in _besides_parameters(self.stage) if dep.protocol == "local")
        return [path for path in files_under(local) if path not in self._signatures]

    def _survey(self) -> object:
        local = (dep.fs_path for dep in self.stage.deps if dep.protocol == "local")
        return _signatures(files_under(local))

    def _contents(self, dep: Any) -> object:
        if dep.protocol != "local":
            return dep.get_hash().value
        files = (path for path in files_under([dep.fs_path]) if path in self._signatures)
        return {path.removeprefix(dep.fs_path): self.cache.hashes.of(path) for path in files}


@contextmanager
def of_stage(name: str, needed: list[str]) -> Iterator[Inputs]:
    """The inputs of a stage in the working directory; where there is no dvc.yaml, `needed`."""
    try:
        with opened(git=False) as cache:
            pipeline = ProjectFile(cache.repo, str(layout.PIPELINE.resolve()))
            if layout.PIPELINE.exists():
                stage = pipeline.stages[name]
            else:
                stage = StageLoader.load_stage(pipeline, name, {"cmd": name, "deps": needed})
            yield Inputs(cache, stage)
    except DvcException as error:
        raise ConfigurationError(f"DVC: {error}") from None


def files_of(stage: Any) -> list[str]:
    """The files among a stage's dependencies, without its parameters' files."""
    local = [dep for dep in _besides_parameters(stage) if dep.protocol == "local"]
    is_ignored = stage.repo.dvcignore.is_ignored_file
    return [path for path in files_under(dep.fs_path for dep in local) if not is_ignored(path)]


def _besides_parameters(stage: Any) -> list[Any]:
    return [dep for dep in stage.deps if dep not in stage.params]


def _values(stage: Any) -> dict[tuple[str, str], str]:
    """By file and key. As text, since NaN is not equal to itself and 1 is equal to true."""
    return {
        (dep.def_path, str(key)): pformat(value)
        for dep in stage.params
        for key, value in dep.read_params().items()
    }


def _signatures(files: list[str]) -> dict[str, tuple[int, int, int]]:
    found = {}
    for path in files:
        with suppress(FileNotFoundError):
            status = Path(path).stat()
            found[path] = (status.st_size, status.st_mtime_ns, status.st_ino)
    return found
