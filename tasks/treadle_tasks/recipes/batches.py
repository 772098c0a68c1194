"""Batches cut from memory-mapped samples, each divided among the ranks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from treadle.data import BatchSource, Pass, Shard
from treadle_tasks.data import Array


class Batches(BatchSource):
    """`size` counts over all ranks, so a step covers the same samples however many there are."""

    batch_size: int | None = None
    """Roughly the rows in one rank's batch, from which the solver chooses its number of threads."""

    def __init__(
        self, cut: Callable[[Array], Any], rows: Array, size: int, *, shuffle: bool
    ) -> None:
        self._cut, self._rows, self._size, self._shuffle = cut, rows, size, shuffle

    def count(self, shard: Shard) -> int:
        return len(self._bounds(shard))

    def open(self, plan: Pass) -> Iterator[Any]:
        rows = self._rows
        if self._shuffle:
            rows = np.random.default_rng([plan.order_seed, plan.epoch]).permutation(rows)
        for start, stop in self._bounds(plan.shard)[plan.start :]:
            yield self._cut(rows[start : stop : plan.shard.world_size])

    def _bounds(self, shard: Shard) -> list[tuple[int, int]]:
        total = len(self._rows)
        starts = batch_starts(total, self._size, shard.world_size)
        bounds = zip(starts, [*starts[1:], total], strict=True)
        return [(start + shard.rank, stop) for start, stop in bounds if start + shard.rank < stop]


def batch_starts(total: int, size: int, ranks: int = 1) -> range:
    """Batch norm cannot train on one sample, so a tiny remainder joins the batch before it."""
    is_short = total > size and total % size < 2 * ranks
    return range(0, total - total % size if is_short else total, size)
