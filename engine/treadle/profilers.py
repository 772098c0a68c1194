"""Profilers. The loops wrap their parts once, so a run without a profiler pays nothing."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from treadle import messages
from treadle.errors import ConfigurationError
from treadle.hook_table import Hook

__all__ = ["Profiler", "PyTorchProfiler", "SimpleProfiler"]

_END = object()


class Profiler:
    """Measures nothing. A subclass overrides `timed`."""

    def timed(self, section: str, function: Hook) -> Hook:
        """`function`, with its time counted under `section`."""
        return function

    @contextmanager
    def running(self, name: str, folder: Callable[[], str], device: torch.device) -> Iterator[None]:
        """Surrounds a run. `name` tells its stage and rank apart, and `folder` gives its logs."""
        yield

    def summary(self) -> str:
        return ""

    def batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        """`batches`, with the wait for each counted."""
        return _each(self.timed("data", next), batches) if self.is_measuring else batches

    @property
    def is_measuring(self) -> bool:
        return type(self).timed is not Profiler.timed


class SimpleProfiler(Profiler):
    """Splits a run's time into waiting for data, step, update, hooks and checkpoints."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()
        self._total = self._inner = 0.0
        self._device = torch.device("cpu")

    def timed(self, section: str, function: Hook) -> Hook:
        def measured(*args: Any, **kwargs: Any) -> Any:
            before, self._inner, start = self._inner, 0.0, self._now()
            try:
                return function(*args, **kwargs)
            finally:
                # Time in a nested section, such as a hook inside an update, counts only there.
                elapsed = self._now() - start
                self.seconds[section] += elapsed - self._inner
                self.calls[section] += 1
                self._inner = before + elapsed

        return measured

    @contextmanager
    def running(self, name: str, folder: Callable[[], str], device: torch.device) -> Iterator[None]:
        self.seconds.clear()
        self.calls.clear()
        self._device, start = device, perf_counter()
        try:
            yield
        finally:
            self._total = perf_counter() - start

    def summary(self) -> str:
        sections = dict.fromkeys(["data", "step", "update", "hooks", *self.seconds])
        parts = {section: self.seconds.get(section, 0.0) for section in sections}
        parts["other"] = self._total - sum(parts.values())
        rows = [
            [section, str(self.calls[section] or ""), f"{s:.3f}", f"{s / (self._total or 1):.1%}"]
            for section, s in parts.items()
        ]
        return "Profiler summary\n" + messages.table(["Section", "Calls", "Seconds", "Share"], rows)

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # Else queued work counts towards whoever waits.
        return perf_counter()


class PyTorchProfiler(Profiler):
    """Writes a torch trace of a run's first `batches` batches, for Perfetto or chrome://tracing."""

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        batches: int = 20,
        **profile_options: Any,
    ) -> None:
        self.dirpath, self.filename = dirpath, filename
        self.trace_path: Path | None = None
        self._batches, self._left, self._options = batches, batches, profile_options
        self._profile: torch.profiler.profile | None = None
        self._table = ""

    def timed(self, section: str, function: Hook) -> Hook:
        def labelled(*args: Any, **kwargs: Any) -> Any:
            self._left -= section == "data"
            if self._left < 0:
                self._finish()
                return function(*args, **kwargs)
            with torch.profiler.record_function(f"treadle.{section}"):
                return function(*args, **kwargs)

        return labelled

    @contextmanager
    def running(self, name: str, folder: Callable[[], str], device: torch.device) -> Iterator[None]:
        stem = f"{self.filename}-{name}" if self.filename else name
        self.trace_path = Path(self.dirpath or folder(), f"{stem}.pt.trace.json")
        self._left, self._profile = self._batches, torch.profiler.profile(**self._options)
        self._profile.start()
        try:
            yield
        finally:
            self._finish()

    def summary(self) -> str:
        return f"Profiler summary\n{self._table}\nThe trace is in {self.trace_path}"

    def _finish(self) -> None:
        profile, self._profile = self._profile, None
        if profile is not None and self.trace_path is not None:
            profile.stop()
            self.trace_path.parent.mkdir(parents=True, exist_ok=True)
            profile.export_chrome_trace(str(self.trace_path))
            self._table = profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=15)


def profiler_for(given: Profiler | str | None) -> Profiler:
    if isinstance(given, Profiler):
        return given
    kinds = {None: Profiler, "simple": SimpleProfiler, "pytorch": PyTorchProfiler}
    if given not in kinds:
        raise ConfigurationError(f"profiler={given!r}: give 'simple', 'pytorch' or a Profiler.")
    return kinds[given]()


def _each(take: Hook, batches: Iterator[Any]) -> Iterator[Any]:
    while (batch := take(batches, _END)) is not _END:
        yield batch
