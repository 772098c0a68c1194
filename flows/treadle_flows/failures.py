"""What a failed run tells the people who read its state or are notified of it."""

import errno
import re
import socket

from treadle.errors import TreadleError


def describe(error: Exception) -> str:
    """The cause, and for a full disk, which the system reports without a place, the remedy."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"{error}. A disk of {socket.gethostname()}, or the remote's, is full. "
            "Make room, for example with `dvc gc --all-experiments`."
        )
    is_for_users = isinstance(error, TreadleError | OSError)
    return without_passwords(str(error) if is_for_users else repr(error))


def without_passwords(text: str) -> str:
    """HTTP errors quote the server's URL whole, with any user and password in it."""
    return re.sub(r"(https?://)[^\s/]*@", r"\1", text)
