"""The one figure that decides on promotion."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from treadle.errors import ConfigurationError
from treadle_tasks.errors import suggest
from treadle_tasks.params import Promotion

_PREFERRED = ("accuracy", "acc", "r2", "loss")
_SCORES = {"accuracy", "acc", "r2", "f1", "auc", "auroc", "precision", "recall", "iou", "dice"}
_ERRORS = {"loss", "error", "err", "rmse", "mse", "mae", "mape", "nll", "perplexity", "ece"}


@dataclass(frozen=True)
class Metric:
    """A key of reports/test.json, and which way is better."""

    name: str
    maximise: bool

    @classmethod
    def choose(cls, rules: Promotion, figures: Mapping[str, Any]) -> Self:
        """The metric that `promotion` names, or the most telling of those that were logged."""
        name = rules.metric
        if name == "auto":
            usual = (key for word in _PREFERRED for key in figures if word in _words(key))
            name = next(usual, next(iter(figures)) if len(figures) == 1 else "")
            if not name:
                raise ConfigurationError(
                    f"Set promotion.metric to a value that the test step logs: {list(figures)}."
                )
        if name not in figures:
            raise ConfigurationError(
                f"promotion.metric is {name!r}, which the test stage does not report. "
                + suggest(name, figures)
            )
        if rules.mode != "auto":
            return cls(name, rules.mode == "max")
        if not _words(name) & (_SCORES | _ERRORS):
            raise ConfigurationError(f"Is more {name} better? Set promotion.mode to max or min.")
        return cls(name, not _words(name) & _ERRORS)

    def value(self, figures: Mapping[str, Any]) -> float:
        """The figure, or NaN where it is absent or was not a number."""
        value = figures.get(self.name)
        return float(value) if isinstance(value, int | float) else math.nan

    def gain(self, candidate: Any, champion: Any, scale: float) -> Any:
        """How much better the candidate is: in points of a score, or as a share of an error."""
        if self.maximise:
            return candidate - champion
        return (champion - candidate) / max(abs(scale), 1e-12)

    def misses(self, value: float, floor: float) -> bool:
        """Whether a value is on the wrong side of the floor."""
        return value < floor if self.maximise else value > floor


def _words(name: str) -> set[str]:
    return set(re.split(r"[^a-z0-9]+", name.lower()))
