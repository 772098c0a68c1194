"""The child behind `driver.Dvc`: answers requests until its parent closes the pipe or dies."""

import json
import os
import queue
import signal
import sys
import threading
from contextlib import suppress
from typing import IO, Any

import psutil

from treadle.errors import TreadleError
from treadle.storage import StorageUnavailableError
from treadle_tasks import garbage
from treadle_tasks.errors import DamageError
from treadle_tasks.integrity.changes import DRIVEN
from treadle_tasks.lifetime import is_alive

# Prefect kills a cancelled run after 30 s, and the saved state has yet to be mirrored.
_SAVE_SECONDS = 20
_TIDY_SECONDS = 2
_BUSY = threading.Lock()


def main(marker: str) -> None:
    """Serve the parent. Stages inherit the output pipe, but not the requests."""
    garbage.collect_rarely()
    os.environ[DRIVEN] = "1"
    pipe = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: _stop_stage())

    from treadle_tasks.orchestration.operations import Operations

    operations = Operations()
    while True:
        name, arguments = json.loads(requests.get())
        try:
            with _BUSY:
                reply = {"result": getattr(operations, name)(**arguments)}
        except Exception as error:
            reply = _explain(error)
        with suppress(BrokenPipeError):
            print(marker + json.dumps(reply), flush=True)


def _listen(pipe: IO[str], requests: "queue.SimpleQueue[str]") -> None:
    for line in pipe:
        requests.put(line)
    _stop_stage()
    # DVC now rewrites its file of locks in place, and fails for good on one that is cut short.
    _BUSY.acquire(timeout=_TIDY_SECONDS)
    os._exit(0)


def _stop_stage() -> None:
    """Ask the stage to save and stop; then kill whatever is left of its tree."""
    this = psutil.Process()
    tree = this.children(recursive=True)
    for child in this.children():
        with suppress(psutil.NoSuchProcess):
            child.terminate()
    for _ in range(_SAVE_SECONDS * 20):
        if not any(map(is_alive, tree)):
            return
        threading.Event().wait(0.05)
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _explain(error: BaseException) -> dict[str, Any]:
    from dvc.exceptions import DvcException

    from treadle_tasks.orchestration.operations import CommandFailedError

    if isinstance(error, CommandFailedError):
        return {"failed_stage": error.stage, "status": error.status}
    if isinstance(error, StorageUnavailableError):
        return {"unavailable": str(error)}
    if isinstance(error, DamageError):
        return {"damage": str(error)}
    if isinstance(error, TreadleError):
        return {"error": str(error)}
    causes = [str(error) if isinstance(error, DvcException) else repr(error)]
    while error.__cause__ is not None:
        error = error.__cause__
        causes.append(str(error))
    return {"error": "DVC: " + ": ".join(filter(None, causes))}


if __name__ == "__main__":
    main(sys.argv[1])
