"""The processes of the other ranks on this node: starting them, and learning how they ended."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

from treadle.distributed import wire
from treadle.distributed.threads import native_threads
from treadle.errors import ConfigurationError, RankError

Job = Callable[[], object]
# Runs in a new interpreter, which must find modules where its parent does.
_BOOTSTRAP = """
import sys
report, lifeline, *sys.path[:] = sys.argv[1:]
from treadle.distributed.processes import serve_pickled
serve_pickled(report, int(lifeline))
"""
_POLL_SECONDS = 0.005
_DYING_SECONDS = 0.5
_EXIT_SECONDS = 30.0


def can_fork() -> bool:
    """Forking is instant and shares memory, but CUDA and its autograd threads do not survive it."""
    if sys.platform != "linux" or torch.cuda.device_count():
        return False
    # Tracing with fake tensors can start those threads even where there is no GPU.
    return not native_threads("pt_autograd")


class RankProcesses:
    """Each child reports through files in `folder`, and exits when this process does."""

    def __init__(self, folder: Path, jobs: dict[int, Job]) -> None:
        self._reports = {rank: folder / f"rank{rank}" for rank in jobs}
        self._jobs = jobs
        self._running: dict[int, int] = {}
        self._exit_codes: dict[int, int] = {}
        self._popens: list[subprocess.Popen[bytes]] = []

    @contextlib.contextmanager
    def supervised(self) -> Iterator[None]:
        """Run the children beside the block. If one failed first, its error is the one raised."""
        lifeline, held = os.pipe()
        try:
            for rank, job in self._jobs.items():
                start = self._fork if can_fork() else self._spawn
                self._running[rank] = start(job, self._reports[rank], lifeline, held)
            self._wait_until_ready()
            yield
            self._wait(_EXIT_SECONDS)
        except Exception as error:
            if (cause := self._first_failure(time.time(), error)) is not None:
                raise cause from None
            raise
        finally:
            os.close(lifeline)
            os.close(held)
            for pid in self._running.values():
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            for popen in self._popens:
                popen.poll()

    def _fork(self, job: Job, report: Path, lifeline: int, held: int) -> int:
        pids = []

        def fork() -> None:
            if pid := os.fork():
                pids.append(pid)
            else:
                os.close(held)
                gc.freeze()  # The parent's garbage is the parent's to finalise.
                _serve(lambda: job, report, lifeline)

        sys.stdout.flush()
        sys.stderr.flush()
        # From a new thread: OpenMP hangs in a child that inherits its thread's pool of workers.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            thread = threading.Thread(target=fork)
            thread.start()
            thread.join()
        return pids[0]

    def _spawn(self, job: Job, report: Path, lifeline: int, held: int) -> int:
        try:
            report.with_suffix(".job").write_bytes(wire.dumps(job))
        except Exception as error:
            raise ConfigurationError(
                f"The model, data or callbacks cannot be sent to the other ranks: {error}. "
                "Create that object in a setup hook, or start the script with torchrun."
            ) from error
        command = [sys.executable, "-c", _BOOTSTRAP, str(report), str(lifeline), *sys.path]
        self._popens.append(
            subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[lifeline])
        )
        return self._popens[-1].pid

    def _wait_until_ready(self) -> None:
        """Connecting would wait for half an hour for a rank that could not even start."""
        while not all(report.with_suffix(".ready").exists() for report in self._reports.values()):
            self._wait(_POLL_SECONDS)
            if self._exit_codes:
                raise RankError("A rank ended before it had started.")

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._running and time.monotonic() < deadline:
            for rank, pid in list(self._running.items()):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    del self._running[rank]
                    self._exit_codes[rank] = os.waitstatus_to_exitcode(status)
            time.sleep(_POLL_SECONDS if self._running else 0)

    def _first_failure(self, noticed: float, own: Exception) -> BaseException | None:
        """A child's error, if it came before `own`, which is then only the lost connection."""
        if not isinstance(own, RuntimeError):  # Which a lost connection always is.
            return None
        self._wait(_DYING_SECONDS)
        for rank, code in self._exit_codes.items():
            if code and not self._reports[rank].exists():
                how = (
                    f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited {code}"
                )
                return RankError(f"Rank {rank} {how}. If nobody stopped it, check its memory use.")
        reports: list[Any] = [
            (*wire.loads(p.read_bytes()), r) for r, p in self._reports.items() if p.exists()
        ]
        if not reports or min(reports)[0] > noticed:
            return None
        _, text, pickled, rank = min(reports)
        try:
            error: BaseException = wire.loads(pickled)
        except Exception:
            error = RankError(text.strip().splitlines()[-1])
        error.add_note(f"Raised on rank {rank}:\n{text}")
        return error


def serve_pickled(report: str, lifeline: int) -> NoReturn:
    path = Path(report)
    _serve(lambda: wire.loads(path.with_suffix(".job").read_bytes()), path, lifeline)


def _serve(get_job: Callable[[], Job], report: Path, lifeline: int) -> NoReturn:
    """A child's whole life. It never returns into the code that it was forked from."""
    code = 1
    try:
        threading.Thread(target=_exit_with_parent, args=(lifeline,), daemon=True).start()
        job = get_job()
        report.with_suffix(".ready").touch()
        job()
        code = 0
    except BaseException as error:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = wire.dumps(error)
        # Before exiting closes the sockets, so the report is there when the others notice.
        report.with_suffix(".part").write_bytes(
            wire.dumps((time.time(), traceback.format_exc(), pickled))
        )
        report.with_suffix(".part").rename(report)
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


def _exit_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # Returns only when the parent's end of the pipe closes.
    os._exit(1)
