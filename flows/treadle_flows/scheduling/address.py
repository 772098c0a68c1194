"""Finding the Prefect server that a command should talk to."""

import os
from typing import Any
from urllib.parse import unquote

from treadle.errors import ConfigurationError
from treadle_tasks import layout

URL_VARIABLE = "PREFECT_API_URL"

ANNOUNCEMENT = layout.WORK / "server.url"
"""Where a running `treadle up` leaves its address for other commands in the project."""


def configured_url() -> str | None:
    """The server named by Prefect's own settings: a variable, a profile or prefect.toml."""
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


def connect() -> str:
    """The URL of a server that answers: the configured one, or else that of `treadle up`."""
    url = configured_url()
    if url is None and ANNOUNCEMENT.exists():
        url = ANNOUNCEMENT.read_text().strip()
    if url is None:
        raise ConfigurationError(
            f"No Prefect server is configured. Set {URL_VARIABLE}, or start one with `treadle up`."
        )
    return use(url)


def use(url: str) -> str:
    """Send the requests of this process and its children to a server, and check that it answers.

    Returns the URL without any login, which moves to the setting that Prefect never logs.
    """
    import httpx
    from prefect.context import get_settings_context
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL

    from treadle_flows.scheduling.api import client

    scheme, separator, rest = url.rpartition("://")
    login, _, place = rest.rpartition("@")
    url = f"{scheme}{separator}{place}"
    updates: dict[Any, str] = {PREFECT_API_URL: url}
    if login:
        updates[PREFECT_API_AUTH_STRING] = unquote(login)
    os.environ.update({setting.name: value for setting, value in updates.items()})
    # Prefect's background threads share this object, but would not see temporary settings.
    context = get_settings_context()
    vars(context)["settings"] = context.settings.copy_with_update(updates)
    try:
        client().read_work_pools(limit=1)
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        remedy = (
            "Set PREFECT_API_AUTH_STRING (PREFECT_API_KEY for Prefect Cloud)."
            if status in (401, 403)
            else f"Check {URL_VARIABLE}; it usually ends in /api."
        )
        raise ConfigurationError(f"{url} answered with {status}. {remedy}") from None
    except (httpx.HTTPError, httpx.InvalidURL):
        raise ConfigurationError(
            f"No Prefect server answers at {url}. "
            f"Start it (`treadle up` does), or correct {URL_VARIABLE}."
        ) from None
    return url
