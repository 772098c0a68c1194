"""The child behind `server.Server`: serves Prefect's API until its parent closes the pipe."""

import asyncio
import fcntl
import gc
import os
import socket
import sys
import threading

_STOP_SECONDS = 10


def _migrate() -> None:
    """Bring the database up to date, one server at a time: two at once corrupt a new one."""
    from prefect.server.database import provide_database_interface
    from prefect.settings import get_current_settings

    async def migrate() -> None:
        database = provide_database_interface()
        try:
            await database.create_db()
        finally:
            await (await database.engine()).dispose()

    home = get_current_settings().home
    try:
        home.mkdir(parents=True, exist_ok=True)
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

    _migrate()
    app = retrying(create_app(ephemeral=embedded))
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
