"""One logged name over one pass."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.errors import ConfigurationError

_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}


def reduction_name(reduce_fx: str | Callable[..., Any]) -> str:
    name = reduce_fx.lower() if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", "")
    if name not in _REDUCTIONS:
        raise ConfigurationError(
            f"reduce_fx={reduce_fx!r} is not supported. Use mean, sum, min or max, or log a "
            "torchmetrics object."
        )
    return _REDUCTIONS[name]


def read(values: Sequence[Any]) -> list[Any]:
    """Numbers and scalar tensors as Python numbers, with one device read for each dtype."""
    types = set(map(type, values))
    if types <= {int, float}:
        return list(values)
    if types == {Tensor} and len({(value.dtype, value.is_cpu) for value in values}) == 1:
        return torch.stack(tuple(values)).tolist()
    kinds: dict[Any, list[int]] = {}
    for place, value in enumerate(values):
        if isinstance(value, Tensor):
            kinds.setdefault((value.dtype, value.is_cpu), []).append(place)
    numbers = list(values)
    for places in kinds.values():
        stacked = torch.stack([numbers[place] for place in places]).tolist()
        for place, number in zip(places, stacked, strict=True):
            numbers[place] = number
    return numbers


def as_tensor(number: float, *, double: bool = False) -> Tensor:
    """A metric as users get it: in the default dtype, unless that would round a count."""
    large_count = abs(number) > 2**24 and float(number).is_integer()
    dtype = torch.float64 if double or large_count else torch.get_default_dtype()
    return torch.tensor(number, dtype=dtype, device="cpu")


class Series:
    """Values wait here as they were logged, and are folded into a total in bulk."""

    __slots__ = ("double", "reduction", "total", "values", "weight", "weights")

    def __init__(
        self, reduction: str, total: float | None = None, weight: float = 0, double: bool = False
    ) -> None:
        self.reduction, self.total, self.weight, self.double = reduction, total, weight, double
        self.values: list[Any] = []
        self.weights: list[Any] = []

    def fold(self) -> None:
        if not self.values:
            return
        self.double = getattr(self.values[-1], "dtype", None) is torch.float64
        # One at a time in double precision, so the result does not depend on when folds happen.
        for value, weight in zip(read(self.values), read(self.weights), strict=True):
            if self.reduction != "mean":
                self._add(value, weight)
            elif weight:  # The mean of no samples is NaN, and must not count.
                self._add(value * weight, weight)
        self.values.clear()
        self.weights.clear()

    def merge(self, other: "Series") -> None:
        self.double |= other.double
        if other.total is not None:
            self._add(other.total, other.weight)

    def result(self) -> Tensor | None:
        if self.total is None:
            return None
        value = self.total / self.weight if self.reduction == "mean" else self.total
        return as_tensor(value, double=self.double)

    def state(self) -> tuple[str, float | None, float, bool]:
        """The constructor's arguments for an equal series."""
        self.fold()
        return self.reduction, self.total, self.weight, self.double

    def _add(self, amount: float, weight: float) -> None:
        self.weight += weight
        if self.total is None or math.isnan(amount):
            self.total = amount
        elif self.reduction in ("mean", "sum"):
            self.total += amount
        else:
            self.total = (max if self.reduction == "max" else min)(self.total, amount)
