"""A Prefect server in a child process that ends with its parent."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from treadle.errors import ConfigurationError
from treadle_flows.scheduling import address, login
from treadle_flows.scheduling.announcements import HOST, Announcement, announced

_PROGRAM = f"{__package__}.server_process"


class Server:
    """The port is held here, so requests wait while the server starts or starts again."""

    def __init__(self, port: int = 0, embedded: bool = False) -> None:
        """An embedded server only records runs: it has no UI, schedules or automations."""
        try:
            self._socket = socket.create_server((HOST, port))
        except (OSError, OverflowError) as error:
            raise ConfigurationError(
                f"Cannot listen on port {port}: {error}. Choose another with --port."
            ) from None
        self.port: int = self._socket.getsockname()[1]
        self.address = f"http://{HOST}:{self.port}"
        self.url = f"{self.address}/api"
        self._embedded = embedded
        self._announcement = ExitStack()
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._socket, self._announcement:
            self._process.communicate()

    def connect(self, project: Path | None = None) -> None:
        """Let this account's programs in, and use the server as soon as it answers.

        In the folder `project`, they use it too unless their settings name another.
        """
        from prefect.settings import get_current_settings

        settings = get_current_settings()
        folder = str(project) if project else None
        server = Announcement(self.port, login.for_server(settings), folder)
        self._wait_until_ready()
        self._announcement.enter_context(announced(settings.home, server))
        address.use(self.url)

    def _wait_until_ready(self) -> None:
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
            "PREFECT_SERVER_UI_API_URL": "/api",  # The page's own origin, also through a tunnel.
            "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": self.address,
            "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
            # `--watch` never hears of an end that came before it and is not yet in the database.
            "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.05",
        }
        if self._embedded:
            variables |= {
                "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
                "PREFECT_SERVER_UI_ENABLED": "false",
            }
        descriptor = self._socket.fileno()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", _PROGRAM, str(descriptor), str(int(self._embedded))],
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            pass_fds=[descriptor],
            # After Ctrl-C it has yet to record how the runs ended.
            start_new_session=True,
        )
