"""Descriptions of optimizers, schedulers and weights, to be applied once members are in place."""

from __future__ import annotations

import inspect
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar

from torch import Tensor, optim
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from treadle.errors import ConfigurationError
from treadle.solver.arguments import is_whole

# These update each element by its own gradients alone, so a stack trains as its slices would.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Rprop, optim.ASGD),
)


class _Recipe:
    kwargs: dict[str, Any]
    #: What was last built from this recipe.
    instance: Any = None

    def __init__(self, cls: Any, base: type, kwargs: dict[str, Any]) -> None:
        if not (isinstance(cls, type) and issubclass(cls, base)):
            raise ConfigurationError(
                f"{type(self).__name__} takes a subclass of {base.__name__} and its options, "
                f"not {cls!r}."
            )
        try:
            inspect.signature(cls).bind(None, **kwargs)
        except TypeError as error:
            raise ConfigurationError(f"{cls.__name__}: {error}.") from None
        self.kwargs = kwargs

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "instance"}

    def same_as(self, other: _Recipe | None) -> bool:
        if other is None or type(other) is not type(self):
            return False
        try:
            return self.__getstate__() == other.__getstate__()
        except (RuntimeError, ValueError):  # Options that are arrays.
            return False


class TorchOptimizer(_Recipe):
    """`TorchOptimizer(torch.optim.SGD, lr=0.1)` stands for that optimizer, once per member."""

    def __init__(self, optimizer_class: type[optim.Optimizer], **kwargs: Any) -> None:
        super().__init__(optimizer_class, optim.Optimizer, kwargs)
        self.optimizer_class = optimizer_class

    @property
    def is_elementwise(self) -> bool:
        return self.optimizer_class in _ELEMENTWISE

    @property
    def needs_closure(self) -> bool:
        closure = inspect.signature(self.optimizer_class.step).parameters.get("closure")
        return closure is not None and closure.default is closure.empty

    def build(self, parameters: Iterable[Tensor]) -> optim.Optimizer:
        # A scheduler changes a tensor rate in place, so optimizers cannot share one.
        options: Any = {
            k: v.clone() if isinstance(v, Tensor) else v for k, v in self.kwargs.items()
        }
        optimizer = self.instance = self.optimizer_class(parameters, **options)
        return optimizer


class TorchScheduler(_Recipe):
    """A learning-rate scheduler, stepped every `frequency` epochs, or updates if `interval="step"`.

    A `ReduceLROnPlateau` follows its own member's `monitor`, "val_loss" or "train_loss", or any
    other logged name. A `OneCycleLR` that is given no length spans the whole run.
    """

    def __init__(
        self,
        scheduler_class: type[LRScheduler],
        *,
        interval: str = "epoch",
        frequency: int = 1,
        monitor: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(scheduler_class, LRScheduler, kwargs)
        if interval not in ("epoch", "step"):
            raise ConfigurationError(f'interval must be "epoch" or "step", not {interval!r}.')
        if not is_whole(frequency) or frequency < 1:
            raise ConfigurationError(f"frequency={frequency!r} must be a whole number above 0.")
        self.scheduler_class = scheduler_class
        self.interval = interval
        self.frequency = frequency
        self.monitor = monitor

    @property
    def follows_a_loss(self) -> bool:
        return issubclass(self.scheduler_class, ReduceLROnPlateau)

    def build(self, optimizer: optim.Optimizer, trainer: Any) -> dict[str, Any]:
        """The scheduler, as `configure_optimizers` describes one."""
        options = dict(self.kwargs)
        if self.scheduler_class is OneCycleLR and not options.keys() & {"total_steps", "epochs"}:
            per_step = self.interval == "step"
            length = trainer.estimated_stepping_batches if per_step else trainer.max_epochs
            options["total_steps"] = math.ceil(length / self.frequency)
        self.instance = self.scheduler_class(optimizer, **options)
        return {"scheduler": self.instance, "interval": self.interval, "frequency": self.frequency}


_Kind = TypeVar("_Kind", TorchOptimizer, TorchScheduler)


def one_each(given: Any, kind: type[_Kind], members: int, name: str) -> list[_Kind | None]:
    """A recipe or None for each member, from one for all or a list."""
    recipes = list(given) if isinstance(given, Sequence) else [given]
    for recipe in recipes:
        if recipe is not None and not isinstance(recipe, kind):
            raise ConfigurationError(
                f"{name} must be given as {kind.__name__}(cls, **options), "
                f"not as a {type(recipe).__name__}."
            )
    if len(recipes) not in (1, members):
        raise ConfigurationError(
            f"There are {len(recipes)} {name} for {members} models: give one for all, or one each."
        )
    return recipes * members if len(recipes) == 1 else recipes


class ScalarWeighting:
    """One weight for all conditions, or weights by name, where those left out count 1."""

    def __init__(self, weights: float | Mapping[str, float]) -> None:
        self.values = dict(weights) if isinstance(weights, Mapping) else {}
        self.default = 1.0 if isinstance(weights, Mapping) else weights
        for weight in (self.default, *self.values.values()):
            if not isinstance(weight, Real) or not math.isfinite(weight):
                raise ConfigurationError(f"A weight must be a finite number, not {weight!r}.")

    def resolve(self, conditions: Collection[str]) -> dict[str, float]:
        if unknown := [name for name in self.values if name not in conditions]:
            raise ConfigurationError(
                f"The weighting names {unknown}, but the conditions are {list(conditions)}."
            )
        return {name: float(self.values.get(name, self.default)) for name in conditions}
