"""Timing contestants in turn, and showing them as ratios.

A benchmark module has `rows(device: str) -> Iterator[Row]`, and is listed in `__main__.py`.
"""

import contextlib
import logging
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

OURS = "Treadle"
_SCALES = {"µs": 1e6, "ms": 1e3, "s": 1, "MB": 1e-6, "%": 100}


@dataclass
class Row:
    """Samples are seconds, bytes or errors: less is better. Ratios pair samples of one round."""

    workload: str
    unit: str
    """Such as "µs/step"; the part before the slash sets the scale."""
    samples: dict[str, list[float]]
    targets: dict[str, float] = field(default_factory=dict)
    """The least ratio of a contestant's figure to ours."""
    over_seeds: bool = False
    """Each round has another seed, so figures are means, and a ratio is that of the means."""

    def ratios(self, other: str) -> list[float]:
        return [a / b for a, b in zip(self.samples[other], self.samples[OURS], strict=True)]

    def ratio(self, other: str) -> float:
        if self.over_seeds:
            return sum(self.samples[other]) / sum(self.samples[OURS])
        return statistics.median(self.ratios(other))

    def figure(self, name: str) -> str:
        middle = statistics.mean if self.over_seeds else statistics.median
        value = middle(self.samples[name]) * _SCALES[self.unit.split("/")[0]]
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    def lines(self) -> Iterator[str]:
        """Markdown table rows, one for each other contestant."""
        first = f"{self.workload} | {self.figure(OURS)} {self.unit}"
        if len(self.samples) == 1:
            yield f"| {first} | | | | |"
        for other in (name for name in self.samples if name != OURS):
            ratios, target = self.ratios(other), self.targets.get(other)
            ratio = self.ratio(other)
            verdict = f"{target:g}×, {'met' if ratio >= target else '**missed**'}" if target else ""
            spread = f"{ratio:.3g}× ({min(ratios):.3g}–{max(ratios):.3g})"
            yield f"| {first} | {other} | {self.figure(other)} | {spread} | {verdict} |"
            first = " | "


HEADER = (
    "| Workload | Treadle | Against | Its figure | Ratio (range) | Target |\n"
    "|---|--:|---|--:|--:|---|"
)


def compare(
    workload: str,
    unit: str,
    contestants: dict[str, Callable[[], float]],
    *,
    targets: dict[str, float] | None = None,
    rounds: int = 5,
    warm_up: bool = True,
) -> Row:
    """Run each contestant once per round, in a scratch folder. Each returns its own figure."""
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    for number in range(-warm_up, rounds):
        # In alternating order, so that nobody always follows the same neighbour.
        for name in list(contestants)[:: 1 if number % 2 else -1]:
            with _quiet_scratch_folder():
                figure = contestants[name]()
            if number >= 0:
                samples[name].append(figure)
    return Row(workload, unit, samples, targets or {})


def seconds(work: Callable[[], object], device: str = "cpu") -> float:
    """The wall time of `work`, including what it left queued on a GPU."""
    start = time.perf_counter()
    work()
    if device == "cuda":
        import torch

        torch.cuda.synchronize()
    return time.perf_counter() - start


@contextlib.contextmanager
def _quiet_scratch_folder() -> Iterator[None]:
    """Progress is still drawn and logs are still written; only nobody sees them."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        Path(os.devnull).open("w") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
        warnings.catch_warnings(action="ignore"),
    ):
        logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)
