"""A Prefect server in a child process that ends with its parent."""

import asyncio
import fcntl
import gc
import os
import socket
import subprocess
import sys
import threading
from typing import Self

from treadle.errors import ConfigurationError

_HOST = "127.0.0.1"
_STOP_SECONDS = 10


class Server:
    """The port is held here, so requests wait while the server starts or starts again."""

    def __init__(self, port: int = 0, embedded: bool = False) -> None:
        """An embedded server only records runs: it has no UI, schedules or automations."""
        try:
            self._socket = socket.create_server((_HOST, port))
        except (OSError, OverflowError) as error:
            raise ConfigurationError(
                f"Cannot listen on port {port}: {error}. Choose another with --port."
            ) from None
        self.address = f"http://{_HOST}:{self._socket.getsockname()[1]}"
        self.url = f"{self.address}/api"
        self._embedded = embedded
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._socket:
            self._process.communicate()

    def wait_until_ready(self) -> None:
        """Block until the server answers."""
        import httpx

        while self._process.poll() is None:
            try:
                httpx.get(f"{self.url}/health", timeout=2, trust_env=False)
                return
            except httpx.TransportError:
                continue
        raise ConfigurationError(
            "Prefect's server did not start; its own message is above. "
            "To give it a new database, set PREFECT_HOME to an empty folder."
        )

    def restart_if_ended(self) -> bool:
        """Start the server again if it has died; returns whether it had."""
        if self._process.poll() is None:
            return False
        self._process.communicate()
        self._start()
        return True

    def _start(self) -> None:
        variables = {
            "PREFECT_API_URL": self.url,
            "PREFECT_SERVER_UI_API_URL": self.url,
            "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
        }
        if self._embedded:
            variables |= {
                "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
                "PREFECT_SERVER_UI_ENABLED": "false",
            }
        descriptor = self._socket.fileno()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(descriptor), str(int(self._embedded))],
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            pass_fds=[descriptor],
            # After Ctrl-C it has yet to record how the runs ended.
            start_new_session=True,
        )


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
