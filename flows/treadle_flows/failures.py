"""What a failed run tells the people who read its state or are notified of it."""

import errno
import os
import re
import socket

from treadle.errors import TreadleError

_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT)]
MAKE_ROOM = (
    "Make room, for example with `dvc gc --all-commits --all-experiments`; if other projects "
    "share DVC's cache, name them with `--projects`."
)


def describe(error: Exception) -> str:
    """The cause, and for a full disk, which the system reports without a place, the remedy."""
    is_for_users = isinstance(error, TreadleError | OSError)
    text = without_passwords(str(error) if is_for_users else repr(error))
    if any(words in text for words in _NO_ROOM):  # From DVC, git or a stage, only the text arrives.
        place = f"A disk of {socket.gethostname()}, or the remote's, is full."
        return f"{text.rstrip('.')}. {place} {MAKE_ROOM}"
    return text


def without_passwords(text: str) -> str:
    """HTTP errors quote the server's URL whole, with any user and password in it."""
    return re.sub(r"(https?://)[^\s/]*@", r"\1", text)
