"""A deployed run: the five stages in a snapshot of the project, here or on a pool."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from treadle_flows.runs import applying, kept_data, snapshot
from treadle_flows.runs.checkout import Checkout
from treadle_flows.runs.mirror import Mirror
from treadle_flows.runs.remote import without_credentials
from treadle_flows.runs.store import RUNS, Store
from treadle_flows.runs.workspace import Workspace, workspace
from treadle_flows.scheduling import devices, recovery
from treadle_flows.scheduling.api import this_run
from treadle_flows.scheduling.dispatch import Dispatch, choose_pool
from treadle_flows.scheduling.job import Job
from treadle_tasks import dependencies, layout, params
from treadle_tasks.errors import DamageError, StageError
from treadle_tasks.orchestration.driver import Dvc
from treadle_tasks.orchestration.stage_tasks import log, run_stages


@dataclass
class DeployedRun:
    """The run's workspace, and what can be done in it."""

    id: str
    """Of the first attempt; a resubmitted run keeps it."""
    checkout: Checkout
    store: Store
    space: Workspace
    dvc: Dvc
    params: params.Params
    files: list[str]
    base: str | None
    """The commit that the checkout was at."""

    @property
    def root(self) -> Path:
        """The workspace's folder."""
        return self.space.root

    def override(self, overrides: Mapping[str, Any]) -> None:
        """Change parameters in the workspace."""
        self.params = params.write_overrides(self.root, overrides)

    def refresh(self) -> None:
        """Update the stages' dependencies, and pin an S3 source as it is now."""
        for note in self.store.transfer(partial(self.dvc.call, "refresh")):
            log(note)

    def run_stages(self, *stages: str) -> None:
        """Bring stages up to date, each as a task."""
        run_stages(stages, self._execute)

    def keep(self) -> str | None:
        """Push the outputs, and keep the run as a DVC experiment; returns its name."""
        store = self.store
        kept_data.claim(store, self.id, self.dvc.call("objects"))
        store.transfer(partial(self.dvc.call, "push", targets=None, remote=kept_data.remote(store)))
        store.transfer(partial(self.dvc.call, "push_present", remote=store.remote))
        if self.base is None:
            log("The run is not kept as a DVC experiment: git has no commit to base it on.")
            return None
        name = re.sub(r"[^\w-]+", "-", f"{this_run().name}-{self.id[-5:]}").lstrip("-")
        self.checkout.keep_experiment(name, self.base, self.root, self.result_files())
        log(f"Kept as the DVC experiment {name}; {applying.advice(name)}.")
        return name

    def result_files(self) -> list[str]:
        """The files that say how the outputs were made."""
        return [*self.files, *self.dvc.call("uncached_outputs", stages=layout.STAGES)]

    def archive(self, name: str, paths: list[str]) -> None:
        """Put files of the workspace into the store, as one archive."""
        snapshot.save(self.store, name, self.root, paths, self.checkout.credentials)

    def call_with_gpus(self, count: int, operation: str, **arguments: object) -> None:
        """Have DVC's process do work that uses GPUs if there are any, on ones that are free."""
        seen = devices.visible()
        accelerator = self.params.resources.accelerator
        if not seen.are_gpus:
            self.dvc.call(operation, **arguments)
        elif accelerator == "cpu":
            with self.space.dvc(devices.NO_GPUS) as dvc:
                dvc.call(operation, **arguments)
        else:
            seen.check(accelerator, count)
            with seen.claim(count) as claim, self.space.dvc(claim.environment, claim.locks) as dvc:
                dvc.call(operation, **arguments)

    def _execute(self, stage: str) -> None:
        self.dvc.call("reproduce_upstream", stage=stage)
        deployments = self.checkout.deployments
        pool = choose_pool(self.params.resources, stage, lambda: deployments.of("fit").pool)
        if stage in ("prepare_data", "setup") or self.dvc.call("is_cached", stage=stage):
            self.dvc.call("reproduce", stage=stage)
            return
        fingerprint = self.dvc.call("fingerprint", stage=stage)
        mirror = Mirror(self.store, fingerprint, self.root / layout.RESUME)
        if pool is not None:
            try:
                self._run_on_pool(stage, pool, fingerprint)
            except DamageError as error:  # The damaged object is gone, so a push replaces it.
                log(f"{error} Sending {stage} once more.")
                self._run_on_pool(stage, pool, fingerprint, "-again")
        elif stage == "fit":
            self._fit_here(mirror)
        else:
            self.call_with_gpus(1, "reproduce", stage=stage)
        mirror.clear()

    def _fit_here(self, mirror: Mirror) -> None:
        mirror.restore()
        with mirror.following(str(this_run().id)):
            self.call_with_gpus(self.params.resources.devices, "reproduce", stage="fit")

    def _run_on_pool(self, stage: str, pool: str, fingerprint: str, suffix: str = "") -> None:
        resources, store = self.params.resources, self.store
        deployment = self.checkout.deployments.address("fit")
        dispatch = Dispatch(deployment, pool, resources.wait_seconds)
        sender = this_run().id
        job = Job(
            id=sender.hex[-8:] + suffix,
            sender=sender,
            stage=stage,
            fingerprint=fingerprint,
            store=store.root,
            remote=without_credentials(store.remote),
            folder=f"{RUNS}/{self.id}/{sender.hex[-8:]}-{stage}{suffix}",
            accelerator=resources.accelerator,
            devices=resources.devices if stage == "fit" else 1,
            nodes=resources.nodes if stage == "fit" else 1,
        )
        needs = self.dvc.call("needs", stage=stage)
        if cached := needs["cached"]:
            store.transfer(partial(self.dvc.call, "push", targets=cached, remote=store.remote))
        source = os.path.normpath(self.params.data.source or "/")
        code = [name for name in self.files if not Path(name).is_relative_to(source)]
        self.archive(job.inputs, [*code, *needs["files"]])

        dispatch.run(job)

        if (result := store.read(job.result)) is None:
            raise StageError(f"The worker left no result in {store.locate(job.folder)}.")
        snapshot.restore(store, job.uncached_outputs, self.root)
        entry = result["entry"]
        store.transfer(
            partial(self.dvc.call, "adopt", stage=stage, entry=entry, remote=store.remote)
        )


@contextmanager
def deployed_run(
    checkout: Checkout, store: Store, overrides: Mapping[str, Any]
) -> Iterator[DeployedRun]:
    """Take a snapshot of the checkout, or on a later attempt the first one's, and unpack it."""
    run_id = recovery.origin(this_run())
    folder = f"{RUNS}/{run_id}"
    start = store.read(f"{folder}/start.json") or _take_snapshot(checkout, store, folder, overrides)
    depth = max((Path(path).parts.count("..") for path in start["inputs"]), default=0)
    home = checkout.root / layout.WORK / "runs"
    with workspace(home, checkout.cache, depth) as space, space.dvc() as dvc:
        snapshot.restore(store, f"{folder}/start.tar.gz", space.root)
        settings = params.write_overrides(space.root, overrides)
        added = _take_added_data(checkout, store, dvc, start["inputs"])
        for folder in added["data"]:  # The cache holds nothing of the folders linked into it.
            for link in dependencies.linked_folders(folder, checkout.root):
                space.link(link, (checkout.root / link).resolve())
        source = os.path.normpath(settings.data.source or ".")
        for path in start["inputs"]:
            # Data is too large to copy. A stage fails if its input changes while it runs.
            original = checkout.root / path
            is_data = path == source or any(Path(one).is_relative_to(path) for one in added["data"])
            if original.exists() and (is_data or not (space.root / path).exists()):
                space.complete(path, original, but=added["data"])
        files = sorted({*start["files"], *added["files"]})
        yield DeployedRun(run_id, checkout, store, space, dvc, settings, files, start["base"])
    store.remove_tree(folder)


def _take_added_data(
    checkout: Checkout, store: Store, dvc: Dvc, inputs: list[str]
) -> dict[str, list[str]]:
    """What `dvc add` tracks goes through the cache, so that the run's experiment has all of it."""
    places = {"project": str(checkout.root), "folder": str(dvc.root)}
    added: dict[str, list[str]] = store.transfer(
        partial(dvc.call, "record_added", **places, wanted=inputs, remote=store.remote)
    )
    if added["data"]:
        dvc.call("pull", targets=added["data"], remote=store.remote)
    return added


def _take_snapshot(
    checkout: Checkout, store: Store, folder: str, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    settings = params.load(checkout.root, overrides)
    start: dict[str, Any] = {
        "base": checkout.head(),
        "files": snapshot.select(checkout, settings),
        "inputs": snapshot.declared_inputs(checkout.root, settings),
    }
    snapshot.save(
        store, f"{folder}/start.tar.gz", checkout.root, start["files"], checkout.credentials
    )
    store.write(f"{folder}/start.json", start)
    return start
