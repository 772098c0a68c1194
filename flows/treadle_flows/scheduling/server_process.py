"""The child behind `server.Server`: serves Prefect's API until its parent closes the pipe."""

import asyncio
import fcntl
import gc
import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

from treadle.errors import TreadleError
from treadle_flows.scheduling import login

_STOP_SECONDS = 10


def _require_login() -> None:
    from prefect.context import refresh_global_settings_context
    from prefect.settings import get_current_settings

    try:
        secret = login.for_server(get_current_settings())
    except (TreadleError, OSError):
        sys.exit(1)  # The parent meets the same error, and reports it.
    os.environ.update(PREFECT_SERVER_API_AUTH_STRING=secret, PREFECT_API_AUTH_STRING=secret)
    refresh_global_settings_context()


def _make_private(database: str) -> None:
    """It holds the commands that workers run, and blocks' secrets beside their key."""
    Path(database).touch(0o600)
    for suffix in ("", "-wal", "-shm"):  # SQLite gives new ones the mode of the first.
        with suppress(FileNotFoundError):
            Path(database + suffix).chmod(0o600)


def _migrate() -> None:
    """Bring the database up to date, one server at a time: two at once corrupt a new one."""
    from prefect.server.database import provide_database_interface
    from prefect.settings import get_current_settings

    async def migrate() -> None:
        database = provide_database_interface()
        engine = await database.engine()
        try:
            file = engine.url.database
            if engine.name == "sqlite" and file and not file.startswith((":memory:", "file:")):
                _make_private(file)
            await database.create_db()
        finally:
            await engine.dispose()

    home = get_current_settings().home
    try:
        login.private_folder(home)
        with (home / "migration.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            asyncio.run(migrate())
    except Exception as error:
        sys.exit(f"Prefect's database in {home} cannot be used: {str(error).splitlines()[0]}")


def _serve(descriptor: int, embedded: bool) -> None:
    gc.disable()  # Starting makes millions of objects and next to no garbage.
    import uvicorn
    from prefect.server.api.server import create_app

    from treadle_flows.scheduling.busy_database import retrying
    from treadle_flows.scheduling.origins import same_origin_only

    _require_login()
    _migrate()
    app = same_origin_only(retrying(create_app(ephemeral=embedded)))
    gc.freeze()
    gc.enable()
    config = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)

    def stop_with_parent() -> None:
        os.read(0, 1)
        server.should_exit = True
        threading.Event().wait(_STOP_SECONDS)
        os._exit(1)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([socket.socket(fileno=descriptor)])
    os._exit(0)  # Everything is stored; tearing the interpreter down would take a second more.


if __name__ == "__main__":
    _serve(int(sys.argv[1]), bool(int(sys.argv[2])))
