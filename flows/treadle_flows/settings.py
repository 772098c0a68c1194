"""What belongs to a machine and not to a project. Each setting is an environment variable."""

import os
from pathlib import Path

from treadle.errors import ConfigurationError

WORKER_FOLDER = "TREADLE_WORKER_FOLDER"

_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}


def keep_offline() -> None:
    """Turn off what Prefect and DVC would report to their makers. Call it before importing them."""
    for name, value in _OFFLINE.items():
        os.environ.setdefault(name, value)


def silence_seconds() -> int:
    """How long a run may give no sign of life before the server marks it Crashed."""
    return _whole_number("TREADLE_SILENCE_SECONDS", default=90, least=10)


def beat_seconds() -> float:
    """The time between a run's signs of life."""
    return min(10, silence_seconds() / 5)


def outage_seconds() -> int:
    """How long a deployed run waits for the Prefect server or S3 to come back."""
    return _whole_number("TREADLE_OUTAGE_SECONDS", default=1800, least=0)


def resubmissions() -> int:
    """How often a crashed run is submitted again."""
    return _whole_number("TREADLE_RESUBMISSIONS", default=3, least=0)


def cpu_slots() -> int:
    """How many ranks a worker without GPUs runs at once."""
    return _whole_number("TREADLE_CPU_SLOTS", default=os.cpu_count() or 1, least=1)


def node_address() -> str | None:
    """The address at which other nodes reach this one, where it cannot be worked out."""
    return os.environ.get("TREADLE_NODE_ADDRESS")


def worker_folder() -> Path:
    """Where a worker keeps its workspaces and DVC cache."""
    return Path(os.environ.get(WORKER_FOLDER, ".")).resolve()


def _whole_number(name: str, default: int, least: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal() or int(text) < least:
        raise ConfigurationError(f"{name} is {text!r}; set it to a whole number from {least} up.")
    return int(text)
