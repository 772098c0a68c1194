"""Telling live runs from dead ones.

A run sends beats, and an automation on the server marks a silent run Crashed. Silence may also
mean that the server was away, so a run that finds itself so marked takes the mark back. Nobody
acts on such a crash until the run has had time to do that.
"""

import contextvars
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from uuid import UUID

from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.events import Event, Resource
from prefect.events.actions import ChangeFlowRunState
from prefect.events.filters import EventFilter
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import CrashedRun, FailedRun, ObjectNotFound
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from prefect.states import Cancelled, Cancelling, Crashed, Failed, Running

from treadle.errors import TreadleError
from treadle_flows import settings
from treadle_flows.failures import describe
from treadle_flows.patience import is_outage
from treadle_flows.scheduling.api import ask, client, this_run
from treadle_tasks.orchestration.driver import StageKilledError

DETECTOR = "Treadle: mark silent runs as crashed"
SILENT = "The run gave no sign of life. Its process or its machine is gone."

GIVEN_UP = "crash-handled"
"""The tag of a crashed run that has been resubmitted or reported, and must not carry on."""

_BEAT = "treadle.flow-run.beat"
_ENDINGS = (
    *("Completed", "Failed", "Crashed", "Cancelling", "Cancelled"),
    *("Unchanged", "Promoted", "Refused", "Rejected"),
)
_GRACE_BEATS = 2
_RETRY_SECONDS = 1
_CANCELLING_AT_MOST = timedelta(seconds=45)


def install_detector() -> None:
    """Create or update the automation, which serves every project on the server."""
    automation = AutomationCore(
        name=DETECTOR,
        trigger=EventTrigger(
            posture=Posture.Proactive,
            after={_BEAT},
            expect={_BEAT, *(f"prefect.flow-run.{name}" for name in _ENDINGS)},
            match={"prefect.resource.id": "prefect.flow-run.*"},
            for_each={"prefect.resource.id"},
            threshold=1,
            within=timedelta(seconds=settings.silence_seconds()),
        ),
        actions=[
            ChangeFlowRunState(state=StateType.CRASHED, name=None, message=SILENT, force=False)
        ],
    )
    match client().read_automations_by_name(DETECTOR):
        case []:
            client().create_automation(automation)
        # An update forgets the runs that are being watched, so it is made only for a reason.
        case [old, *_] if getattr(old.trigger, "within", None) != timedelta(
            seconds=settings.silence_seconds()
        ):
            client().update_automation(old.id, automation)


def beat(run: UUID) -> None:
    """Tell the server that a run is alive."""
    event = Event(
        event=_BEAT, resource=Resource({"prefect.resource.id": f"prefect.flow-run.{run}"})
    )
    client().request("POST", "/events", json=[event.model_dump(mode="json")])


def is_unwatched(run: FlowRun) -> bool:
    """Whether the detector has lost track of a silent run, as when the server died with it."""
    since = datetime.now(UTC) - timedelta(seconds=2 * settings.silence_seconds())
    if run.state is None or run.state.timestamp > since:
        return False
    recent = {
        "occurred": {"since": since},
        "event": {"name": [_BEAT]},
        "resource": {"id": [f"prefect.flow-run.{run.id}"]},
    }
    return not client().read_events(EventFilter.model_validate(recent), limit=1).events


def has_crashed(run: FlowRun) -> bool:
    """Whether a run has crashed beyond doubt."""
    if run.state is None or not run.state.is_crashed():
        return False
    grace = timedelta(seconds=_GRACE_BEATS * settings.beat_seconds())
    return run.state.message != SILENT or datetime.now(UTC) > run.state.timestamp + grace


def has_ended(run: FlowRun) -> bool:
    """Whether a run is over for good."""
    assert run.state is not None
    return has_crashed(run) if run.state.is_crashed() else run.state.is_final()


def give_up_on(run: FlowRun) -> None:
    """Mark a crash as dealt with. Should the run be alive after all, it stops on seeing this."""
    client().update_flow_run(run.id, tags=[*run.tags, GIVEN_UP])


def supervise(body: Callable[[], State[None]], parent: UUID | None = None) -> State[None]:
    """Run a deployed flow's body with beats. A user's error becomes a Failed state."""
    for name in ("prefect.flow_runs", "prefect.engine"):
        logging.getLogger(name).addFilter(_adds_something)
    if this_run().deployment_id:
        # Ctrl-C in the worker's terminal is the worker's to pass on, once, as SIGTERM.
        signal.signal(signal.SIGINT, lambda *_: None)
    with _beating(this_run().id, parent):
        try:
            state = body()
        except StageKilledError as error:
            state = Crashed(message=str(error))
        except (TreadleError, OSError) as error:
            state = Failed(message=describe(error))
        # Prefect itself tries for only a minute to record the result.
        ask(client().hello)
    return state


def _adds_something(record: logging.LogRecord) -> bool:
    """Prefect raises a Failed state once more on its way out, and logs that as unexpected."""
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun | CrashedRun))


@contextmanager
def _beating(run: UUID, parent: UUID | None) -> Iterator[None]:
    stopped = threading.Event()

    def keep_beating() -> None:
        # Prefect's growing pauses between retries would delay the first beat after an outage.
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
            while not stopped.is_set():
                try:
                    if not _check_in(run, parent):
                        return
                    stopped.wait(settings.beat_seconds())
                except Exception as error:
                    if not is_outage(error):
                        print(f"Could not report to the server: {describe(error)}", flush=True)
                    stopped.wait(_RETRY_SECONDS)

    thread = threading.Thread(
        target=contextvars.copy_context().run, args=[keep_beating], daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(timeout=5)


def _check_in(run_id: UUID, parent_id: UUID | None) -> bool:
    """Send a beat and act on the run's state; returns whether to go on."""
    run = _read(run_id)
    if run and run.state and run.state.message == SILENT and GIVEN_UP not in run.tags:
        client().set_flow_run_state(run_id, Running(message="Still alive."), force=True)
    elif run is None or run.state is None or run.state.is_final():
        os.kill(os.getpid(), signal.SIGTERM)
        return False
    elif run.state.is_cancelling():
        # Its worker would have killed this process by now, unless it is dead or has lost touch.
        if datetime.now(UTC) > run.state.timestamp + _CANCELLING_AT_MOST:
            client().set_flow_run_state(run_id, Cancelled(), force=True)
        return True
    if parent_id and ((parent := _read(parent_id)) is None or has_ended(parent)):
        client().set_flow_run_state(run_id, Cancelling(message="The run that sent it has ended."))
    else:
        beat(run_id)
    return True


def _read(run: UUID) -> FlowRun | None:
    try:
        return client().read_flow_run(run)
    except ObjectNotFound:
        return None
