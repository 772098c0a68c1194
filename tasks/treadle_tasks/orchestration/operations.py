"""What a flow asks of DVC. Runs in the driver's child, in the project's folder."""

import logging
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from dvc.exceptions import DvcException, ReproductionError
from dvc.repo import Repo
from dvc.repo.reproduce import get_active_graph, plan_repro
from dvc.stage.cache import RunCacheNotFoundError
from dvc.stage.exceptions import StageCmdFailedError
from dvc.stage.loader import StageLoader
from dvc.stage.serialize import to_single_stage_lockfile
from dvc.utils import dict_sha256

from treadle.errors import TreadleError
from treadle_tasks import dependencies, layout, project
from treadle_tasks.errors import DamageError, StageError, listing
from treadle_tasks.integrity import added, transfer
from treadle_tasks.integrity.cache import Cache, opened
from treadle_tasks.integrity.hashes import files_under
from treadle_tasks.integrity.inputs import Inputs, files_of


class CommandFailedError(Exception):
    """A stage's command ended with a status other than 0."""

    def __init__(self, stage: str, status: int) -> None:
        self.stage = stage
        self.status = status


class Operations:
    """Arguments and results are JSON values. A remote is a section of DVC's configuration."""

    def __init__(self) -> None:
        self._visited: set[str] = set()
        # Hints on what to commit would follow each of the five stages.
        logging.getLogger("dvc.repo.scm_context").setLevel(logging.WARNING)
        logging.getLogger("dvc.dvcfile").setLevel(logging.WARNING)

    def refresh(self) -> list[str]:
        """Pin the source and update the stages' dependencies; returns what changed."""
        return project.refresh()

    def reproduce_upstream(self, stage: str) -> None:
        """Reproduce what comes before a stage and has not been seen to: users' own stages."""
        with Repo() as repo:
            start = repo.stage.get_target(stage)
            order = plan_repro(get_active_graph(repo.index.graph), [start])[:-1]
            names = [one.addressing for one in order if not one.frozen]
        for name in names:
            if name not in self._visited:
                self.reproduce(name)

    def reproduce(self, stage: str) -> None:
        """Run one stage if it is stale and not in the run cache."""
        try:
            with opened() as cache:
                checked = partial(_reproduce, cache)
                cache.repo.reproduce(stage, single_item=True, interactive=False, repro_fn=checked)
        except ReproductionError as error:
            if isinstance(error.__cause__, StageCmdFailedError):
                status = re.search(r"-?\d+$", str(error.__cause__))
                raise CommandFailedError(stage, int(status[0]) if status else 1) from None
            if isinstance(error.__cause__, TreadleError):
                raise error.__cause__ from None
            raise
        self._visited.add(stage)

    def is_cached(self, stage: str) -> bool:
        """Whether reproducing the stage would run no command."""
        with _stage(stage) as (repo, loaded), _quietly():
            if not loaded.changed():
                return True
            loaded.save_deps()
            try:
                # Without the lock's old outputs, DVC looks the present inputs up afresh.
                for out in loaded.outs:
                    out.clear()
                repo.stage_cache.restore(loaded, dry=True)
            except RunCacheNotFoundError:
                return False
            return True

    def fingerprint(self, stage: str, without_start: str | None = None) -> str:
        """A hash of the stage's command, parameters and dependencies as they are now.

        `without_start` names the weights that `fit` starts from, which then do not count.
        """
        with _stage(stage) as (_, loaded):
            loaded.save_deps()
            entry = to_single_stage_lockfile(loaded)
        if without_start:
            entry["deps"] = [dep for dep in entry["deps"] if dep["path"] != without_start]
            entry["params"][layout.PARAMS.name]["model"]["init_from"] = None
        return str(dict_sha256({key: entry.get(key) for key in ("cmd", "deps", "params")}))

    def outputs(self, stage: str) -> dict[str, str]:
        """The locked hash of each output."""
        with _stage(stage) as (_, loaded):
            return {out.def_path: out.hash_info.value for out in loaded.outs}

    def needs(self, stage: str) -> dict[str, list[str]]:
        """A stage's inputs: those in DVC's `cached` outputs, and the other `files`."""
        needs: dict[str, list[str]] = {"cached": [], "files": []}
        with _stage(stage) as (repo, loaded):
            for dep in loaded.deps:
                _, out = repo.index.outs_trie.longest_prefix(dep.fs.parts(dep.fs_path))
                is_cached = out is not None and transfer.travels(out)
                needs["cached" if is_cached else "files"].append(dep.def_path)
        return needs

    def uncached_outputs(self, stages: list[str]) -> list[str]:
        """The outputs that `push` leaves behind."""
        with Repo() as repo:
            ours = (one for one in repo.index.stages if one.addressing in stages)
            return [out.def_path for one in ours for out in one.outs if not out.use_cache]

    def launch(self, stage: str, launcher: list[str], record: bool) -> None:
        """Run the stage's command under a launcher, and lock its outputs if it succeeds."""
        with opened() as cache, cache.repo.lock:
            loaded = cache.repo.stage.get_target(stage)
            command = loaded.cmd if isinstance(loaded.cmd, str) else " && ".join(loaded.cmd)
            _guard(cache, loaded)
            # bash gives its place to a single command, so signals reach the stage itself.
            if status := subprocess.call([*launcher, "bash", "-c", command]):
                raise CommandFailedError(stage, status)
            if record:
                loaded.save()
                loaded.commit()
                loaded.dump(update_pipeline=False)

    def score(self, outputs: dict[str, str]) -> None:
        """Score checkpoints on the test split, all at once, each into its file."""
        command = [sys.executable, "-P", "-m", "treadle_tasks.usage.gate_scores"]
        children = [subprocess.Popen([*command, *one]) for one in outputs.items()]
        if status := max((child.wait() for child in children), key=abs):
            raise CommandFailedError("scoring", status)

    def lock_entry(self, stage: str) -> dict[str, Any]:
        """The stage's part of dvc.lock."""
        with _stage(stage) as (_, loaded):
            return dict(to_single_stage_lockfile(loaded))

    def adopt(self, stage: str, entry: dict[str, Any], remote: dict[str, Any]) -> None:
        """Take over a stage that ran elsewhere: its lock entry, outputs and run cache entry."""
        with _stage(stage) as (_, loaded), _quietly():
            StageLoader.fill_from_lock(loaded, entry)
            loaded.cmd_changed = False
            loaded.dump(update_pipeline=False)
        self.pull([stage], remote)
        with _stage(stage) as (repo, loaded):
            if loaded.changed():
                raise StageError(f"The inputs of {stage} changed while a worker ran it.")
            repo.stage_cache.save(loaded)
        self._visited.add(stage)

    def objects(self) -> list[str]:
        """The names of all objects that the five stages read or wrote."""
        with opened() as cache:
            outs = _outs_of_pipeline(cache.repo)
            _require(outs, transfer.secure)
            return sorted({name for out in outs for name in transfer.objects_of(out)})

    def push(self, targets: list[str] | None, remote: dict[str, Any]) -> None:
        """Upload outputs; with no targets, those of the five stages and of all before them."""
        with opened(remotes=[remote]) as cache:
            outs = _outs(cache.repo, targets) if targets else _outs_of_pipeline(cache.repo)
            _require(outs, partial(transfer.upload, *cache.remotes))

    def push_present(self, remote: dict[str, Any], commits: list[str] | None = None) -> None:
        """Upload whatever the cache has of the outputs of some commits, or of the workspace."""
        with opened(remotes=[remote]) as cache:
            (target,) = cache.remotes
            for _ in cache.repo.brancher(revs=commits, workspace=not commits):
                # One old experiment that cannot be read must not hold back the others.
                with suppress(*([DvcException] if commits else [])):
                    for out in filter(transfer.travels, cache.repo.index.outs):
                        transfer.upload(target, out)

    def fetch(self, commit: str, remotes: list[dict[str, Any]]) -> list[str]:
        """Download a commit's data and outputs; returns what the five stages still lack."""
        with opened(remotes=remotes) as cache:
            assert cache.remotes  # Read now, since a commit has a configuration of its own.
            with cache.repo.switch(commit):
                outs = filter(transfer.travels, cache.repo.index.outs)
                lacking = {out.fs_path for out in outs if not transfer.download(cache, out)}
                needed = _outs_of_pipeline(cache.repo)
                return [_path(out) for out in needed if out.fs_path in lacking]

    def pull(self, targets: list[str], remote: dict[str, Any]) -> None:
        """Download outputs and put them in place."""
        with opened(remotes=[remote]) as cache, _quietly():
            outs = _outs(cache.repo, targets)
            _require(outs, partial(transfer.download, cache))
            cache.repo.checkout(targets, force=True)
            cache.accept(outs)

    def record_added(
        self, project: str, folder: str, wanted: list[str], remote: dict[str, Any]
    ) -> dict[str, list[str]]:
        """See `added.record`."""
        with opened(project, [remote]) as cache, _quietly():
            return added.record(cache, Path(folder), wanted)

    def catch_up(
        self, commit: str, folder: str, remotes: list[dict[str, Any]]
    ) -> dict[str, list[str]]:
        """See `added.catch_up`."""
        with opened(remotes=remotes) as cache:
            assert cache.remotes  # Read now, since a commit has a configuration of its own.
            with cache.repo.switch(commit):
                return added.catch_up(cache, Path(folder))

    def changed_sources(self) -> list[str]:
        """The inputs of `prepare_data` that are not as dvc.lock has them."""
        with _stage("prepare_data") as (_, loaded):
            files = (dep for dep in loaded.deps if dep not in loaded.params)
            return [dep.def_path for dep in files if dep.workspace_status()]

    def unsaved(self, commit: str, hides_the_same: bool) -> list[str]:
        """The files that checking out a commit's outputs may replace, and the cache lacks.

        `hides_the_same` says whether the commit has the present .dvcignore files.
        """
        with opened() as cache:
            repo = cache.repo
            with repo.switch(commit):
                theirs = [out for out in repo.index.outs if out.use_cache]
                caches = {_path(out): out.cache for out in theirs}
                # DVC removes whole a folder that the commit lacks, or that it cannot fill.
                folders = {
                    _path(out): {"/".join([_path(out), *parts]) for parts, _, _ in out.get_obj()}
                    for out in theirs
                    if out.hash_info.isdir and not out.changed_cache()
                }
            caches |= {_path(out): out.cache for out in repo.index.outs if out.use_cache}
            found = []
            for path, objects in caches.items():
                links = dependencies.linked_folders(path)
                for file in files_under([path]):
                    is_unseen = any(map(Path(file).is_relative_to, links)) or (
                        hides_the_same
                        and repo.dvcignore.is_ignored_file(str(Path(file).absolute()))
                    )
                    if is_unseen and path in folders and file not in folders[path]:
                        continue
                    if not cache.has(objects, cache.hashes.of(file, objects.hash_name)):
                        found.append(file)
            return found


def _reproduce(cache: Cache, stage: Any, **options: object) -> Any:
    """DVC's step for one stage, with its inputs and outputs checked."""
    files = files_of(stage)
    cache.note(files)
    cache.verify(files)
    for out in stage.outs:
        with suppress(*([DamageError] if stage.cmd else [])):  # It is about to be made again.
            cache.verify(files_under([out.fs_path]))
    run = stage.run

    def run_guarded(**options: object) -> None:
        _guard(cache, stage)
        run(**options)
        cache.accept(stage.outs)

    stage.run = run_guarded
    if result := stage.reproduce(**options):
        stage.dump(update_pipeline=False)
    return result


def _guard(cache: Cache, stage: Any) -> None:
    """Let DVC record the stage only if its inputs stay as they now are until it has hashed them."""
    inputs, save_outs = Inputs(cache, stage), stage.save_outs

    def check_and_save_outs(**options: object) -> None:
        inputs.changes().refuse(stage.addressing)
        save_outs(**options)
        cache.accept(stage.outs)

    stage.save_outs = check_and_save_outs  # It comes after the inputs and before the run cache.


def _outs(repo: Any, targets: list[str]) -> list[Any]:
    found = (one for target in targets for one in repo.stage.collect_granular(target))
    outs = (out for one in found for out in one.stage.filter_outs(one.filter_info))
    return [out for out in outs if out.use_cache]


def _outs_of_pipeline(repo: Any) -> list[Any]:
    ours = [one for one in repo.index.stages if getattr(one, "name", None) in layout.STAGES]
    stages = plan_repro(get_active_graph(repo.index.graph), ours)
    return [out for stage in stages for out in stage.outs if transfer.travels(out)]


def _path(out: Any) -> str:
    return str(out.fs.relpath(out.fs_path, out.repo.root_dir))


def _require(outs: list[Any], action: Callable[[Any], bool]) -> None:
    if lacking := [_path(out) for out in outs if not action(out)]:
        raise DamageError(
            f"There is no sound copy of {listing(lacking, 5)}: it is damaged or has been deleted."
        )


@contextmanager
def _stage(name: str) -> Iterator[tuple[Any, Any]]:
    with opened() as cache, cache.repo.lock:
        yield cache.repo, cache.repo.stage.get_target(name)


@contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
