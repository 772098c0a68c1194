"""The login of the servers that Treadle starts: one for each PREFECT_HOME, for its owner's eyes."""

import fcntl
import os
import secrets
import stat
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.errors import ConfigurationError

if TYPE_CHECKING:
    from prefect.settings import Settings

FOLDER = "treadle-login"


def path(home: Path) -> Path:
    """The file with the login that Treadle made."""
    return home / FOLDER / "login"


def for_server(settings: "Settings") -> str:
    """USER:PASSWORD: the user's own PREFECT_SERVER_API_AUTH_STRING, or else the one made here."""
    if own := settings.server.api.auth_string:
        return own.get_secret_value()
    private_folder(settings.home)
    with os.fdopen(os.open(path(settings.home), os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        os.fchmod(file.fileno(), 0o600)
        if not (login := file.read().strip()):
            login = f"treadle:{secrets.token_urlsafe(32)}"
            print(login, file=file, flush=True)
        return login


def private_folder(home: Path) -> Path:
    """The folder for logins, made so that neither other accounts nor git can look into it."""
    home.mkdir(0o700, parents=True, exist_ok=True)
    status = home.stat()
    # Whoever can write here can replace the database. A sticky folder, such as /tmp, prevents that.
    if status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX:
        home.chmod(stat.S_IMODE(status.st_mode) & ~0o022)
    folder = home / FOLDER
    folder.mkdir(0o700, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        raise ConfigurationError(
            f"{folder} belongs to another account. Set PREFECT_HOME to a folder of your own."
        )
    folder.chmod(0o700)
    with (folder / ".gitignore").open("a") as ignored:
        if ignored.tell() == 0:
            ignored.write("*\n")
    return folder
