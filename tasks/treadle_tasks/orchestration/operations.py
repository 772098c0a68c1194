"""What a flow asks of DVC. Runs in the driver's child, in the project's folder."""

import logging
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dvc.exceptions import ReproductionError
from dvc.repo import Repo
from dvc.repo.reproduce import get_active_graph, plan_repro
from dvc.stage.cache import RunCacheNotFoundError
from dvc.stage.exceptions import StageCmdFailedError
from dvc.stage.loader import StageLoader
from dvc.stage.serialize import to_single_stage_lockfile
from dvc.utils import dict_sha256

from treadle_tasks import layout, project
from treadle_tasks.errors import StageError


class CommandFailedError(Exception):
    """A stage's command ended with a status other than 0."""

    def __init__(self, stage: str, status: int) -> None:
        self.stage = stage
        self.status = status


class Operations:
    """Arguments and results are JSON values."""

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
            names = [one.addressing for one in order if not (one.frozen or _is_linked(one))]
        for name in names:
            if name not in self._visited:
                self.reproduce(name)

    def reproduce(self, stage: str) -> None:
        """Run one stage if it is stale and not in the run cache."""
        try:
            with Repo() as repo:
                repo.reproduce(stage, single_item=True, interactive=False)
        except ReproductionError as error:
            if isinstance(error.__cause__, StageCmdFailedError):
                status = re.search(r"-?\d+$", str(error.__cause__))
                raise CommandFailedError(stage, int(status[0]) if status else 1) from None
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
                is_cached = out is not None and out.use_cache and not _is_linked(out.stage)
                needs["cached" if is_cached else "files"].append(dep.def_path)
        return needs

    def uncached_outputs(self, stages: list[str]) -> list[str]:
        """The outputs that `push` leaves behind."""
        with Repo() as repo:
            ours = (one for one in repo.index.stages if one.addressing in stages)
            return [out.def_path for one in ours for out in one.outs if not out.use_cache]

    def launch(self, stage: str, launcher: list[str], record: bool) -> None:
        """Run the stage's command under a launcher, and lock its outputs if it succeeds."""
        with _stage(stage) as (_, loaded):
            command = loaded.cmd if isinstance(loaded.cmd, str) else " && ".join(loaded.cmd)
        # bash gives its place to a single command, so signals reach the stage itself.
        if status := subprocess.call([*launcher, "bash", "-c", command]):
            raise CommandFailedError(stage, status)
        if record:
            with Repo() as repo:
                repo.commit(stage, force=True)

    def score(self, outputs: dict[str, str]) -> None:
        """Score checkpoints on the test split, all at once, each into its file."""
        command = [sys.executable, "-P", "-m", "treadle_tasks.scoring"]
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

    def push(
        self, targets: list[str] | None, remote: dict[str, Any], commits: list[str] | None = None
    ) -> None:
        """Upload outputs; `remote` is a section of DVC's configuration, kept off the disk."""
        with Repo(config={"remote": {"treadle": remote}}) as repo, _quietly():
            repo.push(targets, remote="treadle", revs=commits, workspace=not commits)

    def fetch(self, commit: str, remote: dict[str, Any]) -> None:
        """Download a commit's data and outputs into the cache."""
        with Repo(config={"remote": {"treadle": remote}}) as repo, _quietly():
            repo.fetch(remote="treadle", revs=[commit], workspace=False)

    def pull(self, targets: list[str], remote: dict[str, Any]) -> None:
        """Download outputs and put them in place."""
        with Repo(config={"remote": {"treadle": remote}}) as repo, _quietly():
            repo.pull(targets, remote="treadle", force=True)


@contextmanager
def _stage(name: str) -> Iterator[tuple[Any, Any]]:
    with Repo() as repo, repo.lock:
        yield repo, repo.stage.get_target(name)


@contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _is_linked(stage: Any) -> bool:
    """Whether this is added data seen through a link, which DVC would write through."""
    paths = [Path(out.fs_path) for out in stage.outs]
    root = Path(stage.repo.root_dir)
    return not stage.cmd and any(not path.resolve().is_relative_to(root) for path in paths)
