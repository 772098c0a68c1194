"""Dividing a condition's rows into training, validation and test rows."""

from __future__ import annotations

import math
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.errors import ConfigurationError

# Changing this seed, or the generator, would move test rows of saved models into training.
_SEED = 20_240_229


class Shares(NamedTuple):
    train_size: float
    val_size: float
    test_size: float

    def check(self) -> None:
        given = ", ".join(f"{name}={share!r}" for name, share in self._asdict().items())
        if not all(isinstance(share, Real) and 0 <= share <= 1 for share in self):
            raise ConfigurationError(f"Each share must be a number from 0 to 1: got {given}.")
        if not math.isclose(sum(self), 1, abs_tol=1e-6):
            raise ConfigurationError(
                f"The shares must sum to 1, but {given} sum to {sum(self):.6g}."
            )

    def sizes(self, samples: int, condition: str) -> list[int]:
        """Each share rounded down, but to no less than one; the first takes what is left."""
        used = [position for position, share in enumerate(self) if share > 0]
        if samples < len(used):
            raise ConfigurationError(
                f"Condition {condition!r} has too few samples for the splits: {samples}, where "
                f"each of the {len(used)} shares above zero needs one. Add samples or set a "
                "share to 0."
            )
        # The margin keeps 100 × 0.29 = 28.999... from rounding down.
        sizes = [max(1, int(samples * share + 1e-6)) if share else 0 for share in self]
        sizes[used[0]] += max(0, samples - sum(sizes))
        while sum(sizes) > samples:
            sizes[sizes.index(max(sizes))] -= 1
        return sizes


def split_rows(sizes: list[int], at_random: bool) -> list[Tensor]:
    """Disjoint, ascending rows of the given sizes. They depend on nothing but the arguments."""
    count = sum(sizes)
    # NumPy guarantees RandomState's stream across releases and platforms; torch does not.
    order = np.random.RandomState(_SEED).permutation(count) if at_random else np.arange(count)
    return [torch.from_numpy(np.sort(rows)) for rows in np.split(order, np.cumsum(sizes)[:-1])]
