"""Run one stage, and publish its outputs only if it finished on inputs that stood still."""

import contextlib
import fcntl
import importlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ruamel.yaml import YAML

from treadle import storage
from treadle.version import __version__
from treadle_tasks import dependencies, layout, lifetime, params
from treadle_tasks.errors import DataError, StageError
from treadle_tasks.integrity.changes import Changes
from treadle_tasks.integrity.witness import Witness
from treadle_tasks.params import Params

if TYPE_CHECKING:
    from treadle_tasks.integrity.inputs import Inputs

_MODULES = {"validate": "evaluate", "test": "evaluate"}


@dataclass
class Job:
    """One run of a stage."""

    stage: str
    params: Params
    inputs: "Inputs | Witness"
    unfinished: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Closed when resume state has become useless: on publishing, or if an input changed."""

    @property
    def staging(self) -> Path:
        """Holds the outputs until they are published."""
        return layout.WORK / "staging" / self.stage

    def output(self, path: Path) -> Path:
        """Where to write what is to be published as `path`."""
        (self.staging / path).parent.mkdir(parents=True, exist_ok=True)
        return self.staging / path


def run_as_process(stage: str) -> None:
    """Run a stage as all that this process does."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if stage not in ("prepare_data", "setup"):
        # OpenMP's long default spin makes a fit ten times slower when it has to share its cores.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        settings = params.load()
        witness = Witness(stage, _needed(stage, settings))
        lifetime.end_with_parent()
        work = _work(stage)
        witness.wait()
        _run(work, Job(stage, settings, witness))
        witness.published()
    except KeyboardInterrupt:
        print(f"The stage {stage} was interrupted.", file=sys.stderr)
        sys.exit(130)


def run(stage: str) -> None:
    """Run a stage in the working directory, and in this process alone."""
    from treadle_tasks.integrity.inputs import of_stage

    settings = params.load()
    with of_stage(stage, _needed(stage, settings)) as inputs:
        _run(_work(stage), Job(stage, settings, inputs))


def _work(stage: str) -> Callable[[Job], None]:
    module = importlib.import_module(f"treadle_tasks.stages.{_MODULES.get(stage, stage)}")
    work: Callable[[Job], None] = module.run
    return work


def _run(work: Callable[[Job], None], job: Job) -> None:
    if job.stage == "fit" and os.environ.get("RANK", "0") != "0":
        work(job)  # one of a launcher's ranks; the first one publishes
        return
    with _staging(job):
        work(job)
        _check_unchanged(job, job.inputs.changes())
        _publish(job.staging)
        job.unfinished.close()


def _needed(stage: str, settings: Params) -> list[str]:
    """What the stage will read, once it is certain that DVC watches it all."""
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
    if layout.PIPELINE.exists():
        pipeline = dependencies.read_pipeline(Path(), YAML(typ="safe"))
        declared = resolve(pipeline["stages"][stage].get("deps", []))
        for path in needed:
            if not any(_covers(dependency, path) for dependency in declared):
                raise StageError(
                    f"The stage {stage} reads {path}, which {layout.PIPELINE} does not list, so "
                    "changes to it would go unnoticed. Run `treadle refresh`, or `treadle run`."
                )
    return list(map(str, needed))


def _covers(dependency: Path, path: Path) -> bool:
    """DVC does not look into a linked folder within a dependency."""
    between = (one for one in (path, *path.parents) if dependency in one.parents)
    is_linked = any(one.is_symlink() and one.is_dir() for one in between)
    return path.is_relative_to(dependency) and not is_linked


def check_before_saving(job: Job) -> None:
    """Fail now if resume state may have been trained on a changed input."""
    if job.inputs.are_touched() and _spoil_state(job, changes := job.inputs.changes()):
        _check_unchanged(job, changes)


def _spoil_state(job: Job, changes: Changes) -> bool:
    """Our sections were read once, at the start. The user's code may read the rest at any time."""
    return bool(changes.files or set(changes.values) - _sections(job))


def _sections(job: Job) -> set[tuple[str, str]]:
    return {(layout.PARAMS.name, name) for name in dependencies.SECTIONS[job.stage]}


def _check_unchanged(job: Job, changes: Changes) -> None:
    if _spoil_state(job, changes):
        job.unfinished.close()
    now = params.load()
    changes.values.extend(
        (file, name)
        for file, name in sorted(_sections(job))
        if getattr(now, name) != getattr(job.params, name)
    )
    changes.refuse(job.stage)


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
