"""Finding the Prefect server that a command should talk to."""

import os
from typing import Any
from urllib.parse import unquote

from treadle.errors import ConfigurationError

URL_VARIABLE = "PREFECT_API_URL"


def configured_url() -> str | None:
    """The server named by Prefect's own settings: a variable, a profile or prefect.toml."""
    from prefect.settings.models.api import APISettings

    return APISettings().url


def connect() -> str:
    """The URL of a server that answers: the configured one, or else that of `treadle up`."""
    from prefect.settings import get_current_settings

    if not (url := get_current_settings().api.url):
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
    # Prefect's background threads share this object, but would not see temporary settings.
    context = get_settings_context()
    vars(context)["settings"] = context.settings.copy_with_update(updates)
    api = context.settings.api
    os.environ[URL_VARIABLE] = api.url or url
    if api.auth_string:  # A run's command may be another Python, which has no Treadle to find it.
        os.environ[PREFECT_API_AUTH_STRING.name] = api.auth_string.get_secret_value()
    try:
        client().read_work_pools(limit=1)
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        remedy = (
            "Set PREFECT_API_AUTH_STRING (PREFECT_API_KEY for Prefect Cloud). "
            "For your own `treadle up`, it is enough to have the same PREFECT_HOME."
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
