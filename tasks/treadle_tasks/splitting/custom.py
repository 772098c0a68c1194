"""Counting and checking the splits that a user's own DataModule makes."""

from collections.abc import Sized
from typing import Any

import numpy as np
from torch.utils.data import Subset

from treadle import seed_everything
from treadle_tasks.data import Prepared, own_code
from treadle_tasks.errors import DataError
from treadle_tasks.params import Split

_LOADERS = {
    "fit": {"train": "train_dataloader", "validation": "val_dataloader"},
    "test": {"test": "test_dataloader"},
}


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
                    "training. To keep them: from treadle_tasks.splitting import stable_split"
                )
    return found


def _is_shuffled(indices: Any) -> bool:
    return bool((np.diff(indices) < 0).any())
