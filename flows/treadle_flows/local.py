"""The train flow in place, as `treadle run` runs it."""

import logging
from functools import partial

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.states import Completed, Failed

from treadle.errors import TreadleError
from treadle_flows import artifacts
from treadle_tasks import layout
from treadle_tasks.errors import StageError
from treadle_tasks.orchestration.driver import Dvc
from treadle_tasks.orchestration.stage_tasks import log, reproduce, run_stages


class _Console(logging.Handler):
    """Prints the stages' own lines, without Prefect's account of states."""

    def __init__(self) -> None:
        super().__init__()
        self.error_shown = False

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "for_console", False):
            line = record.getMessage()
            self.error_shown |= line.startswith("error: ")
            print(line, flush=True)


def train_in_place(project: str, dvc: Dvc) -> None:
    """Run the flow, and raise its failure."""

    @flow(name="train", persist_result=False)
    def train() -> State[None]:
        try:
            for note in dvc.call("refresh"):
                log(note)
            run_stages(layout.STAGES, partial(reproduce, dvc))
            artifacts.publish_metrics(project, dvc.root)
        except (TreadleError, OSError) as error:
            return Failed(message=str(error))
        return Completed()

    console = _Console()
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logger = logging.getLogger(name)
        logger.addHandler(console)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        state = train(return_state=True)
    finally:
        APILogWorker.drain_all()
        EventsWorker.drain_all()
    if not state.is_completed():
        message = state.message or state.name or ""
        raise StageError(message.splitlines()[0] if console.error_shown else message)
