"""Prefect's process worker, made to count devices, outlast the server and resubmit crashes."""

import asyncio
import os
import shlex
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

import psutil
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.responses import WorkerFlowRunResponse
from prefect.settings import PREFECT_WORKER_QUERY_SECONDS, get_current_settings, temporary_settings
from prefect.workers.process import ProcessJobConfiguration, ProcessWorker, ProcessWorkerResult

from treadle_flows import settings
from treadle_flows.failures import describe
from treadle_flows.patience import is_outage
from treadle_flows.scheduling import devices, liveness, recovery, run_process

_POLL_SECONDS = 1
_STOP_SECONDS = 40


class JobConfiguration(ProcessJobConfiguration):
    """Starts a run that has no code to fetch in one process, where Prefect would use two."""

    _is_ours: bool = False

    def prepare_for_flow_run(
        self, flow_run: FlowRun, deployment: Any = None, *arguments: Any, **options: Any
    ) -> None:
        self._is_ours = deployment is not None and recovery.is_ours(deployment)
        if self._is_ours and self.command is None and not deployment.pull_steps:
            self.command = shlex.join([sys.executable, "-P", "-m", run_process.__name__])
        super().prepare_for_flow_run(flow_run, deployment, *arguments, **options)


class Worker(ProcessWorker):
    """Takes a stage only when it has devices free, and at most one node of each job."""

    job_configuration = JobConfiguration

    @classmethod
    def __dispatch_key__(cls) -> str:
        return "treadle"  # It serves process pools, without replacing Prefect's own worker.

    def __init__(self, pool: str) -> None:
        super().__init__(
            pool,
            name=f"{socket.gethostname()} {pool} {os.getpid()}",
            prefetch_seconds=1,
            heartbeat_interval_seconds=max(2, round(settings.beat_seconds())),
        )
        self.devices = devices.visible()
        self._taken: dict[UUID, dict[str, Any]] = {}
        self._running: set[UUID] = set()
        self._next_recovery = 0.0
        self._is_stopping = False

    async def run(
        self, flow_run: FlowRun, configuration: ProcessJobConfiguration, task_status: Any = None
    ) -> ProcessWorkerResult:
        self._running.add(flow_run.id)
        is_ours = isinstance(configuration, JobConfiguration) and configuration._is_ours
        beats = asyncio.create_task(self._beat_until_started(flow_run.id)) if is_ours else None
        try:
            return await super().run(flow_run, configuration, task_status)
        finally:
            self._running.discard(flow_run.id)
            if beats:
                beats.cancel()

    async def _beat_until_started(self, run: UUID) -> None:
        """Otherwise a run whose machine died while it was starting would stay Pending for ever."""
        while True:
            with _despite_outage():
                if (await self.client.read_flow_run(run)).state_type != StateType.PENDING:
                    return
                await asyncio.to_thread(liveness.beat, run)
            await asyncio.sleep(settings.beat_seconds())

    async def wind_down(self) -> None:
        """Take nothing more, and have the runs save and end. Prefect would kill them outright."""
        self._is_stopping = True
        for process in psutil.Process().children():
            with suppress(psutil.Error):
                if process.environ().get("PREFECT__FLOW_RUN_ID") in map(str, self._running):
                    process.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        while self._running and time.monotonic() < deadline:
            await asyncio.sleep(0.1)

    async def sync_with_backend(self) -> None:
        with _despite_outage():
            await super().sync_with_backend()

    async def get_and_submit_flow_runs(self) -> list[FlowRun]:
        if self._is_stopping:
            return []
        with _despite_outage():
            if time.monotonic() > self._next_recovery:
                self._next_recovery = time.monotonic() + settings.beat_seconds() / 2
                await self._recover()
            return await super().get_and_submit_flow_runs()
        return []

    async def _recover(self) -> None:
        try:
            await asyncio.to_thread(recovery.see_to, self._work_pool_name)
        except Exception as error:
            self._logger.warning("Could not look for crashed runs: %s", describe(error))

    async def _get_scheduled_flow_runs(self) -> list[WorkerFlowRunResponse]:
        offered = await super()._get_scheduled_flow_runs()
        active = self._running | self._submitting_flow_run_ids
        self._taken = {run: job for run, job in self._taken.items() if run in active}
        runs = admit([one.flow_run for one in offered], self._taken, len(self.devices))
        return [one for one in offered if one.flow_run in runs]


def admit(offered: Sequence[FlowRun], taken: dict[UUID, Any], capacity: int) -> list[FlowRun]:
    """The runs to take now, which are added to `taken`. The others are left to other workers.

    Stages go strictly in the server's order. So none starves, and two jobs of several nodes cannot
    each hold some of the workers that the other waits for.
    """
    admitted, blocked = [], False
    for run in offered:
        job = run.parameters.get("job")
        if not isinstance(job, dict) or job.get("devices", 0) > capacity:
            admitted.append(run)  # Not a stage, or one that will be rejected at once.
        elif not any(job.get("id") == other.get("id") for other in taken.values()):
            in_use = sum(other.get("devices", 0) for other in taken.values())
            blocked = blocked or in_use + job.get("devices", 0) > capacity
            if not blocked:
                taken[run.id] = job
                admitted.append(run)
    return admitted


def serve(pools: Sequence[str], *others: Callable[[], Awaitable[None]]) -> None:
    """Run a worker for each pool, and any other loops, until Ctrl-C or SIGTERM."""
    os.environ.setdefault(settings.WORKER_FOLDER, str(Path.cwd()))

    async def run_all() -> None:
        workers = [Worker(pool) for pool in pools]
        for pool, worker in zip(pools, workers, strict=True):
            print(f"Taking runs from the pool {pool}, with {worker.devices}.", flush=True)
        everything = asyncio.gather(*(w.start() for w in workers), *(loop() for loop in others))
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        everything.add_done_callback(lambda _: stop.set())
        await stop.wait()
        await asyncio.gather(*(worker.wind_down() for worker in workers))
        everything.cancel()
        with suppress(asyncio.CancelledError):
            await everything

    chosen = "query_seconds" in get_current_settings().worker.model_fields_set
    with temporary_settings({} if chosen else {PREFECT_WORKER_QUERY_SECONDS: _POLL_SECONDS}):
        asyncio.run(run_all())


@contextmanager
def _despite_outage() -> Iterator[None]:
    # Prefect's worker gives up after a few failed requests, and takes its runs down with it.
    try:
        yield
    except Exception as error:
        if not is_outage(error):
            raise
