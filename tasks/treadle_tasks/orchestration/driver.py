"""Drives DVC in a child process that lives for the whole run and ends with its parent.

DVC needs its own working directory, is not thread-safe and is slow to import, so a flow keeps it
in one child. Requests go in as JSON lines. Output and replies come back on one pipe, in order.
"""

import json
import os
import re
import secrets
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from treadle.storage import StorageUnavailableError
from treadle_tasks.errors import DamageError, StageError

ERROR_PREFIX = "error: "
_EXCEPTION = re.compile(r"(\[rank\d+\]: )?[\w.]+(Error|Exception): ")
_REMEMBERED_LINES = 200


class StageKilledError(StageError):
    """A signal from outside ended the stage, so another attempt may well succeed."""


class Dvc:
    """One project's DVC. The operations are the methods of `operations.Operations`."""

    def __init__(
        self,
        root: Path,
        log: Callable[[str], None],
        environment: Mapping[str, str] | None = None,
        locks: Sequence[int] = (),
    ) -> None:
        """`locks` are descriptors that stay open until the last stage has really stopped."""
        self.root = root
        self._log = log
        self._marker = secrets.token_hex(16)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "treadle_tasks.orchestration.dvc_process", self._marker],
            cwd=root,
            env={**child_environment(), **(environment or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            pass_fds=locks,
            # Signals for the flow's group must not end DVC before the stage has saved.
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def hang_up(self) -> None:
        """Stop a running stage, which saves first. Another thread's `call` then ends."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def close(self) -> None:
        """Hang up, and wait until no process is left."""
        assert self._process.stdout
        if self._process.stdout.closed:
            return
        self.hang_up()
        with self._process:
            for line in self._process.stdout:
                if line.strip() and self._marker not in line:
                    self._log(line.rstrip())

    def call(self, operation: str, **arguments: object) -> Any:
        """Carry out an operation, logging its output as it comes."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([operation, arguments]), file=self._process.stdin, flush=True)
        recent: deque[str] = deque(maxlen=_REMEMBERED_LINES)
        try:
            for line in self._process.stdout:
                text, marker, reply = line.rstrip().partition(self._marker)
                if text:
                    recent.append(text)
                    self._log(text)
                if marker:
                    break
            else:
                raise StageError(f"DVC's process ended with status {self._process.wait()}.")
        except BaseException:
            self.close()  # Whoever handles a cancellation finds the stage saved and gone.
            raise
        return _result(json.loads(reply), list(recent))


def child_environment() -> dict[str, str]:
    """This process's variables, with its own `treadle` first on PATH, activated or not."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return {**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", "DVC_NO_ANALYTICS": "1"}


def _result(reply: dict[str, Any], output: list[str]) -> Any:
    match reply:
        case {"unavailable": message}:
            raise StorageUnavailableError(message)
        case {"damage": message}:
            raise DamageError(message)
        case {"error": message}:
            raise StageError(message)
        case {"failed_stage": stage, "status": -9 | 137}:
            raise StageKilledError(f"The stage {stage} was killed, perhaps for lack of memory.")
        case {"failed_stage": stage, "status": -15 | 143}:
            raise StageKilledError(f"The stage {stage} was told to stop.")
        case {"failed_stage": stage, "status": status}:
            raise StageError(f"The stage {stage} failed.\n{_cause(status, output)}")
    return reply["result"]


def _cause(status: int, output: list[str]) -> str:
    """A stage's own error message if it gave one, else the best that is known."""
    for position, line in enumerate(output):
        if line.startswith(ERROR_PREFIX):
            # Under several ranks the launcher's own account follows, which adds nothing.
            following = output[position + 1 :]
            rest = following if len(following) < 10 else []
            return "\n".join([line.removeprefix(ERROR_PREFIX), *rest])
    exceptions = [line for line in output if _EXCEPTION.match(line) and "ChildFailed" not in line]
    return (exceptions or output or [f"Its exit status was {status}."])[-1]
