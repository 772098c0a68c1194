"""The train flow in place, as `treadle run` runs it."""

import logging

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.states import Completed, Failed

from treadle.errors import TreadleError
from treadle_flows import artifacts
from treadle_flows.head_start import HeadStart
from treadle_tasks import layout
from treadle_tasks.errors import StageError
from treadle_tasks.orchestration.stage_tasks import log, run_stages


def train_in_place(project: str, stages: HeadStart) -> None:
    """Run the flow, and raise its failure."""

    @flow(name="train", persist_result=False)
    def train() -> State[None]:
        try:
            stages.follow_step(log)  # The refresh.
            run_stages(layout.STAGES, lambda _: stages.follow_step(log))
            artifacts.publish_metrics(project, stages.root)
        except (TreadleError, OSError) as error:
            return Failed(message=str(error))
        return Completed()

    # The stages' lines are on the console already, and Prefect's account of states adds nothing.
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        state = train(return_state=True)
    finally:
        APILogWorker.drain_all()
        EventsWorker.drain_all()
    if not state.is_completed():
        message = state.message or state.name or ""
        raise StageError(message.splitlines()[0] if stages.has_shown_error else message)
