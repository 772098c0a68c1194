"""Sending a stage to a pool, and seeing it through crashes, absent workers and cancellation."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from uuid import UUID

import httpx
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.responses import DeploymentResponse
from prefect.exceptions import ObjectNotFound
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from prefect.states import Cancelled, Cancelling, Pending, Scheduled, to_state_create

from treadle.errors import ConfigurationError
from treadle.version import __version__
from treadle_flows import settings
from treadle_flows.scheduling import liveness
from treadle_flows.scheduling.api import ask, client, online_workers, read_runs
from treadle_flows.scheduling.job import DAMAGED, REJECTED, Job
from treadle_tasks.errors import DamageError, StageError
from treadle_tasks.orchestration.stage_tasks import log
from treadle_tasks.params import Resources

_POLL_SECONDS = 1
_LONGEST_POLL_SECONDS = 5


def choose_pool(resources: Resources, stage: str, default: Callable[[], str]) -> str | None:
    """The pool that a deployed flow sends a stage to, or None to run it in place."""
    is_evaluation = stage in ("validate", "test")
    if resources.pool == "local" or not (
        stage == "fit" or (is_evaluation and resources.evaluate_on_pool)
    ):
        return None
    if resources.pool != "auto":
        return resources.pool
    needs_gpu = resources.accelerator in ("gpu", "cuda")
    return default() if needs_gpu or resources.devices * resources.nodes > 1 else None


class Dispatch:
    """One stage on its way through a pool."""

    def __init__(self, deployment: str, pool: str, wait_seconds: float) -> None:
        self._pool = pool
        self._wait_seconds = wait_seconds
        self._deployment = ask(partial(_find, deployment, pool))

    def run(self, job: Job) -> None:
        """Return once every node of one attempt has completed."""
        attempts = settings.resubmissions() + 1
        for attempt in range(1, attempts + 1):
            this_job = job.model_copy(update={"id": f"{job.id}-{attempt}"})
            if (crash := self._attempt(this_job)) is None:
                return
            log(f"Attempt {attempt} of {attempts} at {job.stage} crashed: {crash}")
        raise StageError(f"The stage {job.stage} crashed {attempts} times. Last: {crash}")

    def _attempt(self, job: Job) -> str | None:
        """None on success, or the cause of a crash. A failure is raised: it would only recur."""
        ids: list[UUID] = []
        now = datetime.now(UTC)
        try:
            for node in range(job.nodes):
                part = job.model_copy(update={"node": node})
                ids.append(ask(partial(self._submit, part, now)))
            log(f"Sent {job.stage} to the pool {self._pool}, as flow run {ids[0]}.")
            runs = self._follow(ids, job)
        finally:
            _cancel(ids)
        if crashed := [run for run in runs if liveness.has_crashed(run)]:
            for run in crashed:
                ask(partial(liveness.give_up_on, run))
            return _message(crashed[0])
        if damaged := [run for run in runs if run.state_name == DAMAGED]:
            raise DamageError(_message(damaged[0]))
        if failed := [run for run in runs if _has_gone_wrong(run)]:
            raise StageError(_message(min(failed, key=lambda run: run.end_time or now)))
        return None

    def _submit(self, job: Job, scheduled: datetime) -> UUID:
        name = f"{job.stage}-{job.id}" + (f"-node-{job.node}" if job.nodes > 1 else "")
        # A placeholder task makes the run a subflow of the sender, as run_deployment does.
        placeholder = {
            "flow_run_id": str(job.sender),
            "task_key": f"{job.stage} on {self._pool}",
            "dynamic_key": name,
            "name": f"{job.stage} on {self._pool}",
            "state": to_state_create(Pending()).model_dump(mode="json"),
        }
        task = client().request("POST", "/task_runs/", json=placeholder).json()
        is_own_pool = self._deployment.work_pool_name == self._pool
        # run_deployment cannot choose the pool.
        run = {
            "name": name,
            "flow_id": str(self._deployment.flow_id),
            "deployment_id": str(self._deployment.id),
            "work_pool_name": self._pool,
            "work_queue_name": self._deployment.work_queue_name if is_own_pool else None,
            "parameters": {"version": __version__, "job": job.model_dump(mode="json")},
            "parent_task_run_id": task["id"],
            "idempotency_key": f"{job.sender}-{name}",
            "state": to_state_create(Scheduled(scheduled_time=scheduled)).model_dump(mode="json"),
        }
        return UUID(client().request("POST", "/flow_runs/", json=run).json()["id"])

    def _follow(self, ids: list[UUID], job: Job) -> list[FlowRun]:
        """The runs, as soon as the attempt's outcome is known."""
        start = time.monotonic()
        short_since = failed_since = None
        told = ""
        while True:
            runs = read_runs(ids)
            now = time.monotonic()
            if all(map(liveness.has_ended, runs)) or any(map(_settles_the_attempt, runs)):
                return runs
            if any(map(_has_gone_wrong, runs)):
                # A node also fails when its peer dies, which takes the server a while to notice.
                failed_since = failed_since or now
                started = all(run.start_time for run in runs)
                if not started or now - failed_since > 2 * settings.silence_seconds():
                    return runs
            elif shortage := ask(partial(self._shortage, runs, job)):
                short_since = short_since or now
                # A run that a worker is just starting gets the time that this takes.
                is_starting = any(run.state_type == StateType.PENDING for run in runs)
                if not is_starting and shortage != told:
                    told = shortage
                    log(f"{shortage} Waiting up to {self._wait_seconds:g} s.")
                allowed = self._wait_seconds + (settings.silence_seconds() if is_starting else 0)
                if now - short_since > allowed:
                    raise StageError(
                        f"{shortage} Gave up after {self._wait_seconds:g} s "
                        "(resources.wait_seconds)."
                    )
            else:
                short_since = None
            time.sleep(min(_LONGEST_POLL_SECONDS, max(_POLL_SECONDS, (now - start) / 100)))

    def _shortage(self, runs: list[FlowRun], job: Job) -> str | None:
        """What keeps the job from starting, unless it only waits for its turn."""
        if all(run.start_time for run in runs):
            return None
        if client().read_work_pool(self._pool).is_paused:
            return f"The pool {self._pool} is paused. Resume it with `prefect work-pool resume`."
        if any(run.state_type == StateType.PENDING for run in runs):
            return f"A worker of the pool {self._pool} has taken {job.stage}, but not started it."
        online = len(online_workers(self._pool))
        is_process_pool = client().read_work_pool(self._pool).type == "process"
        remedy = f"Start one with `treadle worker --pool {self._pool}`."
        if online == 0:
            return f"No worker is online in the pool {self._pool}. {remedy}"
        if online < job.nodes and is_process_pool:
            return f"The pool {self._pool} has {online} of {job.nodes} workers online. {remedy}"
        return None


def _find(name: str, pool: str) -> DeploymentResponse:
    try:
        client().read_work_pool(pool)
    except ObjectNotFound:
        raise ConfigurationError(
            f"There is no pool {pool}. Correct resources.pool, or start a worker for it with "
            f"`treadle worker --pool {pool}`."
        ) from None
    try:
        return client().read_deployment_by_name(name)
    except ObjectNotFound:
        raise ConfigurationError(f"There is no deployment {name}. Run `treadle deploy`.") from None


def _has_gone_wrong(run: FlowRun) -> bool:
    return run.state_type in (StateType.FAILED, StateType.CANCELLED)


def _settles_the_attempt(run: FlowRun) -> bool:
    is_final_word = run.state_name in (REJECTED, DAMAGED) or run.state_type == StateType.CANCELLED
    return is_final_word or liveness.has_crashed(run)


def _message(run: FlowRun) -> str:
    assert run.state is not None
    if run.state.is_cancelled():
        return f"The run {run.name} was cancelled."
    return run.state.message or f"The run {run.name} ended as {run.state.name}."


def _cancel(ids: list[UUID]) -> None:
    """Stop the runs that have not ended. One that is missed stops on seeing its sender gone."""
    message = "The run that sent it no longer waits for it."
    with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 2}), suppress(httpx.HTTPError):
        for run in map(client().read_flow_run, ids):
            if run.state_type == StateType.SCHEDULED:
                client().set_flow_run_state(run.id, Cancelled(message=message))
            elif run.state and not run.state.is_final():
                client().set_flow_run_state(run.id, Cancelling(message=message))
