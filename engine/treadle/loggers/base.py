"""What the engine asks of a logger."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from treadle.checkpoint.plain import Flattener

_SECRET_NAME = re.compile(
    r"passw(or)?d|secret|credential|(api|access|private)_?key|(^|(hf|auth|api|access|session)_)token$",
    re.IGNORECASE,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")


class Logger(ABC):
    """Subclass this for a service of your own. Only rank 0's logger is called."""

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> int | str | None:
        return None

    @property
    def log_dir(self) -> str | None:
        """The folder of this run's files, if it has one. Checkpoints go there by default."""
        return None

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None: ...

    def log_hyperparams(self, params: Any) -> None:  # noqa: B027
        """Record the run's hyperparameters."""

    def save(self) -> None:  # noqa: B027
        """Write what is buffered."""

    def finalize(self, status: str) -> None:
        """A run has ended, with "success" or "failed". Another may follow."""
        self.save()

    def state_dict(self) -> dict[str, Any]:
        """The position in the log, for a checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Go back to a position: the resumed run logs what came after it again."""


class Silent:
    """Accepts any call and does nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None


class SilentLogger(Logger, Silent):
    """Takes the loggers' place under `fast_dev_run`, so that code which uses one still runs."""

    experiment = Silent()

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None: ...


def loggable(params: Any) -> dict[str, Any]:
    """Hyperparameters as plain data, with what looks like a credential masked."""
    flat = Flattener(lambda path, tensor: tensor.tolist(), lambda path: True).flatten(params)  # type: ignore[arg-type,return-value]
    masked: dict[str, Any] = _masked("", flat)
    return masked


def _masked(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _masked(str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(name, item) for item in value]
    if isinstance(value, str):
        return "***" if _SECRET_NAME.search(name) else _URL_LOGIN.sub("***@", value)
    return value
