"""Where a run stands."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

# The phases of an epoch.
NEW, BATCHES, CLOSING, DONE = range(4)


@dataclass(slots=True)
class Progress:
    """The position of a fit. With the seed, it decides every random draw that follows."""

    seed: int = 0
    epoch: int = 0
    phase: int = NEW
    batch: int = 0
    """Batches finished in this epoch."""
    total_batches: int = 0
    global_step: int = 0
    validated_at: int = 0
    """`total_batches` at the last validation."""
    loaded_at: int = 0
    """The epoch in which the loaders were last asked for."""
    hooks_run: tuple[str, ...] = ()
    """The hooks of this epoch's end that have been called."""
    evaluated_batches: int = 0
    """The step axis of values that evaluation logs per batch."""

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}

    def become(self, other: "Progress") -> None:
        """In place, since the parts of a run share this object."""
        for name in self.__slots__:
            setattr(self, name, getattr(other, name))

    @property
    def moment(self) -> tuple[int, int]:
        """Changes whenever training has touched the weights or the running statistics."""
        return self.total_batches, self.global_step

    @property
    def last_epoch(self) -> int:
        """The epoch that was last worked on."""
        return max(self.epoch - (self.phase == NEW), 0)


class Status(StrEnum):
    INITIALIZING = "initializing"
    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"


@dataclass
class TrainerState:
    status: Status = Status.INITIALIZING
    fn: str | None = None
    """fit, validate, test or predict."""
    stage: str | None = None
    """train, sanity_check, validate, test or predict."""

    @property
    def finished(self) -> bool:
        return self.status == Status.FINISHED

    @property
    def stopped(self) -> bool:
        return self.status in (Status.FINISHED, Status.INTERRUPTED)
