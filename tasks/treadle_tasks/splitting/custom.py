"""A user's own DataModule makes its own splits. Setting it up here finds its faults early."""

from collections.abc import Sized

from treadle import seed_everything
from treadle_tasks.data import Prepared, own_code
from treadle_tasks.errors import DataError
from treadle_tasks.params import Split

_LOADERS = {
    "fit": {"train": "train_dataloader", "validation": "val_dataloader"},
    "test": {"test": "test_dataloader"},
}


def sizes(prepared: Prepared, options: Split) -> dict[str, int]:
    """The number of samples in each split whose data set has a length."""
    found = {}
    for stage, hooks in _LOADERS.items():
        seed_everything(options.seed, verbose=False)
        data = own_code.datamodule(prepared.options, prepared.folder / own_code.FILES)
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
    return found
