"""Keeping ranks in step when they have different numbers of batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from treadle.distributed.strategy import Strategy


@dataclass(frozen=True)
class Idle:
    """In place of a batch, on a rank that has none while another rank does."""

    borrowed: Any = None
    """Another rank's batch, to go through the motions with where the step itself communicates."""


IDLE = Idle()


def in_lockstep(
    batches: Iterator[Any], strategy: Strategy, *, counted: bool, borrow: bool
) -> Iterator[Any]:
    """Batches, then `Idle` until every rank has run out; for ever if the caller has `counted`."""
    padded = chain(batches, repeat(IDLE))
    return padded if counted and not borrow else _agreed(padded, strategy, borrow)


def _agreed(batches: Iterator[Any], strategy: Strategy, borrow: bool) -> Iterator[Any]:
    for batch in batches:
        usable = batch is not IDLE and batch is not None
        claims = [batch is not IDLE, not usable, strategy.global_rank if usable else -1]
        anyone_left, anyone_lacks, lender = strategy.host_reduce(claims, maximum=True)
        if not anyone_left:
            return
        if borrow and anyone_lacks and lender >= 0:
            lent = strategy.broadcast(batch, int(lender))
            batch = batch if usable else Idle(lent)
        yield batch
