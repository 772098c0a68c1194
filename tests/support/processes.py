"""Waiting and clean-up for tests that start real servers."""

import contextlib
import time

import psutil


def wait_for(condition, what, timeout=240, interval=0.2):
    """The first true result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(interval)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_tree(popen):
    """Kill a child and all its descendants at one instant, as a power cut would."""
    if popen.poll() is not None:
        return
    root = psutil.Process(popen.pid)
    frozen = set()
    while fresh := {root, *root.children(recursive=True)} - frozen:
        for process in fresh:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        frozen |= fresh
    for process in frozen:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    popen.wait()
