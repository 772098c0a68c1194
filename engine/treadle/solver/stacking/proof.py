"""Finding a stacked forward, and checking it against the members themselves.

The check runs on disturbed copies of two members, so that it leaves no trace and so that a layer
that starts at zero cannot hide a fault.
"""

from __future__ import annotations

import copy
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from treadle.solver.labels import LabelTensor
from treadle.solver.stacking import kernels, rules, tracing
from treadle.solver.stacking.likeness import difference
from treadle.solver.stacking.mapped import Mapped
from treadle.solver.stacking.program import Program
from treadle.solver.stacking.state import Unstackable, state_of
from treadle.solver.stacking.watch import Watch

# Loose enough for TF32 and reordered sums. A wrong rewrite is wrong in the first digit.
_TOLERANCE = 1e-2
_DROPOUTS = frozenset(
    {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout}
    | {torch.dropout}
)

Forward = Callable[[Sequence[Tensor], Any], Tensor]


@dataclass
class StackedForward:
    #: Takes the stacks and an unlabelled input.
    run: Forward
    method: str
    #: The most values that one layer of one member gives per row of input, or per node.
    width: float
    #: Whether it has graph convolutions, and nothing under vmap, whose tensors per edge are large.
    is_lean_on_edges: bool


@dataclass
class Example:
    """An unlabelled batch, and how to put back the labels that members would see on it."""

    batch: Any
    relabel: Callable[[Any], Any]
    #: Wraps a function in the run's autocast.
    autocast: Callable[[Forward], Forward]

    def fresh(self) -> Any:
        return self.batch.clone()


def rows_of(batch: Any) -> int:
    return int(batch.shape[0] if isinstance(batch, Tensor) else batch.num_nodes)


def prove(members: Sequence[nn.Module], example: Example) -> StackedForward:
    """The fastest stacked forward that does what `members`, already known to be alike, do."""
    device = next(members[0].parameters()).device
    with _without_a_trace(device):
        trial = _Trial(members, example, device)
        failure = ""
        for method, build in trial.candidates():
            try:
                run = build()
                trial.check(run)
            except Exception as error:
                failure = summary(error)
            else:
                return StackedForward(run, method, trial.width, _is_lean_on_edges(run))
    raise Unstackable(f"vmap cannot run them: {failure}")


def _is_lean_on_edges(run: Forward) -> bool:
    program = getattr(run, "__self__", None)
    return (
        isinstance(program, fx.GraphModule)
        and any(node.target is kernels.graph_convolution for node in program.graph.nodes)
        and not any(isinstance(part, Mapped) for part in program.modules())
    )


def summary(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__


@contextmanager
def _without_a_trace(device: torch.device) -> Iterator[None]:
    with (
        tracing.forked_random_state(device),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        # A loop over members inside vmap is no faster than ours.
        warnings.filterwarnings("error", message="There is a performance drop")
        yield


class _NoDropout(TorchFunctionMode):
    """Makes results comparable, and notes the size of the largest one."""

    largest = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DROPOUTS and args:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.grad_fn is not None and result._base is None:
            self.largest = max(self.largest, result.numel())
        return result


class _Trial:
    def __init__(self, members: Sequence[nn.Module], example: Example, device: torch.device):
        self._member = members[0]
        self._generator = torch.Generator().manual_seed(0)
        self._example = example = replace(example, batch=self._varied(example.batch))
        copies = [self._disturbed(member) for member in (members[0], members[-1])]
        self._spare = copies[:1]
        states = [state_of(member) for member in copies]
        self._initial = [torch.stack(pair).detach() for pair in zip(*states, strict=True)]
        self._trainable = [tensor.requires_grad for tensor in states[0]]

        before = tracing.random_state(device)
        with _NoDropout() as mode:
            outputs = torch.stack([self._run_unchanged(member) for member in copies])
        self._is_random = not torch.equal(before, tracing.random_state(device))
        self.width = mode.largest / max(1, rows_of(example.batch))

        self._direction = self._noise(outputs)
        gradients = self._gradients(outputs, [tensor for state in states for tensor in state])
        pairs = zip(gradients[: len(states[0])], gradients[len(states[0]) :], strict=True)
        self._expected_gradients = [
            None if a is None or b is None else torch.stack([a, b]) for a, b in pairs
        ]
        self._expected = [outputs, *(torch.stack(pair) for pair in zip(*states, strict=True))]

    def _noise(self, like: Tensor) -> Tensor:
        return (torch.rand(like.shape, generator=self._generator) - 0.5).to(like)

    def _varied(self, batch: Any) -> Any:
        """A problem may hold mere placeholders, on which any two functions could agree."""
        if isinstance(batch, Tensor) and batch.is_floating_point() and batch.min() == batch.max():
            return batch + 0.5 + 0.5 * self._noise(batch)
        return batch

    @torch.no_grad()
    def _disturbed(self, member: nn.Module) -> nn.Module:
        member = copy.deepcopy(member)
        for tensor in state_of(member):
            if tensor.is_floating_point():
                tensor.mul_(1 + 0.2 * self._noise(tensor))
                if isinstance(tensor, nn.Parameter):
                    tensor.add_(0.1 * self._noise(tensor))
        return member

    def _run_unchanged(self, member: nn.Module) -> Tensor:
        watch, state, batch = Watch([member]), state_of(member), self._example.fresh()
        inputs = [batch] if isinstance(batch, Tensor) else list(batch.to_dict().values())
        inputs = [value for value in inputs if isinstance(value, Tensor)]
        versions = [tensor._version for tensor in inputs]
        output = member(self._example.relabel(batch))
        replaced = not all(map(operator.is_, state, state_of(member)))
        if replaced or watch.changed() or difference(member, self._member):
            raise Unstackable("their forward changes their own attributes")
        if versions != [tensor._version for tensor in inputs]:
            raise Unstackable("their forward changes its input in place")
        if not isinstance(output, Tensor) or isinstance(output, LabelTensor):
            raise Unstackable(f"they return a {type(output).__name__}")
        return output

    def _gradients(self, outputs: Tensor, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        if outputs.requires_grad:
            outputs.backward(self._direction)
        return [tensor.grad for tensor in tensors]

    def candidates(self) -> Iterator[tuple[str, Callable[[], Forward]]]:
        # Where results cannot be compared, only vmap is certain: it runs the members' own code.
        if not self._is_random:
            yield "batched layers", lambda: self._program(functional=False)
            yield "batched layers", lambda: self._program(functional=True)
            # Labels take time and cannot be compiled, and few members look at them.
            yield "vmap", lambda: self._mapped(functional=False, labels=False)
        yield "vmap", lambda: self._mapped(functional=False, labels=True)
        yield "vmap", lambda: self._mapped(functional=True, labels=True)

    def _program(self, functional: bool) -> Forward:
        example = self._example
        # Copying is slow, but a failed candidate may have left marks on its copy.
        member = self._spare.pop() if self._spare else self._disturbed(self._member)
        member.zero_grad()
        trace = tracing.trace(member, lambda: example.relabel(example.fresh()))
        forward: Forward = Program(trace, functional).write(rules.find_rule).forward
        return forward

    def _mapped(self, functional: bool, labels: bool) -> Forward:
        member = copy.deepcopy(self._member)
        mapped = Mapped(member, state_of(member), [False], functional)
        if not labels:
            return mapped.forward
        relabel = self._example.relabel
        return lambda stacks, batch: mapped.forward(stacks, relabel(batch))

    def _stacks(self) -> list[Tensor]:
        pairs = zip(self._initial, self._trainable, strict=True)
        return [stack.clone().requires_grad_(trainable) for stack, trainable in pairs]

    def check(self, run: Forward) -> None:
        outputs = self._example.autocast(run)(self._stacks(), self._example.fresh())
        if outputs.shape != self._direction.shape:
            raise Unstackable("its output has another shape than theirs")
        self._gradients(outputs, [])
        if not self._member.training:
            with torch.no_grad():  # Some layers take another path when nothing needs gradients.
                run(self._stacks(), self._example.fresh())
        if self._is_random:
            return
        stacks = self._stacks()
        with _NoDropout():
            outputs = run(stacks, self._example.fresh())
        gradients = self._gradients(outputs, stacks)
        results = zip([outputs, *stacks], self._expected, strict=True)
        if not all(_close([a], [b]) for a, b in results):
            raise Unstackable("its results differ from theirs")
        if not _close(gradients, self._expected_gradients):
            raise Unstackable("its gradients differ from theirs")


@torch.no_grad()
def _close(found: Sequence[Tensor | None], expected: Sequence[Tensor | None]) -> bool:
    """Each tensor is judged by its own size, unless it is mere rounding beside the largest."""
    if [tensor is None for tensor in found] != [tensor is None for tensor in expected]:
        return False
    pairs = [
        (a, b) for a, b in zip(found, expected, strict=True) if a is not None and b is not None
    ]
    floor = 1e-3 * max((_size(b) for _, b in pairs), default=0.0)
    return all(
        a.dtype == b.dtype
        and (torch.equal(a, b) or _size(a - b) <= _TOLERANCE * max(_size(b), floor))
        for a, b in pairs
    )


def _size(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() and tensor.dtype != torch.bool else 0.0
