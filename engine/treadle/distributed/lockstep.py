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
    """Another rank's batch, for a step or a hook that every rank must run."""


IDLE = Idle()


class Lockstep:
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self.lender: int | None = None
        """The rank whose present batch others have borrowed, if any."""

    def padded(self, batches: Iterator[Any], *, counted: bool, borrow: bool) -> Iterator[Any]:
        """Batches, then `Idle` until all ranks have run out; for ever if the caller `counted`."""
        endless = chain(batches, repeat(IDLE))
        return endless if counted and not borrow else self._agreed(endless, borrow)

    def _agreed(self, batches: Iterator[Any], borrow: bool) -> Iterator[Any]:
        strategy = self._strategy
        for batch in batches:
            usable = batch is not IDLE and batch is not None
            claims = [batch is not IDLE, not usable, strategy.global_rank if usable else -1]
            anyone_left, anyone_lacks, lender = strategy.host_reduce(claims, maximum=True)
            if not anyone_left:
                return
            self.lender = int(lender) if borrow and anyone_lacks and lender >= 0 else None
            if self.lender is not None:
                lent = strategy.broadcast(batch, self.lender)
                batch = batch if usable else Idle(lent)
            yield batch
