"""A problem's batches, as a loader for the engine.

Each step has a batch of every condition. An epoch lasts until the longest has been seen once;
shorter ones start over meanwhile.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from treadle.data import BatchSource, Pass, Shard
from treadle.data.transfer import move_to_device
from treadle.errors import ConfigurationError
from treadle.solver.arguments import is_whole
from treadle.solver.samples import Samples


@dataclass
class Parts:
    """One step's `(input, target)` for each of the conditions `names`."""

    #: The first condition's target. Its length is the step's weight in means and gradients.
    lead: Tensor
    names: tuple[str, ...]
    pairs: list[tuple[Any, Tensor]]
    #: Factors for the conditions' losses that make epoch means exact, although some conditions
    #: repeat and some batches are short.
    scales: Tensor | None = None
    #: Factors that make the gradient over all ranks that of one batch of the same samples.
    balance: Tensor | None = None

    def to(self, device: torch.device) -> Parts:
        if self.lead.device == device:
            return self
        pairs, *factors = move_to_device((self.pairs, self.scales, self.balance), device)
        return Parts(pairs[0][1], self.names, pairs, *factors)


def check_batch_size(batch_size: int | None) -> None:
    if batch_size is not None and not (is_whole(batch_size) and batch_size > 0):
        raise ConfigurationError(
            f"batch_size={batch_size!r} must be a whole number above 0, or None for one batch."
        )


def _rows_by_condition(rows: Any, samples: Mapping[str, Samples]) -> dict[str, Tensor]:
    if not isinstance(rows, Mapping) and (rows is None or len(samples) == 1):
        rows = dict.fromkeys(samples, rows)
    if not isinstance(rows, Mapping) or rows.keys() != samples.keys():
        raise ConfigurationError(f"rows must map each of the conditions {list(samples)} to rows.")
    return {name: _positions(given, len(samples[name]), name) for name, given in rows.items()}


def _positions(given: Any, count: int, condition: str) -> Tensor:
    with suppress(TypeError, ValueError, RuntimeError):
        if given is None or isinstance(given, slice):
            given = torch.arange(count)[given or slice(None)]
        rows = torch.as_tensor(given, device="cpu")
        if rows.dtype == torch.bool and rows.shape == (count,):
            rows = rows.nonzero().flatten()
        is_list = rows.ndim == 1 and len(rows) and not rows.is_floating_point()
        if is_list and rows.dtype != torch.bool and 0 <= rows.min() <= rows.max() < count:
            return rows.long()
    raise ConfigurationError(
        f"The rows of condition {condition!r} must be one or more whole numbers from 0 to "
        f"{count - 1}, a slice, or a mask of {count} booleans."
    )


class ProblemBatches(BatchSource):
    """The given `rows` of each condition. `batch_size` is per condition and per rank."""

    def __init__(
        self, samples: Mapping[str, Samples], rows: Any, batch_size: int | None, shuffle: bool
    ) -> None:
        check_batch_size(batch_size)
        rows = _rows_by_condition(rows, samples)
        self._names = tuple(sorted(samples, key=lambda name: -len(rows[name])))
        self._samples = [samples[name] for name in self._names]
        self._rows = [rows[name] for name in self._names]
        longest = len(self._rows[0])
        self.batch_size = min(int(batch_size or longest), longest)
        # The order within a single batch changes nothing, so that batch can be cut once and kept.
        self._is_one_batch = self.batch_size == longest
        self._shuffle = shuffle and not self._is_one_batch
        self._kept: dict[tuple[Shard, torch.device], list[Any]] = {}

    def __len__(self) -> int:
        return self.count(Shard())

    def selections(self) -> Iterator[tuple[str, Samples, Tensor]]:
        """Each condition's name and samples, and the rows of them that are given out."""
        return zip(self._names, self._samples, self._rows, strict=True)

    def __iter__(self) -> Iterator[Any]:
        return self._cut(Pass(order_seed=int(torch.randint(2**31, ())) if self._shuffle else 0))

    def count(self, shard: Shard) -> int:
        own = range(shard.rank, len(self._rows[0]), shard.world_size)
        return math.ceil(len(own) / self.batch_size)

    def open(self, plan: Pass) -> Iterator[Any]:
        is_cheap = plan.device.type == "cpu" and self._samples[0].are_plain_rows
        if not self._is_one_batch or plan.start or is_cheap:
            return self._cut(plan)
        key = plan.shard, plan.device
        if key not in self._kept:
            self._kept[key] = list(self._cut(plan))
        return map(_copied, self._kept[key])  # A hook may change its batch in place.

    def close(self) -> None:
        self._kept.clear()

    def _cut(self, plan: Pass) -> Iterator[Any]:
        steps, rank, ranks = self.count(plan.shard), plan.shard.rank, plan.shard.world_size
        if plan.start >= steps:
            return iter(())
        orders = self._rows
        if self._shuffle:
            generator = torch.Generator().manual_seed(plan.order_seed)
            orders = [rows[torch.randperm(len(rows), generator=generator)] for rows in orders]
        elif ranks > 1:
            orders = [_in_runs(rows, self.batch_size, ranks) for rows in orders]
        # A rank that has no row of a short condition borrows one, which its scale leaves uncounted.
        own = [rows[rank % len(rows) :: ranks] for rows in orders]
        streams = [self._repeating(*each, plan) for each in zip(self._samples, own, strict=True)]
        if len(streams) == 1 and self._samples[0].are_plain_rows:
            return itertools.islice(streams[0], steps - plan.start)
        return self._parts(streams, orders, plan, steps)

    def _repeating(self, samples: Samples, rows: Tensor, plan: Pass) -> Iterator[Any]:
        size = self.batch_size
        first = plan.start % math.ceil(len(rows) / size)
        if len(rows) <= size:
            yield from itertools.cycle(samples.batches(rows, size, plan.device))
        yield from samples.batches(rows[first * size :], size, plan.device)
        while True:
            yield from samples.batches(rows, size, plan.device)

    def _parts(
        self, streams: list[Iterator[Any]], orders: list[Tensor], plan: Pass, steps: int
    ) -> Iterator[Parts]:
        shard, size = plan.shard, self.batch_size
        totals = [s.target_rows(rows) for s, rows in zip(self._samples, orders, strict=True)]
        cycles = [math.ceil(len(rows[shard.rank :: shard.world_size]) / size) for rows in orders]
        for step in range(plan.start, steps):
            pairs = [next(stream) for stream in streams]
            parts = Parts(pairs[0][1], self._names, pairs)
            if len(pairs) > 1:
                counts = [len(y) if n else 0 for (_, y), n in zip(pairs, cycles, strict=True)]
                repeats = [len(range(step % n, steps, n)) if n else 1 for n in cycles]
                in_epoch = [total * times for total, times in zip(totals, repeats, strict=True)]
                parts.scales = _relative_shares(counts, in_epoch, plan.device)
                if shard.world_size > 1:
                    in_step = self._counts_on_all_ranks(orders, step, shard.world_size)
                    parts.balance = _relative_shares(counts, in_step, plan.device)
            yield parts

    def _counts_on_all_ranks(self, orders: list[Tensor], step: int, ranks: int) -> list[int]:
        counts, size = [0] * len(orders), self.batch_size
        for rank in (rank for rank in range(ranks) if step < self.count(Shard(rank, ranks))):
            for position, (samples, rows) in enumerate(zip(self._samples, orders, strict=True)):
                if cycle := math.ceil(len(own := rows[rank::ranks]) / size):
                    counts[position] += samples.target_rows(own[step % cycle * size :][:size])
        return counts


def _in_runs(rows: Tensor, batch_size: int, ranks: int) -> Tensor:
    """`rows` arranged so that each rank's batch is a run of them, the next rank's the next run.

    The engine joins predictions batch by batch, and so gets them in the order of `rows`.
    """
    position = torch.arange(len(rows))
    turn = position // (batch_size * ranks) * ranks + position % ranks
    return torch.empty_like(rows).index_copy_(0, turn.argsort(stable=True), rows)


def _copied(batch: Any) -> Any:
    if not isinstance(batch, Parts):
        return tuple(value.clone() for value in batch)
    pairs = [_copied(pair) for pair in batch.pairs]
    return replace(batch, lead=pairs[0][1], pairs=pairs)


def _relative_shares(counts: list[int], wholes: list[int], device: torch.device) -> Tensor:
    """Each count's share of its whole, over that of the first, by which the engine weighs all."""
    shares = [count / whole for count, whole in zip(counts, wholes, strict=True)]
    relative = torch.tensor([share / shares[0] for share in shares], dtype=torch.float64)
    return relative.to(device, non_blocking=True)
