"""The receiving end of `self.log`. Logging neither communicates nor reads from a device."""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from treadle.data.length import batch_length
from treadle.errors import ConfigurationError
from treadle.metrics import objects
from treadle.metrics.series import Series, as_tensor, read, reduction_name
from treadle.metrics.tally import Label, Tally

if TYPE_CHECKING:
    from treadle.distributed.strategy import Strategy
    from treadle.loops.progress import Progress

# The arguments of `Module.log`, less the value and the batch size.
Request = tuple[str, bool, bool | None, bool | None, bool | None, Any, bool, bool, bool]
_is_compiling = torch.compiler.is_compiling


class Measurement(NamedTuple):
    value: float
    moment: tuple[int, int]
    """Of the weights that gave it."""
    per_step: bool
    """The training step logs it, so its latest value always counts."""
    averaged: bool
    """It also becomes an epoch mean, at the end of the training epoch."""


@dataclass(slots=True)
class _Route:
    """Where the values of one request go, worked out at its first use."""

    shown_as: tuple[str, ...] = ()
    row_key: str | None = None
    epoch_key: str | None = None
    series: Series | None = None


@dataclass
class Scope:
    """A part of a pass in which logging is allowed."""

    tally: Tally = field(default_factory=Tally)
    per_batch: bool = False
    training: bool = False
    suffix: str = ""
    routes: dict[Request, _Route] = field(default_factory=dict)


class Metrics:
    """The logged values of one run."""

    def __init__(self, module: nn.Module, strategy: "Strategy", progress: "Progress") -> None:
        self._module, self._strategy, self._progress = module, strategy, progress
        self.scope: Scope | None = None
        self.batch: Any = None
        self.batch_length: int | None = None
        """The length of `batch`, once something has needed it."""
        self.latest: dict[str, Any] = {}
        self.row: dict[str, Any] = {}
        """Step values for the loggers, since the loop last cleared it."""
        self.deferred: list[tuple[Request, Any, Any]] = []
        """Calls made inside compiled code, which the loop replays after it."""
        self._on_bar: set[str] = set()
        self._for_loggers: set[str] = set()
        self._averaged: set[str] = set()
        self._synced: dict[str, str] = {}
        # When each value was measured; `None` for those that every training step renews.
        self._moments: dict[str, tuple[int, int] | None] = {}
        self._muted = False

    def log(self, request: Request, value: Any, batch_size: Any) -> None:
        if _is_compiling():
            kept = value.detach().clone() if isinstance(value, Tensor) else value
            self.deferred.append((request, kept, batch_size))
            return
        scope = self.scope
        if scope is None or self._muted:
            self._refuse(request[0])
            return
        route = scope.routes.get(request) or self._route(scope, request)
        if isinstance(value, Tensor) and not value.ndim:
            value = value.detach().clone()  # The caller may go on to change it in place.
        elif objects.is_metric(value):
            scope.tally.objects[route.epoch_key or f"{request[0]} per step"] = value
            if route.shown_as and value._forward_cache is not None:
                self._show(route, _scalar(request[0], value._forward_cache))
            return
        elif type(value) is not float:
            value = _scalar(request[0], value)
        self._show(route, value)
        series = route.series
        if series is not None:
            if batch_size is None:
                batch_size = self.weight() if scope.per_batch else 1
            series.values.append(value)
            series.weights.append(batch_size)

    def weight(self) -> int:
        """The length of the present batch; 1 if it has none."""
        if self.batch_length is None:
            length = batch_length(self.batch)
            self.batch_length = 1 if length is None else length
        return self.batch_length

    def replay_deferred(self) -> None:
        for call in self.deferred:
            self.log(*call)
        self.deferred.clear()

    def note_loss(self, loss: Tensor) -> None:
        """Show a returned dict's loss, unless the user logs something under that name."""
        if "loss" not in self._moments and not self._muted:
            self.latest["loss"] = loss

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Record nothing, while a step runs on a batch that has been counted already."""
        before, waiting, self._muted = self._muted, len(self.deferred), True
        metrics = objects.metrics_in(self._module).values()
        states = [(metric, objects.state_of(metric)) for metric in metrics]
        for metric, state in states:  # Copies take the updates, in place of the originals.
            objects.set_state(metric, state, metric.device)
        try:
            yield
        finally:
            self._muted = before
            del self.deferred[waiting:]
            for metric, state in states:
                objects.set_state(metric, state, metric.device)

    def publish(self, tally: Tally) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Make a tally's results the latest values. Returns all of them, and the loggers' part."""
        results = tally.results(self._module, self._strategy)
        for key, value in results.items():
            label = tally.labels[key]
            self._register(key, label.prog_bar, label.logger)
            self.latest[key] = self.latest[label.alias] = value
            self._moments[key] = self._progress.moment
            if self._moments.get(label.alias, ()) is not None:
                self._moments[label.alias] = self._progress.moment
        return results, {key: results[key] for key in results if tally.labels[key].logger}

    def merged(self, values: dict[str, Any]) -> dict[str, float]:
        """Step values as numbers, the same on all ranks: reduced if `sync_dist`, else rank 0's."""
        own = dict(zip(values, read(list(values.values())), strict=True))
        if not self._strategy.connected:
            return own
        ranks = self._strategy.gather_objects((own, self._synced))
        series: dict[str, Series] = {}
        for numbers_, synced in ranks:
            for key, number in numbers_.items():
                if key in synced or key not in series:
                    reduction = synced.get(key, "mean")
                    part = Series(reduction, number, 1, double=True)
                    series.setdefault(key, Series(reduction)).merge(part)
        return {key: float(one.result()) for key, one in series.items()}  # type: ignore[arg-type]

    def measurement(self, key: str) -> Measurement | None:
        """A value as all ranks agree on it. Every rank calls this."""
        value = self.merged({key: self.latest[key]} if key in self.latest else {}).get(key)
        if value is None:
            return None
        own = [self._moments.get(key)] if key in self.latest else []
        averaged = f"{key}_epoch" in self._averaged
        ranks = self._strategy.gather_objects((own, averaged))
        moments = [moment for found, _ in ranks for moment in found]
        moment = self._progress.moment if None in moments else max(moments)
        return Measurement(value, moment, None in moments, any(flag for _, flag in ranks))

    def callback_metrics(self) -> dict[str, Tensor]:
        for key, value in self.latest.items():
            if isinstance(value, int | float):
                self.latest[key] = as_tensor(value)
        return self.latest

    def logged_metrics(self) -> dict[str, Tensor]:
        return {k: v for k, v in self.callback_metrics().items() if k in self._for_loggers}

    def progress_bar_metrics(self) -> dict[str, float]:
        keys = [key for key in self.latest if key in self._on_bar]
        return dict(zip(keys, read([self.latest[key] for key in keys]), strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {
            "latest": dict(self.latest),
            "moments": dict(self._moments),
            "on_bar": sorted(self._on_bar),
            "for_loggers": sorted(self._for_loggers),
            "synced": dict(self._synced),
            "averaged": sorted(self._averaged),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest.clear()
        self.latest.update(state["latest"])
        self._moments, self._synced = dict(state["moments"]), dict(state["synced"])
        self._averaged = set(state["averaged"])
        self._on_bar, self._for_loggers = set(state["on_bar"]), set(state["for_loggers"])

    def _show(self, route: _Route, value: Any) -> None:
        for key in route.shown_as:
            self.latest[key] = value
        if route.row_key is not None:
            self.row[route.row_key] = value

    def _register(self, key: str, prog_bar: bool, logger: bool) -> None:
        if prog_bar:
            self._on_bar.add(key)
        if logger:
            self._for_loggers.add(key)

    def _route(self, scope: Scope, request: Request) -> _Route:
        name, prog_bar, logger, on_step, on_epoch, reduce_fx, sync, numbered, rank_zero = request
        on_step = scope.per_batch and scope.training if on_step is None else on_step
        on_epoch = not (scope.per_batch and scope.training) if on_epoch is None else on_epoch
        logger = logger is not False
        reduction = reduction_name(reduce_fx)
        if on_step and not scope.per_batch:
            raise ConfigurationError(
                f"self.log({name!r}, on_step=True) was called outside a batch. Use on_epoch=True."
            )
        if not on_step and not on_epoch:
            raise ConfigurationError(f"self.log({name!r}) needs on_step=True or on_epoch=True.")
        route = scope.routes[request] = _Route()
        if rank_zero and not self._strategy.is_global_zero:
            return route
        suffix = scope.suffix if numbered else ""
        plain = name + suffix
        if on_step:
            key = f"{name}_step{suffix}" if on_epoch else plain
            route.shown_as, route.row_key = tuple({key: 0, plain: 0}), key if logger else None
            self._register(key, prog_bar, logger)
            for shown in route.shown_as:
                self._moments[shown] = None if scope.training else self._progress.moment
                if sync:
                    self._synced[shown] = reduction
        if on_epoch:
            route.epoch_key = f"{name}_epoch{suffix}" if on_step else plain
            route.series = scope.tally.series_for(route.epoch_key, reduction)
            scope.tally.labels[route.epoch_key] = Label(plain, prog_bar, logger)
            if scope.training:
                self._averaged.add(route.epoch_key)
            if not scope.per_batch:  # Later hooks of the same event can read it at once.
                route.shown_as = (plain,)
        return route

    def _refuse(self, name: str) -> None:
        if not self._muted:
            raise ConfigurationError(
                f"self.log({name!r}) cannot be called from this hook. Log from a training, "
                "validation or test step, or from a batch or epoch hook; elsewhere, use "
                "self.logger.log_metrics."
            )


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().as_subclass(Tensor).reshape(()).clone()
    if isinstance(value, numbers.Real | np.bool_):
        return float(value)
    if isinstance(value, np.ndarray) and value.size == 1:
        return float(value.item())
    kind = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
    raise ConfigurationError(
        f"self.log({name!r}) got {kind}. Log one number, such as its mean, or use log_dict."
    )
