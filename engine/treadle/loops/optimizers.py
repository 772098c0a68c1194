"""What `configure_optimizers` returns, in one form."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from treadle.checkpoint.plain import Omitted
from treadle.containers import map_leaves
from treadle.errors import ConfigurationError


@dataclass
class SchedulerConfig:
    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None
    strict: bool = True
    name: str | None = None
    reduce_on_plateau: bool = False
    measured_at: tuple[int, int] | None = dataclasses.field(default=None, init=False)
    """The moment of the last value that a plateau scheduler was given."""


def parse(given: Any, *, automatic: bool) -> tuple[list[Optimizer], list[SchedulerConfig]]:
    if given is None:
        warnings.warn("configure_optimizers gave no optimizer: nothing is trained.", stacklevel=2)
        return [], []
    parts = list(given) if isinstance(given, list | tuple) else [given]
    optimizers: list[Any] = []
    schedulers: list[tuple[Any, str | None]] = []
    if len(parts) == 2 and isinstance(parts[0], list | tuple):
        listed = parts[1] if isinstance(parts[1], list | tuple) else [parts[1]]
        parts, schedulers = list(parts[0]), [(scheduler, None) for scheduler in listed]
    for part in parts:
        if isinstance(part, Mapping):
            _check_keys(part, ["optimizer", "lr_scheduler", "monitor"])
            if part.get("lr_scheduler") is not None:
                schedulers.append((part["lr_scheduler"], part.get("monitor")))
            part = part["optimizer"]
        optimizers.append(part)
    if not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
        raise ConfigurationError(
            "configure_optimizers must return an optimizer, a list of them, two lists "
            "(optimizers, schedulers), or dicts with 'optimizer' and 'lr_scheduler'."
        )
    configs = [_config(scheduler, monitor, automatic) for scheduler, monitor in schedulers]
    for config in configs:
        if getattr(config.scheduler, "optimizer", optimizers[0]) not in optimizers:
            raise ConfigurationError(
                f"The optimizer of {type(config.scheduler).__name__} was not returned by "
                "configure_optimizers. Return the two together."
            )
    return optimizers, configs


def parameters_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list({id(p): p for group in groups for p in group["params"]}.values())


def gradients_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    return [p.grad for p in parameters_of(optimizers) if p.grad is not None]


def scheduler_state(scheduler: Any) -> dict[str, Any]:
    """Its `state_dict`, with that of any scheduler which it holds, as warm-up wrappers do."""
    state: dict[str, Any] = map_leaves(scheduler.state_dict(), _is_scheduler, scheduler_state)
    return state


def load_scheduler_state(scheduler: Any, state: dict[str, Any]) -> None:
    state, live = dict(state), scheduler.state_dict()
    for key, value in live.items():
        held = value if isinstance(value, list | tuple) else [value]
        if key in state and held and all(map(_is_scheduler, held)):
            for inner, saved in zip(
                held, state[key] if held is value else [state[key]], strict=True
            ):
                load_scheduler_state(inner, saved)
            state[key] = value
    for key in Omitted.paths_in(state):  # Functions, which configure_optimizers has made anew.
        state[key] = live.get(key)
    scheduler.load_state_dict(state)


def _is_scheduler(value: Any) -> bool:
    return hasattr(value, "optimizer") and hasattr(value, "state_dict")


def _config(given: Any, monitor: str | None, automatic: bool) -> SchedulerConfig:
    options = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    _check_keys(options, [f.name for f in dataclasses.fields(SchedulerConfig) if f.init])
    config = SchedulerConfig(**{"monitor": monitor, **options})
    config.reduce_on_plateau |= isinstance(config.scheduler, ReduceLROnPlateau)
    if config.interval not in ("step", "epoch") or config.frequency < 1:
        raise ConfigurationError(
            "A scheduler's interval is 'step' or 'epoch', and its frequency 1 or more; got "
            f"{config.interval!r} and {config.frequency!r}."
        )
    if not hasattr(config.scheduler, "state_dict"):
        raise ConfigurationError(
            f"{type(config.scheduler).__name__} is not a scheduler: it has no state_dict."
        )
    if automatic and config.reduce_on_plateau and config.monitor is None:
        raise ConfigurationError(
            "A plateau scheduler needs a value to watch. Return {'optimizer': ..., "
            "'lr_scheduler': {'scheduler': ..., 'monitor': 'val_loss'}}."
        )
    return config


def _check_keys(given: Mapping[str, Any], known: list[str]) -> None:
    if given.keys() - known or known[0] not in given:
        raise ConfigurationError(
            f"configure_optimizers returned a dict with the keys {sorted(given)}. It needs "
            f"{known[0]!r}, and may have {known[1:]}."
        )
