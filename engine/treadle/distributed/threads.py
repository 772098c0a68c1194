"""This process's native threads, where Linux shows them."""

import contextlib
import os
from pathlib import Path


def native_threads(prefix: str) -> list[int]:
    """The ids of the threads whose names start with `prefix`."""
    found = []
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has just ended.
            if name.read_text().startswith(prefix):
                found.append(int(name.parent.name))
    return found


def calm_gloo() -> None:
    """Stop gloo's threads from pre-empting others when they wake.

    Its socket thread otherwise displaces the sender and spins on the lock that the sender holds.
    With no core to spare, that makes a small message seven times slower.
    """
    for thread in (*native_threads("gloo_tcp"), *native_threads("pt_gloo")):
        with contextlib.suppress(OSError):
            os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
