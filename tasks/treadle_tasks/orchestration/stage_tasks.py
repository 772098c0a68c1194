"""The Prefect task around each stage."""

from collections.abc import Callable, Iterable

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.exceptions import MissingContextError
from prefect.states import Failed

from treadle.errors import TreadleError
from treadle_tasks.errors import StageError


def log(line: str) -> None:
    """Write a line to the logs of the present task or flow run."""
    try:
        get_run_logger().info("%s", line)
    except MissingContextError:
        print(line, flush=True)


def run_stages(stages: Iterable[str], execute: Callable[[str], None]) -> None:
    """Run each stage as a task of its name. DVC alone decides what is stale."""

    errors: list[Exception] = []

    def attempt(stage: str) -> State[None] | None:
        try:
            execute(stage)
        except (TreadleError, OSError) as error:
            errors.append(error)
            return Failed(message=str(error))  # Raising would bury it under a traceback.
        return None

    for stage in stages:
        as_task = task(name=stage, task_run_name=stage, cache_policy=NO_CACHE, persist_result=False)
        state = as_task(attempt)(stage, return_state=True)
        if not state.is_completed():
            raise errors[0] if errors else StageError(state.message)
