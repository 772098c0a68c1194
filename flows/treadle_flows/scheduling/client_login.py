"""Gives Prefect's clients the login of a server that Treadle started, and for that server alone."""

import errno
import os
import re
import sys
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.request import proxy_bypass

from pydantic import BaseModel, SecretStr

from treadle_flows.scheduling.announcements import HOST, Announcement, running

if TYPE_CHECKING:
    from prefect.settings import Settings

VARIABLE = "PREFECT_API_AUTH_STRING"

_LOCAL_URL = re.compile(r"http://(?:127\.0\.0\.1|localhost):(\d+)/api/?")

_known: dict[tuple[Path, int], Announcement] = {}
"""By home and port. A server stays known while it is away, so that a restart can be waited out."""


def extend(settings_class: type["Settings"]) -> None:
    """Complete every set of settings as it is made: each copy may name another server."""
    initialise = settings_class.__init__

    @wraps(initialise)
    def initialise_and_complete(self: "Settings", /, *arguments: Any, **values: Any) -> None:
        initialise(self, *arguments, **values)
        if server := _server_for(self):
            _point(self, server)

    settings_class.__init__ = initialise_and_complete  # type: ignore[assignment,method-assign]


def _server_for(settings: "Settings") -> Announcement | None:
    """Treadle's server that the URL names; with no URL, that of the project we are in."""
    home = settings.home.absolute()
    if not settings.api.url:
        servers = [one for one in running(home) if one.project and _is_inside(one.project)]
        server = max(servers, key=lambda one: len(one.project or ""), default=None)
    elif match := _LOCAL_URL.fullmatch(settings.api.url):
        port = int(match[1])
        server = next((one for one in running(home) if one.port == port), _known.get((home, port)))
    else:
        return None
    if server:
        if (home, server.port) not in _known:
            _confine(home, server)
        _known[home, server.port] = server
    return server


def _is_inside(project: str) -> bool:
    try:
        return Path.cwd().is_relative_to(project)
    except FileNotFoundError:  # The working directory has been deleted.
        return False


def _point(settings: "Settings", server: Announcement) -> None:
    address = f"http://{HOST}:{server.port}"  # As `localhost` it could be another's, on ::1.
    api = settings.api
    api.url = f"{address}/api"
    settings.api = api  # Copies keep only what has been assigned.
    _override(api, auth_string=SecretStr(server.login), key=None)
    _override(settings.client, custom_headers={})  # A team's proxy may need an Authorization.
    if settings.ui_url is None:
        _override(settings, ui_url=address)


def _override(model: BaseModel, **values: object) -> None:
    """Set values that copies of the settings, and the environment of children, do not inherit."""
    vars(model).update(values)
    model.model_fields_set.difference_update(values)


def _confine(home: Path, server: Announcement) -> None:
    """Close the other ways by which this process could pass the login on."""
    # From a parent. In the environment it would go to every server, and to every child.
    if os.environ.get(VARIABLE) == server.login:
        del os.environ[VARIABLE]

    if not proxy_bypass(place := f"{HOST}:{server.port}"):
        others = os.environ.get("no_proxy", os.environ.get("NO_PROXY"))
        os.environ["no_proxy"] = f"{others},{place}" if others else place

    # A worker outlasts the server, and anyone may take the port that it has left.
    def check_connection(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect" and arguments[1] == (HOST, server.port):
            if not any(one.port == server.port for one in running(home)):
                raise ConnectionRefusedError(errno.ECONNREFUSED, "`treadle up` has stopped")

    sys.addaudithook(check_connection)
