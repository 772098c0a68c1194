"""Graphs collated once, from which a batch is cut with a few indexing operations."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.errors import ConfigurationError
from treadle.solver.graphs import graph_library
from treadle.solver.labels import find_columns, labels_of, matched


def _starts(sizes: Tensor) -> Tensor:
    """Where each of consecutive runs of `sizes` starts, and where the last one ends."""
    return torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])


class Ragged:
    """One tensor per graph, all concatenated along `dim`."""

    def __init__(self, pieces: Sequence[Tensor], dim: int = 0) -> None:
        self.values = torch.cat([piece.detach() for piece in pieces], dim).cpu()
        self.dim = dim
        self.sizes = torch.tensor([piece.shape[dim] for piece in pieces])
        self._starts = _starts(self.sizes)

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The pieces of the graphs `rows`, concatenated, and the size of each."""
        sizes = self.sizes[rows]
        shift = (self._starts[rows] - _starts(sizes)[:-1]).repeat_interleave(sizes)
        return self.values.index_select(self.dim, shift + torch.arange(len(shift))), sizes


class _Layout:
    """How consecutive graphs fall into batches of `batch_size`."""

    def __init__(self, graphs: int, batch_size: int) -> None:
        position = torch.arange(graphs)
        self.place = position % batch_size
        self._first = position - self.place
        self.bounds = [*range(0, graphs, batch_size), graphs]

    def offsets(self, sizes: Tensor) -> Tensor:
        """For each graph, the sum of `sizes` over those before it in its batch."""
        starts = _starts(sizes)
        return starts[:-1] - starts[self._first]

    def totals(self, sizes: Tensor) -> list[int]:
        return _starts(sizes)[self.bounds].diff().tolist()

    def pointers(self, sizes: Tensor) -> Sequence[Tensor]:
        """For each batch, where each of its graphs starts, and where the last one ends."""
        graphs = torch.arange(len(sizes))
        batch = (self.place == 0).cumsum(0) - 1
        pointers = sizes.new_zeros(len(sizes) + len(self.bounds) - 1)
        pointers[graphs + batch + 1] = self.offsets(sizes) + sizes
        return torch.split(pointers, [count + 1 for count in self.totals(torch.ones_like(sizes))])


def split_ragged(values: Ragged, rows: Tensor, batch_size: int, device: Any) -> Sequence[Tensor]:
    taken, sizes = values.take(rows)
    return torch.split(taken.to(device), _Layout(len(rows), batch_size).totals(sizes))


@dataclass
class _Field:
    stored: Ragged
    # What each graph adds to the values of those after it, such as its nodes to `edge_index`.
    increments: Tensor | None


class GraphStore:
    """Gives the batches that `Batch.from_data_list` would, without visiting each graph again.

    Attributes come out as plain tensors; `labels` holds the names of those that had any.
    """

    def __init__(self, graphs: Sequence[Any]) -> None:
        first = graphs[0]
        keys = set(first.keys())
        for position, graph in enumerate(graphs):
            if set(graph.keys()) != keys:
                raise ConfigurationError(
                    f"Graph {position} has the attributes {sorted(graph.keys())} but graph 0 has "
                    f"{sorted(keys)}. Give all graphs of a condition the same ones."
                )
        self.nodes = torch.tensor([graph.num_nodes or 0 for graph in graphs])
        self.labels: dict[str, list[str]] = {}
        self._fields: dict[str, _Field] = {}
        self._objects: dict[str, list[Any]] = {}
        self._states_node_count = "num_nodes" in keys
        for key in sorted(keys - {"num_nodes", "batch", "ptr"}):
            self._collate(key, graphs)
        self._graph_type: Any = type(first)
        self._storage_type = type(first._store)
        self._private = {k: v for k, v in vars(first).items() if k != "_store"}

    def _collate(self, key: str, graphs: Sequence[Any]) -> None:
        values = [graph[key] for graph in graphs]
        if isinstance(values[0], int | float):
            values = list(torch.tensor(values))
        if not isinstance(values[0], Tensor):
            self._objects[key] = values
            return
        if (names := labels_of(values[0])) is not None:
            self.labels[key] = names
        pieces = [in_order(value, names, f"`{key}` of graph {i}") for i, value in enumerate(values)]
        dim = graphs[0].__cat_dim__(key, pieces[0], graphs[0]._store)
        if dim is None or pieces[0].ndim == 0:
            pieces, dim = [piece[None] for piece in pieces], 0
        try:
            stored = Ragged(pieces, dim % pieces[0].ndim)
        except RuntimeError as error:
            raise ConfigurationError(
                f"The graphs' `{key}` cannot be batched: it must be dense and have the same "
                f"columns in all of them. {error}"
            ) from error
        steps = [g.__inc__(key, piece, g._store) for g, piece in zip(graphs, pieces, strict=True)]
        increments = torch.stack(steps) if isinstance(steps[0], Tensor) else torch.tensor(steps)
        self._fields[key] = _Field(stored, increments if increments.any() else None)

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def bytes_per_graph(self) -> float:
        return sum(field.stored.values.nbytes for field in self._fields.values()) / len(self)

    def keep_columns(self, key: str, names: Sequence[str], what: str) -> None:
        """Reduce the labelled attribute `key` to the columns `names`, in that order."""
        stored = self._fields[key].stored
        stored.values = stored.values[..., find_columns(self.labels[key], names, what)]
        self.labels[key] = list(names)

    def batches(self, rows: Tensor, batch_size: int, device: Any) -> Iterator[Any]:
        """The graphs `rows`, in batches. Each attribute is gathered once for all of them."""
        layout = _Layout(len(rows), batch_size)
        nodes = self.nodes[rows]
        node_totals = layout.totals(nodes)
        columns: dict[str, Sequence[Any]] = {}
        slices: dict[str, Sequence[Tensor]] = {}
        shifts: dict[str, Sequence[Tensor | None]] = {}
        for key, field in self._fields.items():
            values, sizes = field.stored.take(rows)
            slices[key] = layout.pointers(sizes)
            shifts[key] = [None] * len(node_totals)
            if field.increments is not None:
                offsets = _offsets_by_batch(layout, field.increments[rows])
                values = _shifted(values, field.stored.dim, offsets.repeat_interleave(sizes, dim=0))
                shifts[key] = offsets.split(batch_size)
            pieces = values.to(device).split(layout.totals(sizes), field.stored.dim)
            columns[key] = [piece.contiguous() for piece in pieces]
        for key, objects in self._objects.items():
            columns[key] = [[objects[i] for i in part.tolist()] for part in rows.split(batch_size)]
            slices[key] = layout.pointers(torch.ones_like(nodes))
            shifts[key] = [None] * len(node_totals)
        if self._states_node_count:
            columns["num_nodes"] = node_totals
        columns["batch"] = layout.place.repeat_interleave(nodes).to(device).split(node_totals)
        columns["ptr"] = [pointers.to(device) for pointers in layout.pointers(nodes)]
        for i, pointers in enumerate(columns["ptr"]):
            yield self._batch(
                {key: values[i] for key, values in columns.items()},
                _num_graphs=len(pointers) - 1,
                _slice_dict={key: values[i] for key, values in slices.items()},
                _inc_dict={key: values[i] for key, values in shifts.items()},
            )

    def _batch(self, attributes: dict[str, Any], **bookkeeping: Any) -> Any:
        # `Batch(...)` inspects its base class on every call, which costs more than a small step.
        batch: Any = object.__new__(_batch_type(self._graph_type))
        store = self._storage_type(_parent=batch)
        vars(store).update(bookkeeping, _mapping=attributes)
        vars(batch).update(self._private, _store=store)
        return batch


@functools.lru_cache(maxsize=16)
def _batch_type(graph_type: Any) -> Any:
    return type(graph_library("torch_geometric.data").Batch(_base_cls=graph_type))


def in_order(value: Tensor, names: Sequence[str] | None, what: str) -> Tensor:
    """The plain values of one of several tensors whose columns are to be `names`."""
    own = labels_of(value)
    if (own is None) != (names is None):
        raise ConfigurationError(
            f"{what} has the labels {own} but the first has {names}. Label all of them or none."
        )
    ordered: Tensor = matched(value, names, what)
    return ordered


def _offsets_by_batch(layout: _Layout, increments: Tensor) -> Tensor:
    columns = increments.reshape(len(increments), -1).unbind(1)
    return torch.stack([layout.offsets(column) for column in columns], 1).view_as(increments)


def _shifted(values: Tensor, dim: int, offsets: Tensor) -> Tensor:
    """Add `offsets[i]`, a number or a column such as a bipartite graph's, to slice i of `dim`."""
    if offsets.ndim == 1:
        offsets = offsets.view(-1, *[1] * (values.ndim - 1))
    elif offsets.ndim > values.ndim:
        offsets = offsets.squeeze(dim + 1)
    return values + offsets.movedim(0, dim).to(values.dtype)
