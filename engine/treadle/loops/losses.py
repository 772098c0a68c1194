"""Noticing a loss that is not finite, with no device read per step."""

import math

from torch import Tensor

from treadle.errors import NonFiniteError
from treadle.loops.progress import Progress
from treadle.metrics.series import read


class LossWatch:
    """Keeps recent losses where they are. The loop checks them in bulk, and before it saves."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._losses: list[Tensor] = []
        self._places: list[tuple[int, int]] = []

    def add(self, detached_loss: Tensor) -> None:
        self._losses.append(detached_loss)
        self._places.append((self._progress.global_step, self._progress.batch))

    def check(self) -> None:
        losses, places, self._losses, self._places = self._losses, self._places, [], []
        for loss, (step, batch) in zip(read(losses), places, strict=True):
            if not math.isfinite(loss):
                raise NonFiniteError(
                    f"The loss is not finite ({loss}) at step {step} (epoch "
                    f"{self._progress.epoch}, batch {batch}). Earlier checkpoints stand. Lower "
                    "the learning rate, clip gradients, or check that batch's data."
                )
