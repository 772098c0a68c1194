"""A second process that watches a stage's inputs.

It loads DVC while the stage loads its own libraries, and under `dvc repro` it stays after the
stage has ended, until DVC has hashed the inputs.
"""

import json
import multiprocessing
import os
import signal
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

from treadle.errors import TreadleError
from treadle_tasks.errors import StageError
from treadle_tasks.integrity.changes import Changes

_LOOK_SECONDS = 0.1


class Witness:
    """Stands in for `inputs.Inputs`. Create it before any thread, since it forks."""

    def __init__(self, stage: str, needed: list[str]) -> None:
        self._line, far_end = multiprocessing.Pipe()
        if os.fork() == 0:
            try:
                self._line.close()
                _serve(far_end, stage, needed)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        far_end.close()

    def wait(self) -> None:
        """Return once the inputs have been checked, and are being watched."""
        self._answer()

    def fingerprint(self) -> str:
        """A hash of the inputs."""
        self._line.send_bytes(b"fingerprint")
        return str(self._answer())

    def are_touched(self) -> bool:
        """Whether any file has been written to."""
        self._line.send_bytes(b"are_touched")
        return bool(self._answer())

    def changes(self) -> Changes:
        """What is no longer as it was."""
        self._line.send_bytes(b"changes")
        files, values = self._answer()
        return Changes(files, [(file, key) for file, key in values])

    def ignored(self) -> list[str]:
        """The files among the dependencies that DVC does not hash."""
        self._line.send_bytes(b"ignored")
        return list(self._answer())

    def published(self) -> None:
        """Say that DVC is about to record the stage."""
        self._line.send_bytes(b"published")

    def _answer(self) -> Any:
        try:
            reply = json.loads(self._line.recv_bytes())
        except (EOFError, ConnectionError):
            raise StageError("The process that watches the inputs ended. Run it again.") from None
        if "error" in reply:
            raise StageError(reply["error"])
        return reply["result"]


def _serve(line: Connection, stage: str, needed: list[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when the stage does.
    is_ready = threading.Event()

    def end_with_stage() -> None:  # Checking large inputs takes a while.
        line.poll(None)
        if not is_ready.is_set():
            os._exit(0)

    threading.Thread(target=end_with_stage, daemon=True).start()
    from treadle_tasks.integrity import plain_dvc
    from treadle_tasks.integrity.inputs import of_stage

    def reply(**fields: object) -> None:
        line.send_bytes(json.dumps(fields).encode())

    try:
        try:
            with of_stage(stage, needed) as inputs:
                keeper = plain_dvc.keeper(inputs)
                is_ready.set()
                reply(result=None)
                while True:
                    while not line.poll(_LOOK_SECONDS):
                        inputs.look_at_parameters()
                    if (request := line.recv_bytes().decode()) == "published":
                        break
                    reply(result=getattr(inputs, request)())
                if keeper:
                    keeper.see_through()
        except (TreadleError, OSError) as error:
            reply(error=str(error))
    except (EOFError, ConnectionError):
        return  # The stage has failed or was stopped.
