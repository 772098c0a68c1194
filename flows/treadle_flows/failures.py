"""What a failed run tells the people who read its state or are notified of it."""

import errno
import socket

from treadle.errors import TreadleError


def describe(error: Exception) -> str:
    """The cause, and for a full disk, which the system reports without a place, the remedy."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"{error}. A disk of {socket.gethostname()}, or the remote's, is full. "
            "Make room, for example with `dvc gc --all-experiments`."
        )
    return str(error) if isinstance(error, TreadleError | OSError) else repr(error)
