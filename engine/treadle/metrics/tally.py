"""The values that one pass gathers for its epoch-level results."""

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from treadle.errors import ConfigurationError
from treadle.metrics import objects
from treadle.metrics.series import Series

if TYPE_CHECKING:
    from treadle.distributed.strategy import Strategy


class Label(NamedTuple):
    """Where an epoch-level result goes."""

    alias: str
    """NAME for a result called NAME_epoch; else the result's own key."""
    prog_bar: bool
    logger: bool


class Tally:
    """Series and metric objects by key."""

    def __init__(self) -> None:
        self.series: dict[str, Series] = {}
        self.objects: dict[str, Any] = {}
        self.labels: dict[str, Label] = {}

    def series_for(self, key: str, reduction: str) -> Series:
        series = self.series.setdefault(key, Series(reduction))
        if series.reduction != reduction:
            raise ConfigurationError(
                f"{key!r} is logged with reduce_fx {series.reduction} and with {reduction}. "
                "Use two names."
            )
        return series

    def fold(self) -> None:
        for series in self.series.values():
            series.fold()

    def state(self, module: nn.Module) -> dict[str, Any]:
        """Plain data. Metric objects are named by their place in `module`."""
        paths = {}
        if self.objects:
            paths = {id(metric): path for path, metric in objects.metrics_in(module).items()}
        return {
            "series": {key: series.state() for key, series in self.series.items()},
            "objects": {k: paths[id(m)] for k, m in self.objects.items() if id(m) in paths},
            "labels": {key: tuple(label) for key, label in self.labels.items()},
        }

    def absorb(self, state: dict[str, Any], module: nn.Module) -> None:
        """Add what another rank, or the run before a resume, gathered."""
        for key, arguments in state["series"].items():
            self.series_for(key, arguments[0]).merge(Series(*arguments))
        for key, path in state["objects"].items():
            self.objects.setdefault(key, module.get_submodule(path))
        for key, label in state["labels"].items():
            self.labels.setdefault(key, Label(*label))

    def results(self, module: nn.Module, strategy: "Strategy") -> dict[str, Tensor]:
        """The results over all ranks, merged by name. Every rank must call this."""
        merged = self
        self.fold()
        if strategy.connected:
            merged = Tally()
            for state in strategy.gather_objects(self.state(module)):
                merged.absorb(state, module)
            self.labels.update(merged.labels)
            self.objects = {**merged.objects, **self.objects}
        values = {key: series.result() for key, series in merged.series.items()}
        # Metric objects merge ranks themselves, so all ranks must compute them in one order.
        reported = sorted(self.objects.keys() & self.labels.keys())
        values.update({key: objects.compute(key, self.objects[key]) for key in reported})
        return {key: value for key in self.labels if (value := values.get(key)) is not None}

    def reset_objects(self) -> None:
        for metric in self.objects.values():
            metric.reset()
