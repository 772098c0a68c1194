"""The conditions' losses joined into one, and the names under which they are logged."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from treadle.solver.batches import Parts


def member_metric(name: str, position: int) -> str:
    return f"{name}_member_{position}"


class Objective:
    """`losses` have an entry for each condition in `batch`: a number, or one for each member."""

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._weights = weights

    def total(self, batch: Any, losses: Sequence[Tensor]) -> Tensor:
        """The weighted sum to differentiate."""
        if isinstance(batch, Parts) and batch.balance is not None:
            losses = _times(losses, batch.balance)
        return self._weighted(self._conditions_in(batch), losses)

    def measure(
        self, batch: Any, losses: Sequence[Tensor], stage: str, by_member: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The members' mean of `total`, and the values to log, by name."""
        names, several = self._conditions_in(batch), len(losses) > 1
        total = shown = self.total(batch, losses)
        if several:
            losses = _times([loss.detach() for loss in losses], batch.scales)
            shown = self._weighted(names, losses)
        logged = {}
        if by_member:
            logged = {member_metric(f"{stage}_loss", i): loss for i, loss in enumerate(shown)}
            total, shown, losses = total.mean(), shown.mean(), [loss.mean() for loss in losses]
        logged[f"{stage}_loss"] = shown
        if stage == "train" or several:
            for name, loss in zip(names, losses, strict=True):
                if name is not None:
                    logged[f"{name}_loss" if stage == "train" else f"{stage}_{name}_loss"] = loss
        return total, logged

    def _conditions_in(self, batch: Any) -> Sequence[str | None]:
        if isinstance(batch, Parts):
            return batch.names
        return list(self._weights) if len(self._weights) == 1 else [None]

    def _weighted(self, names: Sequence[str | None], losses: Sequence[Tensor]) -> Tensor:
        weights = [1.0 if name is None else self._weights[name] for name in names]
        terms = [x if w == 1 else x * w for x, w in zip(losses, weights, strict=True)]
        total: Tensor = functools.reduce(operator.add, terms)
        return total


def _times(losses: Sequence[Tensor], factors: Tensor) -> list[Tensor]:
    return [loss * factors[position].to(loss.dtype) for position, loss in enumerate(losses)]
