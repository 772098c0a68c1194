"""Waiting out an outage of the Prefect server or of S3."""

import time
from collections.abc import Callable
from typing import TypeVar

import httpx

from treadle.storage import StorageUnavailableError
from treadle_flows import settings
from treadle_flows.failures import without_passwords

T = TypeVar("T")

_LONGEST_PAUSE = 10


def is_outage(error: BaseException) -> bool:
    """Whether the same request may succeed later."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code >= 500
    return isinstance(error, StorageUnavailableError | httpx.TransportError)


def patiently(action: Callable[[], T]) -> T:
    """The action's result, tried again for as long as an outage may last."""
    deadline = time.monotonic() + settings.outage_seconds()
    pause, told = 0.1, False
    while True:
        try:
            return action()
        except Exception as error:
            if not is_outage(error) or time.monotonic() > deadline:
                raise
            if pause > 2 and not told:
                told = True
                # Imported here: commands that only read the registry do without Prefect.
                from treadle_tasks.orchestration.stage_tasks import log

                log(without_passwords(f"Waiting for a service to come back: {error}"))
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
