"""`save_hyperparameters`: remembering a constructor's arguments, and building from them again."""

import inspect
from argparse import Namespace
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, Self

from treadle.checkpoint.plain import Omitted
from treadle.errors import CheckpointError, ConfigurationError


class AttributeDict(dict[str, Any]):
    """A dict whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"No hyperparameter {name!r}. Saved: {sorted(self)}.") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class Hyperparameters:
    """Gives `save_hyperparameters` and `hparams`."""

    # The constructor's parameter that takes all of them as one mapping; else "kwargs".
    _hparams_name = "kwargs"
    _log_hparams = True

    @property
    def hparams(self) -> AttributeDict:
        saved: AttributeDict = vars(self).setdefault("_hparams", AttributeDict())
        return saved

    def save_hyperparameters(
        self, *chosen: Any, ignore: Sequence[str] | str | None = None, logger: bool = True
    ) -> None:
        """Keep the constructor's arguments in `hparams` and in checkpoints.

        Give nothing for all of them, names for some, or one mapping or namespace for its items.
        """
        arguments = _constructor_arguments(self, inspect.currentframe())
        if len(chosen) == 1 and isinstance(chosen[0], Mapping | Namespace):
            names = (name for name, value in arguments.items() if value is chosen[0])
            self._hparams_name = next(names, "kwargs")
            arguments = dict(vars(chosen[0]) if isinstance(chosen[0], Namespace) else chosen[0])
        elif unknown := [n for n in chosen if not isinstance(n, str) or n not in arguments]:
            raise ConfigurationError(
                f"save_hyperparameters got {unknown}, which are not arguments of the constructor. "
                f"Give names from {sorted(arguments)}, or one dict."
            )
        elif chosen:
            arguments = {name: arguments[name] for name in chosen}
        ignored = [ignore] if isinstance(ignore, str) else ignore or ()
        self.hparams.update({k: v for k, v in arguments.items() if k not in ignored})
        for name in ignored:
            self.hparams.pop(name, None)
        self._log_hparams = logger

    @classmethod
    def _from_saved(cls, saved: Mapping[str, Any], name: str, overrides: dict[str, Any]) -> Self:
        """Build from saved hyperparameters; `name` is the parameter that takes them as one."""
        parameters = inspect.signature(cls).parameters
        if name != "kwargs" and name in parameters:
            inner = {key: overrides.pop(key) for key in list(overrides) if key not in parameters}
            values = AttributeDict({**saved, **inner})
            arguments = {name: values, **overrides}
        else:
            takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
            kept = {key: value for key, value in saved.items() if takes_any or key in parameters}
            arguments = {**kept, **overrides}
        if omitted := Omitted.paths_in(arguments):
            raise CheckpointError(
                f"The checkpoint does not hold {', '.join(omitted)}: it stores plain data only. "
                f"Pass the value, as in load_from_checkpoint(path, {omitted[0].split('.')[0]}=...)."
            )
        return cls(**arguments)


def _constructor_arguments(instance: object, frame: FrameType | None) -> dict[str, Any]:
    """The arguments of the `__init__` calls on `instance` that are under way; outer ones win."""
    found: dict[str, Any] = {}
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            names, _, keywords, values = inspect.getargvalues(frame)
            if names and values.get(names[0]) is instance:
                found.update({name: values[name] for name in names[1:] if name in values})
                found.update(values.get(keywords, {}) if keywords else {})
        frame = frame.f_back
    return found
