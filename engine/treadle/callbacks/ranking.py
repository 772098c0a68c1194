"""Which checkpoints to keep."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from treadle.errors import ConfigurationError


def sign_of(mode: str) -> int:
    """The factor that makes a better score smaller."""
    if mode not in ("min", "max"):
        raise ConfigurationError(f"mode={mode!r}: give 'min' or 'max'.")
    return 1 if mode == "min" else -1


@dataclass
class Ranking:
    """Files with scores rank by them, the earlier first on a tie. Others rank by being new."""

    size: int
    """-1 keeps all."""
    sign: int
    kept: dict[str, float | None] = field(default_factory=dict)
    """In the order of saving."""
    _added: int = 0

    def ordered(self) -> list[str]:
        """The best first."""
        if None in self.kept.values():
            return list(reversed(self.kept))
        return sorted(self.kept, key=lambda path: self.sign * (self.kept[path] or 0))

    def admits(self, score: float | None) -> bool:
        if self.size == 0 or (score is not None and math.isnan(score)):
            return False
        if score is None or not self.displaced():
            return True
        worst = self.kept[self.ordered()[self.size - 1]]
        return worst is None or self.sign * score < self.sign * worst

    def displaced(self) -> list[str]:
        """The files that a new one would push out."""
        return (
            [] if self.size == -1 or len(self.kept) < self.size else self.ordered()[self.size - 1 :]
        )

    def add(self, path: str, score: float | None) -> Callable[[], None]:
        """Returns what takes back this file and all later ones, should its write fail."""
        before, number = dict(self.kept), self._added
        for displaced in self.displaced():
            del self.kept[displaced]
        self.kept[path] = score
        self._added += 1

        def undo() -> None:
            if number < self._added:
                self.kept, self._added = before, number

        return undo
