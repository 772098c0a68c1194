"""A problem's data with its labels resolved, ready to be cut into batches of plain tensors."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.errors import ConfigurationError
from treadle.solver.graph_store import GraphStore, Ragged, in_order, split_ragged
from treadle.solver.labels import find_columns, labels_of, plain
from treadle.solver.problem import InputTargetCondition
from treadle.solver.variables import Variables

# Rows are gathered for many batches at once, but within these bounds, so that memory stays flat.
_BYTES_PER_GATHER = 4 << 20
_BATCHES_PER_GATHER = 256
_EXAMPLE_SAMPLES = 5
_FINGERPRINT_SAMPLES = 16


class _Rows:
    """A tensor that is never copied whole, so it may be memory-mapped."""

    def __init__(self, values: Tensor, names: list[str] | None, what: str) -> None:
        self._values = plain(values).detach()
        self._columns: list[int] | None = None
        self.bytes_per_row = values.numel() * values.element_size() / len(values)
        labels = labels_of(values)
        if labels is not None and names is not None and labels != names:
            self._columns = find_columns(labels, names, what)

    def batches(self, rows: Tensor, batch_size: int, device: Any) -> Sequence[Tensor]:
        taken = self._values.index_select(0, rows.to(self._values.device))
        if self._columns is not None:
            taken = taken[..., self._columns]
        return torch.split(taken.to(device), batch_size)


class _NodeRows:
    """Targets with one row per node, for graphs of different sizes. Padding is left out."""

    def __init__(self, targets: Any, nodes: Tensor, names: list[str] | None, what: str) -> None:
        counts = nodes.tolist()
        if isinstance(targets, Tensor):
            targets = [padded[:count] for padded, count in zip(targets, counts, strict=True)]
        for position, (target, count) in enumerate(zip(targets, counts, strict=True)):
            if len(target) != count:
                raise ConfigurationError(
                    f"Graph {position} has {count} nodes but {what} has {len(target)} rows for "
                    "it. Give one row per node, or one tensor (graphs, out) for whole graphs."
                )
        names = None if labels_of(targets[0]) is None else names
        self._values = Ragged([in_order(target, names, what) for target in targets])
        self.bytes_per_row = self._values.values.nbytes / len(counts)

    def batches(self, rows: Tensor, batch_size: int, device: Any) -> Sequence[Tensor]:
        return split_ragged(self._values, rows, batch_size, device)


class Samples:
    """One condition's inputs and targets."""

    def __init__(self, name: str, condition: InputTargetCondition, variables: Variables) -> None:
        self._count = len(condition)
        self._inputs: _Rows | GraphStore
        self._targets: _Rows | _NodeRows
        self._nodes: Tensor | None = None
        self._origin = source, target = condition.input, condition.target
        input_of, target_of = (f"the {side} of condition {name!r}" for side in ("input", "target"))
        if isinstance(source, Tensor):
            self._inputs = _Rows(source, variables.inputs, input_of)
            input_bytes = self._inputs.bytes_per_row
        else:
            self._inputs = store = GraphStore(source)
            input_bytes = store.bytes_per_graph
            for key in store.labels:
                store.keep_columns(key, variables.input_labels[key], f"`{key}` in {input_of}")
            if not isinstance(target, Tensor) or _is_padded(target, store.nodes):
                self._nodes = store.nodes
        if self._nodes is None:
            self._targets = _Rows(target, variables.outputs, target_of)
        else:
            self._targets = _NodeRows(target, self._nodes, variables.outputs, target_of)
        self._bytes_per_row = input_bytes + self._targets.bytes_per_row

    def __len__(self) -> int:
        return self._count

    def is_of(self, condition: InputTargetCondition) -> bool:
        return condition.input is self._origin[0] and condition.target is self._origin[1]

    @property
    def are_plain_rows(self) -> bool:
        return isinstance(self._inputs, _Rows)

    def target_rows(self, rows: Tensor) -> int:
        """The length of the target of `rows`, which is their weight in a mean loss."""
        return len(rows) if self._nodes is None else int(self._nodes[rows].sum())

    def batches(self, rows: Tensor, batch_size: int, device: Any) -> Iterator[tuple[Any, Tensor]]:
        """(input, target) for each `batch_size` of `rows`."""
        fitting = int(_BYTES_PER_GATHER // max(1, batch_size * self._bytes_per_row))
        stride = batch_size * max(1, min(fitting, _BATCHES_PER_GATHER))
        for start in range(0, len(rows), stride):
            gathered = rows[start : start + stride]
            inputs = self._inputs.batches(gathered, batch_size, device)
            yield from zip(inputs, self._targets.batches(gathered, batch_size, device), strict=True)

    def example(self, device: Any) -> tuple[Any, Tensor]:
        """A small batch from all over the data."""
        size = max(2, min(_EXAMPLE_SAMPLES, int(_BYTES_PER_GATHER // max(1, self._bytes_per_row))))
        return next(self.batches(_spread(size, len(self)), size, device))

    def fingerprint(self, count: int) -> int:
        """Tells the first `count` rows from other data, by a few of them."""
        rows, checksum = _spread(_FINGERPRINT_SAMPLES, count), 0
        for source in (self._inputs, self._targets):
            if not isinstance(source, GraphStore):
                (values,) = source.batches(rows, len(rows), "cpu")
                checksum = zlib.crc32(values.real.float().numpy().tobytes(), checksum)
        return checksum


def _spread(size: int, count: int) -> Tensor:
    """At most `size` of the first `count` rows, evenly apart."""
    return torch.linspace(0, count - 1, min(size, count), dtype=torch.float64).long()


def _is_padded(target: Tensor, nodes: Tensor) -> bool:
    """Whether `target` is (graphs, nodes, out) with spare rows for some graphs."""
    if target.ndim == 2 and not target.is_floating_point():  # A class for each node.
        return nodes.min().item() < target.shape[1] == nodes.max().item()
    return target.ndim >= 3 and nodes.min().item() < target.shape[1] >= nodes.max().item()
