"""Which samples a model has learnt from, and which it was judged on."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from treadle_tasks import inspection, layout
from treadle_tasks.data import Array, Prepared, Splits
from treadle_tasks.reports.measures import VALUE


@dataclass(frozen=True)
class Samples:
    """Identities are hashes of the inputs, so they hold from night to night."""

    seen: Array
    """Trained or validated on, by this model or by one whose weights it started from."""
    judged: Array
    """The test split, with one row for each sample or node."""
    targets: Array
    """The labels of `judged` at the time."""
    values: dict[str, Array] = field(default_factory=dict)
    """What a user's Module gave for `judged` at the time, named as among its scores."""

    @classmethod
    def of_project(cls, root: Path, start: Self | None = None) -> Self | None:
        """From a project's splits, or from what a user's own Module gave for each sample."""
        inherited = [start.seen] if start else []
        if (ids := inspection.split_ids(root)) is None:
            if not (root / inspection.OWN_SAMPLES).exists():
                return None
            own = cls.load(root / inspection.OWN_SAMPLES)
            return replace(own, seen=np.unique(np.concatenate([own.seen, *inherited])))
        prepared, splits = Prepared(root / layout.PREPARED), Splits(root / layout.SPLITS)
        targets = prepared["targets"][prepared.items(splits.test)]
        if classes := prepared.manifest["classes"]:
            targets = np.array(classes)[targets]
        seen = np.concatenate([ids["train"], ids["val"], *inherited])
        return cls(np.unique(seen), splits.identity[prepared.owners(splits.test)], targets)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read what `save` wrote."""
        with np.load(path, allow_pickle=False) as arrays:
            values = {name: arrays[name] for name in arrays if name.startswith(VALUE)}
            return cls(arrays["seen"], arrays["judged"], arrays["targets"], values)

    def save(self, path: Path) -> None:
        """Write a .npz file."""
        arrays = {"seen": self.seen, "judged": self.judged, "targets": self.targets}
        np.savez(path, allow_pickle=False, **arrays, **self.values)
