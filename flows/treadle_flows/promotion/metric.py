"""The one figure that decides on promotion."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from treadle.errors import ConfigurationError
from treadle_tasks.errors import suggest
from treadle_tasks.params import Promotion
from treadle_tasks.params.directions import direction, words
from treadle_tasks.reports.measures import beside_constants

_PREFERRED = ("accuracy", "acc", "r2", "loss")


@dataclass(frozen=True)
class Metric:
    """A key of reports/test.json, and which way is better."""

    name: str
    maximise: bool
    is_named: bool = False
    """If the user has not named it, the gate looks at other measures as well."""

    @classmethod
    def choose(cls, rules: Promotion, figures: Mapping[str, Any]) -> Self:
        """The metric that `promotion` names, or the most telling of those that were logged."""
        name = rules.metric
        if name == "auto":
            own = [key for key, _, _ in beside_constants(figures)]
            own.sort(key=lambda key: key not in _PREFERRED)
            usual = (key for word in _PREFERRED for key in own if word in words(key))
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
        if (mode := direction(name) if rules.mode == "auto" else rules.mode) is None:
            raise ConfigurationError(f"Is more {name} better? Set promotion.mode to max or min.")
        return cls(name, mode == "max", is_named=rules.metric != "auto")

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
