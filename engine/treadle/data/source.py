"""What the loops need from a loader."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Shard:
    """This process's place among the ranks that divide the data."""

    rank: int = 0
    world_size: int = 1


@dataclass(frozen=True)
class Pass:
    """One pass over a source."""

    epoch: int = 0
    start: int = 0
    """Batches that an earlier run has consumed, and that must be skipped."""
    order_seed: int = 0
    """For the order of the samples; the same on all ranks."""
    item_seed: int = 0
    """For what is random within samples; different on each rank."""
    shard: Shard = Shard()
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    """Where the batches are needed. A source may leave them elsewhere."""


class BatchSource(ABC):
    """A loader whose passes follow from their plan alone, which makes resuming exact."""

    exact_count = True
    """False if `count` is only an estimate."""

    may_peek = False
    """True if reading a batch that is then not trained on loses nothing."""
    seeds_each_batch = False
    """True if reading a batch seeds the host's generators, so that the step need not."""

    @abstractmethod
    def count(self, shard: Shard) -> int | None:
        """The number of batches in a pass on this rank, if it is known."""

    @abstractmethod
    def open(self, plan: Pass) -> Iterator[Any]:
        """The batches of a pass, from `plan.start` on."""

    def has_run_out(self) -> bool:
        """Whether the open pass has given its last batch, for a source whose count cannot tell."""
        return False

    def end_pass(self) -> None:  # noqa: B027
        """The pass is over, whether or not all of it was read."""

    def state_dict(self) -> dict[str, Any]:
        """What `open` needs besides the plan: for the open pass, or else for the next."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take back what `state_dict` gave."""

    def close(self) -> None:  # noqa: B027
        """Release workers and device memory."""
