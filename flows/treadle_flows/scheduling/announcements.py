"""How a running server makes itself known to its owner's other programs.

An announcement is a file that counts only while it is locked. The lock is held by the process that
holds the port, so after `kill -9` nothing vouches for whoever listens there next.
"""

import fcntl
import json
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from treadle_flows.scheduling import login

HOST = "127.0.0.1"


class Announcement(NamedTuple):
    """A server on this machine, and the project that uses it unless told otherwise."""

    port: int
    login: str
    project: str | None


@contextmanager
def announced(home: Path, server: Announcement) -> Iterator[None]:
    """Keep a server known. The caller holds its port all the while."""
    folder = login.private_folder(home)
    for old in _files(home):
        if _read(old) is None:
            old.unlink(missing_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=folder)
    with os.fdopen(descriptor, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(json.dumps(server._asdict()), file=file, flush=True)
        path = Path(draft).rename(draft + _suffix())
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def running(home: Path) -> list[Announcement]:
    """This account's servers of one PREFECT_HOME that are running now."""
    return [server for path in _files(home) if (server := _read(path))]


def _suffix() -> str:
    return f"@{socket.gethostname()}.json"  # Machines may share a home, but not their ports.


def _files(home: Path) -> list[Path]:
    try:
        return [path for path in (home / login.FOLDER).iterdir() if path.name.endswith(_suffix())]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _read(path: Path) -> Announcement | None:
    try:
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                if os.fstat(file.fileno()).st_uid == os.geteuid():
                    return Announcement(**json.load(file))
    except (FileNotFoundError, PermissionError):
        pass
    return None
