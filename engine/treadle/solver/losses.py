"""A member's loss function, applied to the outputs of all members."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import ConfigurationError
from treadle.solver.graphs import is_graph
from treadle.solver.stacking.purity import require_pure
from treadle.solver.stacking.watch import Watch

LossFunction = Callable[[Tensor, Tensor], Tensor]

# For these, the loss of all members' outputs together is the mean (or sum) of their losses.
_ELEMENTWISE = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
    *(nn.BCELoss, nn.BCEWithLogitsLoss, nn.PoissonNLLLoss, nn.SoftMarginLoss),
)
_OVER_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
_FEWEST_MEMBERS_FOR_VMAP = 4


class EnsembleLoss:
    """Outputs have the members on their first axis; targets have no such axis."""

    def __init__(self, function: LossFunction) -> None:
        if isinstance(function, type) or not callable(function):
            raise ConfigurationError(
                f"loss must be a loss module or a function, such as nn.MSELoss(), not {function!r}."
            )
        reduction = getattr(function, "reduction", "mean")
        if reduction == "none":
            raise ConfigurationError('The loss must give one number: use reduction="mean".')
        self.function = function
        self._sums = reduction == "sum"
        self._elementwise = type(function) in _ELEMENTWISE
        self._over_classes = type(function) in _OVER_CLASSES
        self._maps: bool | None = None

    def mean(self, outputs: Tensor, target: Tensor) -> Tensor:
        """The mean of the members' losses."""
        members = outputs.shape[0]
        if self._elementwise:
            loss = self.function(outputs, target.expand_as(outputs))
        elif self._over_classes and outputs.ndim > 2:
            repeated = target.expand(members, *target.shape).flatten(0, 1)
            loss = self.function(outputs.flatten(0, 1), repeated)
        else:
            return self.each(outputs, target).mean()
        return loss / members if self._sums else loss

    def each(self, outputs: Tensor, target: Tensor) -> Tensor:
        if outputs.shape[0] >= _FEWEST_MEMBERS_FOR_VMAP and not torch.compiler.is_compiling():
            if self._maps is None:
                self._maps = self._can_be_mapped(outputs, target)
            if self._maps:
                try:
                    return _one_each(_mapped(self.function, outputs, target))
                except RuntimeError:  # Such as a branch on values, taken only now.
                    pass
        losses = [self.function(output, target) for output in outputs]
        if not isinstance(losses[0], Tensor):
            raise ConfigurationError(
                f"The loss gave a {type(losses[0]).__name__}. Make it give a tensor, through "
                "which gradients can flow."
            )
        return _one_each(torch.stack(losses))

    def _can_be_mapped(self, outputs: Tensor, target: Tensor) -> bool:
        holder = nn.Module()
        try:
            holder.function = copy.deepcopy(self.function)  # type: ignore[assignment]
            watch = Watch([holder], require_pure(holder))
            # Without leave to draw random numbers, the trial cannot disturb the run's.
            torch.vmap(holder.function, (0, None))(outputs.detach(), target)  # type: ignore[arg-type]
        except Exception:
            return False
        return not watch.changed()

    def align(self, outputs: Tensor, target: Tensor, batch: Any) -> tuple[Tensor, Tensor]:
        """`outputs` and `target` in shapes that correspond element for element."""
        given = outputs.shape[1:], target.shape
        if not isinstance(batch, Tensor) and is_graph(batch):
            outputs, target = _by_node(outputs, target, batch)
        shape, expected = outputs.shape[1:], target.shape
        if shape != expected:
            indices = not target.is_floating_point() and not self._elementwise
            without_classes = shape[:1] + shape[2:]
            if self._over_classes and indices and expected == (*without_classes, 1):
                return outputs, target.squeeze(-1).long()
            if indices and expected == without_classes and (self._over_classes or shape[1] > 1):
                return outputs, target.long()
            if shape != (*expected, 1):
                raise ConfigurationError(
                    f"A member's output has shape {tuple(given[0])} but the target has shape "
                    f"{tuple(given[1])}. "
                    "They must match, except that a target may lack a last axis of size 1, or "
                    "hold whole-number classes for a classification loss."
                )
            target = target.unsqueeze(-1)
        if target.dtype != outputs.dtype and (self._elementwise or target.is_floating_point()):
            # Under autocast the outputs are the narrower type, and the target must keep its digits.
            target = target.to(torch.promote_types(outputs.dtype, torch.float32))
            outputs = outputs.to(target.dtype)
        return outputs, target


def _mapped(function: LossFunction, outputs: Tensor, target: Tensor) -> Tensor:
    losses: Tensor = torch.vmap(function, (0, None))(outputs, target)
    return losses


def _one_each(losses: Tensor) -> Tensor:
    if losses.numel() != losses.shape[0]:
        raise ConfigurationError(
            f"The loss gave a tensor of shape {tuple(losses.shape[1:])}. Make it give one number."
        )
    return losses.reshape(-1)


def _by_node(outputs: Tensor, target: Tensor, graphs: Any) -> tuple[Tensor, Tensor]:
    """Where both have values per node, in rows or padded per graph, both in rows."""
    if outputs.shape[1:] == target.shape and target.ndim < 3:
        return outputs, target
    pointers = getattr(graphs, "ptr", None)
    if pointers is None:
        pointers = torch.tensor([0, graphs.num_nodes], device=target.device)
    count, nodes = len(pointers) - 1, graphs.num_nodes
    if outputs.shape[1:] == target.shape and count * target.shape[1] == nodes:
        return outputs, target  # There is no padding.
    if outputs.ndim == 3 and target.ndim == 2 and outputs.shape[1] == target.shape[0]:
        return outputs, target  # Both have a row per graph, or both a row per node.

    def in_rows(values: Tensor, first: int) -> Tensor | None:
        shape = values.shape[first:]
        if shape[:1] == (nodes,) and (nodes > count or len(shape) < 3):
            return values
        if len(shape) < 2 or shape[0] != count:
            return None
        sizes = pointers.diff()
        if shape[1] < sizes.max():
            return None
        rows = values.flatten(first, first + 1)
        if count * shape[1] == nodes:
            return rows
        is_real = torch.arange(shape[1], device=sizes.device) < sizes[:, None]
        return rows.index_select(first, is_real.flatten().nonzero().flatten())

    # Scores (graphs, classes) for classes (graphs,) have no target per node, and stay as they are.
    output_rows, target_rows = in_rows(outputs, 1), in_rows(target, 0)
    if output_rows is None or target_rows is None:
        return outputs, target
    return output_rows, target_rows
