"""The flow `fit`: one stage on a worker that shares only the server and the remote."""

import socket
import time
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.states import Completed, Failed

from treadle.version import __version__
from treadle_flows import settings
from treadle_flows.runs import snapshot
from treadle_flows.runs.credentials import Credentials
from treadle_flows.runs.mirror import Mirror
from treadle_flows.runs.remote import with_own_credentials
from treadle_flows.runs.store import Store
from treadle_flows.runs.workspace import Workspace, workspace
from treadle_flows.scheduling import devices, liveness, nodes
from treadle_flows.scheduling.api import this_run
from treadle_flows.scheduling.devices import UnmeetableError
from treadle_flows.scheduling.job import DAMAGED, REJECTED, Job
from treadle_tasks import layout
from treadle_tasks.errors import DamageError
from treadle_tasks.orchestration.driver import Dvc
from treadle_tasks.orchestration.stage_tasks import run_stages

_CACHE_SECONDS = 14 * 24 * 3600


@flow(persist_result=False)
def fit(version: str | None = None, job: dict[str, Any] | None = None) -> State[None]:
    """Run a stage that `train` or `nightly` has sent to this pool."""
    if job is None:
        reason = "`fit` is started by `train` and `nightly`. Run one of those."
        return liveness.supervise(lambda: _rejected(reason))
    if version != __version__:  # Before the job is read, since its form may differ as well.
        reason = (
            f"The run was sent by Treadle {version}, but this worker has Treadle {__version__}. "
            "Install the same version on both."
        )
        return liveness.supervise(lambda: _rejected(reason))
    request = Job.model_validate(job)

    def work() -> State[None]:
        try:
            _carry_out(request)
        except UnmeetableError as error:
            return _rejected(str(error))
        except DamageError as error:
            return Failed(name=DAMAGED, message=str(error))
        return Completed()

    return liveness.supervise(work, parent=request.sender)


def _rejected(reason: str) -> State[None]:
    return Failed(name=REJECTED, message=f"{socket.gethostname()}: {reason}")


def _carry_out(job: Job) -> None:
    seen = devices.visible()
    seen.check(job.accelerator, job.devices)
    folder = settings.worker_folder()
    store = Store(job.store, with_own_credentials(job.remote, folder), patient=True)
    if not store.exists(job.inputs):
        raise UnmeetableError(
            f"This worker cannot see {job.store}. Give the project a default DVC remote that "
            "all workers can reach: S3, or a folder mounted at the same path."
        )
    cache = folder / layout.WORK / "worker-cache"
    _drop_unused(cache)
    with workspace(folder / layout.WORK / "runs", cache) as space:
        snapshot.restore(store, job.inputs, space.root)
        with space.dvc() as dvc:
            _fetch_inputs(job, store, dvc)
            run_stages([job.stage], lambda _: _run_stage(job, store, space, seen))
            if job.node == 0:
                _hand_back(job, store, dvc)


def _fetch_inputs(job: Job, store: Store, dvc: Dvc) -> None:
    needs = dvc.call("needs", stage=job.stage)
    if needs["cached"]:
        store.transfer(lambda: dvc.call("pull", targets=needs["cached"], remote=store.remote))
    missing = [path for path in needs["files"] if not (dvc.root / path).exists()]
    if missing or dvc.call("fingerprint", stage=job.stage) != job.fingerprint:
        outside = [path for path in needs["files"] if Path(path).is_absolute()]
        raise UnmeetableError(
            f"On this worker the inputs of {job.stage} are missing or not the sender's: "
            f"{', '.join(missing or outside or needs['files'])}. Only files inside the project are "
            "sent, and none that may hold credentials."
        )


def _run_stage(job: Job, store: Store, space: Workspace, seen: devices.Devices) -> None:
    mirror = Mirror(store, job.fingerprint, space.root / layout.RESUME)
    with seen.claim(job.devices) as claim:
        mirror.restore()
        with (
            mirror.following(str(this_run().id), job.node),
            space.dvc(claim.environment, claim.locks) as dvc,
        ):
            if job.nodes == 1:
                dvc.call("reproduce", stage=job.stage)
            else:
                launcher = nodes.launcher(store, job)
                dvc.call("launch", stage=job.stage, launcher=launcher, record=job.node == 0)


def _hand_back(job: Job, store: Store, dvc: Dvc) -> None:
    store.transfer(lambda: dvc.call("push", targets=[job.stage], remote=store.remote))
    uncached = dvc.call("uncached_outputs", stages=[job.stage])
    snapshot.save(store, job.uncached_outputs, dvc.root, uncached, Credentials(dvc.root))
    store.write(job.result, {"entry": dvc.call("lock_entry", stage=job.stage)})


def _drop_unused(cache: Path) -> None:
    """Linking a file into a workspace renews its change time, so that tells when it was used."""
    for path in [*cache.glob("files/md5/*/*"), *cache.glob("damaged/*")]:
        try:
            status = path.stat()
        except FileNotFoundError:
            continue
        if status.st_nlink == 1 and time.time() - status.st_ctime > _CACHE_SECONDS:
            path.unlink(missing_ok=True)
