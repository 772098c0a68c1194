"""A user's own DataModule makes its own splits, with `stable_split` if they are to stay put."""

from collections.abc import Iterable, Sized
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import Dataset, Subset

from treadle import seed_everything
from treadle_tasks.data import Prepared, Role, own_code
from treadle_tasks.data.hashing import hash_bytes
from treadle_tasks.errors import DataError
from treadle_tasks.params import Split
from treadle_tasks.splitting import assignment

T = TypeVar("T")

_LOADERS = {
    "fit": {"train": "train_dataloader", "validation": "val_dataloader"},
    "test": {"test": "test_dataloader"},
}


def stable_split(
    samples: Dataset[T],
    keys: Iterable[Any],
    *,
    validation: float = 0.1,
    test: float = 0.1,
    seed: int = 0,
) -> list[Subset[T]]:
    """The training, validation and test samples, which new or reordered data never moves.

    A sample's split follows from its key: its inputs as numbers, or a text such as its file's name
    or its group. Equal keys stay together.
    """
    identity = np.fromiter(map(_hash_key, keys), np.uint64)
    if isinstance(samples, Sized) and len(samples) != len(identity):
        raise DataError(f"stable_split got {len(identity):,} keys for {len(samples):,} samples.")
    if min(validation, test) < 0 or validation + test >= 1:
        raise DataError("stable_split needs shares of 0 or more that leave something to train on.")
    roles = assignment.by_hash(identity, {Role.VALIDATION: validation, Role.TEST: test}, seed)
    parts = (Role.TRAIN, Role.VALIDATION, Role.TEST)
    return [Subset(samples, np.flatnonzero(roles == role).tolist()) for role in parts]


def _hash_key(key: Any) -> int:
    if isinstance(key, str):
        return hash_bytes(key.encode())
    try:
        return hash_bytes((np.asarray(key).astype("<f8") + 0.0).tobytes())  # no -0.0
    except (TypeError, ValueError):
        raise DataError(f"stable_split takes numbers or a text as a key, not {key!r}.") from None


def sizes(prepared: Prepared, options: Split) -> dict[str, int]:
    """The size of each split that has one. Setting the DataModule up finds its faults early."""
    found = {}
    for stage, hooks in _LOADERS.items():
        seed_everything(options.seed, verbose=False)
        data = own_code.datamodule(
            prepared.options, prepared.folder / own_code.FILES, split_seed=options.seed
        )
        if defined := {
            name: hook for name, hook in hooks.items() if own_code.overrides(data, hook)
        }:
            data.setup(stage)
        for name, hook in defined.items():
            samples = getattr(getattr(data, hook)(), "dataset", None)
            if isinstance(samples, Sized):
                found[name] = len(samples)
                if not found[name]:
                    raise DataError(f"The {name} split is empty: {hook} has no samples.")
            if name == "test" and isinstance(samples, Subset) and _is_shuffled(samples.indices):
                print(
                    "The test split is drawn by position, so new data will move its samples into "
                    f"training. Use {__name__}.stable_split to keep them."
                )
    return found


def _is_shuffled(indices: Any) -> bool:
    return bool((np.diff(indices) < 0).any())
