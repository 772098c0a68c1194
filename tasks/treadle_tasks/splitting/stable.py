"""Splits that stay put, for a user's own DataModule."""

from collections.abc import Iterable, Sized
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from treadle_tasks.data import Role, stable_keys
from treadle_tasks.data.hashing import hash_bytes
from treadle_tasks.errors import DataError
from treadle_tasks.splitting import assignment

if TYPE_CHECKING:
    from torch.utils.data import Dataset, Subset

T = TypeVar("T")


def stable_split(
    samples: "Dataset[T]",
    keys: Iterable[Any],
    *,
    validation: float = 0.1,
    test: float = 0.1,
    seed: int = 0,
) -> "list[Subset[T]]":
    """The training, validation and test samples, which new or reordered data never moves.

    A sample's split follows from its key: its inputs as numbers, or a text such as its file's name
    or its group. Equal keys stay together.
    """
    from torch.utils.data import Subset  # the built-in recipes split without torch

    identity = np.fromiter(map(_hash_key, keys), np.uint64)
    if isinstance(samples, Sized) and len(samples) != len(identity):
        raise DataError(f"stable_split got {len(identity):,} keys for {len(samples):,} samples.")
    if min(validation, test) < 0 or validation + test >= 1:
        raise DataError("stable_split needs shares of 0 or more that leave something to train on.")
    roles = assignment.by_hash(identity, {Role.VALIDATION: validation, Role.TEST: test}, seed)
    parts = (Role.TRAIN, Role.VALIDATION, Role.TEST)
    stable_keys.latest[:] = [identity[roles == role] for role in parts]
    return [Subset(samples, np.flatnonzero(roles == role).tolist()) for role in parts]


def _hash_key(key: Any) -> int:
    if isinstance(key, str):
        return hash_bytes(key.encode())
    try:
        return hash_bytes((np.asarray(key).astype("<f8") + 0.0).tobytes())  # no -0.0
    except (TypeError, ValueError):
        raise DataError(f"stable_split takes numbers or a text as a key, not {key!r}.") from None
