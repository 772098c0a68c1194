"""A process that ends with its parent. DVC forwards no signal, and SIGKILL cannot be forwarded."""

import contextlib
import os
import signal
import threading
import time

import psutil

_POLL_SECONDS = 0.1
_SECONDS_TO_SAVE = 20


def end_with_parent() -> None:
    """Once the parent is gone, send this process SIGTERM, and kill it if it lingers."""
    watched = [psutil.Process()]
    with contextlib.suppress(psutil.Error):
        parent = watched[0].parent()
        # Some shells stay between DVC and the command that they were given.
        if parent and parent.name().endswith("sh") and "-c" in parent.cmdline():
            watched.append(parent)
    parents = {process: process.ppid() for process in watched}
    threading.Thread(target=_watch, args=(parents,), name="parent-watch", daemon=True).start()


def is_alive(process: psutil.Process) -> bool:
    """Waiting with psutil would reap a child, and its parent would read its status as success."""
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _watch(parents: dict[psutil.Process, int]) -> None:
    with contextlib.suppress(psutil.Error):
        while all(process.ppid() == parent for process, parent in parents.items()):
            time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SECONDS_TO_SAVE)
    for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
        with contextlib.suppress(psutil.Error):
            process.kill()
