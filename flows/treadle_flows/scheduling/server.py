"""A Prefect server in a child process that ends with its parent."""

import os
import socket
import subprocess
import sys
from typing import Self

from treadle.errors import ConfigurationError

_HOST = "127.0.0.1"
_PROGRAM = f"{__package__}.server_process"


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
            [sys.executable, "-P", "-m", _PROGRAM, str(descriptor), str(int(self._embedded))],
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            pass_fds=[descriptor],
            # After Ctrl-C it has yet to record how the runs ended.
            start_new_session=True,
        )
