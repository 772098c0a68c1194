"""Two ranks under torchrun. Each round starts new processes for each library."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import chdir
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.harness import OURS, Row, compare
from benchmarks.workloads import Job, adamw, sgd

_ROOT = Path(__file__).parents[1]


def rows(device: str) -> Iterator[Row]:
    if device == "cuda" and torch.cuda.device_count() < 2:
        return
    large: dict[str, list[float]] = {OURS: [], "Lightning": []}

    def launch(name: str) -> float:
        result = Path("seconds").absolute()
        launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
        command = [*launcher, "--nproc-per-node=2", "-m", __name__, name, device, str(result)]
        subprocess.run(command, check=True, capture_output=True, cwd=_ROOT)
        small_step, large_step = map(float, result.read_text().split())
        large[name].append(large_step)
        return small_step

    contestants = {name: partial(launch, name) for name in large}
    options: dict[str, Any] = {"targets": {"Lightning": 2}, "rounds": 3, "warm_up": False}
    yield compare("Two ranks, Linear(32, 2)", "µs/step", contestants, **options)
    yield Row("Two ranks, 25M weights", "ms/step", large, {"Lightning": 1})


def _step_time(job: Job, library: Any, width: int, steps: int, root: Path) -> float:
    """The second of two epochs, so that connecting the ranks and warming up are left out."""
    marks = []

    class Watch(library.Callback):
        def on_train_epoch_end(self, *arguments: Any) -> None:
            marks.append(time.perf_counter())

    batches = [[torch.randn(32, width), torch.randint(2, (32,))]] * steps
    ranks = {"devices": 2, "strategy": "ddp", "enable_checkpointing": False, "max_epochs": 2}
    with chdir(root):
        job.fit(library, batches, callbacks=[Watch()], **ranks)
    return (marks[1] - marks[0]) / steps


def _large_net() -> nn.Module:
    return nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(2048, 2048), nn.ReLU())))


def _on_each_rank(name: str, device: str, result: str) -> None:
    library, root = import_module(name.lower()), Path(result).parent
    small = _step_time(Job(lambda: nn.Linear(32, 2), sgd, device, 1), library, 32, 500, root)
    large = _step_time(
        Job(_large_net, partial(adamw, fused=True), device, 1), library, 2048, 8, root
    )
    if torch.distributed.get_rank() == 0:
        Path(result).write_text(f"{small} {large}")


if __name__ == "__main__":
    _on_each_rank(*sys.argv[1:])
