"""Noticing a loss that is not finite, with no device read per step."""

import math

from torch import Tensor

from treadle.distributed.strategy import Strategy
from treadle.errors import NonFiniteError
from treadle.loops.progress import Progress
from treadle.metrics.series import read


class LossWatch:
    """Keeps recent losses where they are. The loop checks them in bulk, and before it saves."""

    def __init__(self, progress: Progress, strategy: Strategy) -> None:
        self._progress, self._strategy = progress, strategy
        self._losses: list[Tensor] = []
        self._places: list[tuple[int, int]] = []

    def add(self, detached_loss: Tensor) -> None:
        self._losses.append(detached_loss)
        self._places.append((self._progress.global_step, self._progress.batch))

    def check(self) -> None:
        """Every rank calls this: one rank's NaN soon spoils all, and the first is to be named."""
        losses, places, self._losses, self._places = self._losses, self._places, [], []
        found = [
            (*at, loss)
            for loss, at in zip(read(losses), places, strict=True)
            if not math.isfinite(loss)
        ]
        if self._strategy.any(bool(found)):
            step, batch, loss = min(
                one for own in self._strategy.gather_objects(found) for one in own
            )
            raise NonFiniteError(
                f"The loss is not finite ({loss}) at step {step} (epoch {self._progress.epoch}, "
                f"batch {batch}). Earlier checkpoints stand. Lower the learning rate, clip "
                "gradients, or check that batch's data."
            )
