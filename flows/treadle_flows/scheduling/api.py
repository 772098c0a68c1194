"""The few questions that Treadle puts to the Prefect server."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import TypeVar
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import FlowRun, Worker, WorkerStatus
from prefect.context import FlowRunContext
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from treadle_flows.patience import patiently

T = TypeVar("T")


@cache
def client() -> SyncPrefectClient:
    """This process's connection to the server."""
    return get_client(sync_client=True)


def this_run() -> FlowRun:
    """The flow run that this code is part of."""
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    return context.flow_run


def ask(request: Callable[[], T]) -> T:
    """The answer to a request, after any outage of the server."""
    # A server on SQLite turns requests away for an instant, and Prefect would wait seconds.
    with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
        return patiently(request)


def read_runs(ids: Iterable[UUID]) -> list[FlowRun]:
    """Flow runs as they are now, after any outage of the server."""
    ids = list(ids)
    return ask(lambda: [client().read_flow_run(one) for one in ids])


def online_workers(pool: str) -> list[Worker]:
    """The workers of a pool that the server has heard from lately."""
    workers = client().read_workers_for_work_pool(pool)
    return [worker for worker in workers if worker.status == WorkerStatus.ONLINE]
