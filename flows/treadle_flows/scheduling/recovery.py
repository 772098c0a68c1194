"""Submitting crashed `train` and `nightly` runs again. Every `treadle worker` sees to its pool."""

from pathlib import Path

from prefect.client.schemas.filters import FlowFilter, FlowRunFilter, WorkPoolFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound

from treadle_flows import settings
from treadle_flows.promotion.notification import notify
from treadle_flows.scheduling import liveness
from treadle_flows.scheduling.api import client

_ORIGIN = "treadle.first-attempt"
_ATTEMPT = "treadle.attempt"


def origin(run: FlowRun) -> str:
    """The id of a run's first attempt, which names all that its attempts share."""
    return str(run.labels.get(_ORIGIN, run.id))


def see_to(pool: str) -> None:
    """Follow each crashed run with a new attempt, or report it if it has had them all."""
    for run in _runs(pool, ["train", "nightly"], [StateType.CRASHED]):
        if liveness.GIVEN_UP not in run.tags and liveness.has_crashed(run) and _runs_our_flow(run):
            if not _was_cancelled(run):
                _follow_up(run)
            liveness.give_up_on(run)
    for run in _runs(pool, ["train", "nightly", "fit"], [StateType.PENDING, StateType.RUNNING]):
        if liveness.is_unwatched(run) and _runs_our_flow(run):
            liveness.beat(run.id)  # The detector starts its wait again.


def is_ours(deployment: DeploymentResponse) -> bool:
    """Whether a deployment runs one of Treadle's flows. A pool may serve others as well."""
    return (deployment.entrypoint or "").startswith("treadle_flows.")


def _runs(pool: str, flows: list[str], states: list[StateType]) -> list[FlowRun]:
    return client().read_flow_runs(
        flow_filter=FlowFilter.model_validate({"name": {"any_": flows}}),
        flow_run_filter=FlowRunFilter.model_validate({"state": {"type": {"any_": states}}}),
        work_pool_filter=WorkPoolFilter.model_validate({"name": {"any_": [pool]}}),
        sort=FlowRunSort.EXPECTED_START_TIME_DESC,
    )


def _runs_our_flow(run: FlowRun) -> bool:
    if run.deployment_id is None:
        return False
    try:
        return is_ours(client().read_deployment(run.deployment_id))
    except ObjectNotFound:  # Runs outlive a deleted deployment.
        return False


def _was_cancelled(run: FlowRun) -> bool:
    states = client().read_flow_run_states(run.id)
    return any(state.is_cancelling() or state.is_cancelled() for state in states)


def _follow_up(run: FlowRun) -> None:
    assert run.deployment_id and run.state
    attempt = int(run.labels.get(_ATTEMPT, 1))
    name = run.name.removesuffix(f"-attempt-{attempt}")
    if attempt > settings.resubmissions():
        body = f"{name} crashed {attempt} times and is not tried again. {run.state.message}"
        notify(Path(run.parameters.get("project", ".")), "Crashed", body)
        return
    client().create_flow_run_from_deployment(
        run.deployment_id,
        name=f"{name}-attempt-{attempt + 1}",
        parameters=run.parameters,
        job_variables=run.job_variables,
        tags=[tag for tag in run.tags if tag != "auto-scheduled"],
        labels={_ORIGIN: origin(run), _ATTEMPT: attempt + 1},
        idempotency_key=f"after-{run.id}",  # Several workers may notice the same crash.
    )
