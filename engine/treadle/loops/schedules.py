"""Stepping learning-rate schedulers."""

import warnings
from typing import TYPE_CHECKING

from treadle.loops.optimizers import SchedulerConfig
from treadle.metrics.series import as_tensor

if TYPE_CHECKING:
    from treadle.loops.run import Run


def step_schedulers(run: "Run", configs: list[SchedulerConfig], count: int) -> None:
    """Step those whose turn it is after `count` updates or epochs."""
    own_step = run.hooks.method("lr_scheduler_step", 2, "update")
    for config in configs:
        if count % config.frequency:
            continue
        metric = None
        if config.reduce_on_plateau and (metric := _new_value(run, config)) is None:
            continue
        if own_step is not None:
            own_step(config.scheduler, None if metric is None else as_tensor(metric))
        elif metric is None:
            config.scheduler.step()
        else:
            config.scheduler.step(metric)


def _new_value(run: "Run", config: SchedulerConfig) -> float | None:
    """The monitored value, unless the scheduler has seen this measurement already."""
    assert config.monitor is not None
    measurement = run.metrics.measurement(config.monitor)
    if measurement is None:
        if not run.awaits_first_validation:
            error = run.never_logged(config.monitor, type(config.scheduler).__name__)
            if config.strict:
                raise error
            warnings.warn(str(error), stacklevel=2)
        return None
    seen, config.measured_at = config.measured_at, measurement.moment
    return None if measurement.moment == seen else measurement.value
