"""Run one stage, and publish its outputs only if it finished on inputs that stood still."""

import contextlib
import fcntl
import importlib
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml import YAML

from treadle import storage
from treadle.version import __version__
from treadle_tasks import dependencies, layout, lifetime, params
from treadle_tasks.errors import DataError, StageError, listing
from treadle_tasks.params import Params

_MODULES = {"validate": "evaluate", "test": "evaluate"}
_NOT_INPUTS = {"__pycache__", ".DS_Store", "Thumbs.db"}  # as in .dvcignore


@dataclass
class Job:
    """One run of a stage."""

    stage: str
    params: Params
    inputs: list[Path]
    staging: Path
    unfinished: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Closed when resume state has become useless: on publishing, or if an input file changed."""

    def output(self, path: Path) -> Path:
        """Where to write what is to be published as `path`."""
        (self.staging / path).parent.mkdir(parents=True, exist_ok=True)
        return self.staging / path

    def input_files(self) -> list[Path]:
        """Every file among the inputs, in a fixed order."""
        found = [path for path in self.inputs if path.is_file()]
        for folder in self.inputs:
            for parent, folders, names in os.walk(folder, followlinks=True):
                folders[:] = sorted(set(folders) - _NOT_INPUTS)
                found += [Path(parent, name) for name in sorted(set(names) - _NOT_INPUTS)]
        return found


def run_as_process(stage: str) -> None:
    """Run a stage as all that this process does."""
    lifetime.end_with_parent()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if stage not in ("prepare_data", "setup"):
        # OpenMP's long default spin makes a fit ten times slower when it has to share its cores.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        run(stage)
    except KeyboardInterrupt:
        print(f"The stage {stage} was interrupted.", file=sys.stderr)
        sys.exit(130)


def run(stage: str) -> None:
    """Run a stage in the working directory."""
    settings = params.load()
    job = Job(stage, settings, _inputs(stage, settings), layout.WORK / "staging" / stage)
    before = _signatures(job)
    work = importlib.import_module(f"treadle_tasks.stages.{_MODULES.get(stage, stage)}").run
    if stage == "fit" and os.environ.get("RANK", "0") != "0":
        work(job)  # one of a launcher's ranks; the first one publishes
        return
    with _staging(job):
        work(job)
        _check_unchanged(job, before)
        _publish(job.staging)
        job.unfinished.close()


def _inputs(stage: str, settings: Params) -> list[Path]:
    """The stage's dependencies, once it is certain that DVC watches all that it will read."""
    if layout.VERSION_PIN.exists():
        pinned = layout.VERSION_PIN.read_text().strip()
        if pinned != __version__:
            raise StageError(
                f"{layout.VERSION_PIN} names Treadle {pinned}, but {__version__} is installed. "
                f"Install {pinned}, or run `treadle refresh` to move the project to {__version__}."
            )
    source = settings.data.source or ""
    reads_s3 = stage == "prepare_data" and storage.is_remote(source)
    if reads_s3 and dependencies.pinned_source() != source.rstrip("/"):
        raise StageError(f"{source} is not pinned yet. Run `treadle refresh`, or `treadle run`.")

    def resolve(names: list[str]) -> list[Path]:
        return [Path(name.replace(dependencies.SOURCE_VARIABLE, source)) for name in names]

    needed = resolve(dependencies.files(stage, settings))
    for path in needed:
        if not path.exists():
            is_made = path.parts[:1] in (("data",), ("models",), ("reports",))
            remedy = "Run `dvc repro` or `dvc pull`" if is_made else f"Check {layout.PARAMS}"
            raise DataError(f"The stage {stage} reads {path}, which does not exist. {remedy}.")
    if not layout.PIPELINE.exists():
        return needed
    pipeline = dependencies.read_pipeline(Path(), YAML(typ="safe"))
    declared = resolve(pipeline["stages"][stage].get("deps", []))
    for path in needed:
        if not any(path.is_relative_to(dependency) for dependency in declared):
            raise StageError(
                f"The stage {stage} reads {path}, which {layout.PIPELINE} does not list, so "
                "changes to it would go unnoticed. Run `treadle refresh`, or `treadle run`."
            )
    return declared


def _signatures(job: Job) -> dict[Path, tuple[int, int, int]]:
    found = {}
    for path in job.input_files():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            found[path] = (status.st_size, status.st_mtime_ns, status.st_ino)
    return found


def _check_unchanged(job: Job, before: dict[Path, tuple[int, int, int]]) -> None:
    """DVC hashes a stage's inputs after it has run, so an edit meanwhile would falsify the lock."""
    changed = sorted({str(path) for path, _ in before.items() ^ _signatures(job).items()})
    if changed:
        job.unfinished.close()
    now = params.load()
    changed += [
        f"the section `{name}` of {layout.PARAMS}"
        for name in dependencies.SECTIONS[job.stage]
        if getattr(now, name) != getattr(job.params, name)
    ]
    if changed:
        raise StageError(
            f"The inputs of {job.stage} changed while it ran: {listing(changed, 5)}. "
            "Nothing was published; run it again."
        )


@contextlib.contextmanager
def _staging(job: Job) -> Iterator[None]:
    job.staging.parent.mkdir(parents=True, exist_ok=True)
    with job.staging.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for an earlier {job.stage} in this folder to end.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # some cluster file systems have no locks
        storage.remove_tree(job.staging)
        job.staging.mkdir()
        try:
            yield
        finally:
            storage.remove_tree(job.staging)


def _publish(staging: Path) -> None:
    for path in layout.outputs():
        if (staging / path).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                shutil.rmtree(path)
            shutil.move(staging / path, path)
