"""Two ranks. Both libraries run under torchrun, in the same two processes, in turn."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightning
import torch
from torch import nn

import treadle
from benchmarks.harness import OURS, Row, compare
from benchmarks.workloads import Job, adamw, sgd


def rows(device: str) -> Iterator[Row]:
    if device == "cuda" and torch.cuda.device_count() < 2:
        return
    with TemporaryDirectory() as folder:
        result = Path(folder, "rows.json")
        launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
        command = [*launcher, "--nproc-per-node=2", "-m", __name__, device, str(result)]
        subprocess.run(command, check=True, capture_output=True)
        yield from (Row(**row) for row in json.loads(result.read_text()))


def _step_time(job: Job, library: Any, width: int, steps: int) -> float:
    """From the first batch to the end of training, so connecting the ranks is left out."""
    marks = []

    class Watch(library.Callback):
        def on_train_start(self, *arguments: Any) -> None:
            marks.append(time.perf_counter())

        on_train_end = on_train_start

    batches = [[torch.randn(32, width), torch.randint(2, (32,))]] * steps
    job.fit(
        library, batches, devices=2, strategy="ddp", callbacks=[Watch()], enable_checkpointing=False
    )
    return (marks[1] - marks[0]) / steps


def _large_net() -> nn.Module:
    return nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(2048, 2048), nn.ReLU())))


def _on_each_rank(device: str, result: str) -> None:
    sizes = [
        ("Linear(32, 2)", Job(lambda: nn.Linear(32, 2), sgd, device, 1), 32, 1500, "µs/step", 2),
        (
            "25M weights",
            Job(_large_net, partial(adamw, fused=True), device, 1),
            2048,
            12,
            "ms/step",
            1,
        ),
    ]
    measured = []
    for name, job, width, steps, unit, target in sizes:
        libraries = {OURS: treadle, "Lightning": lightning}
        contestants = {
            who: partial(_step_time, job, one, width, steps) for who, one in libraries.items()
        }
        measured.append(
            compare(f"Two ranks, {name}", unit, contestants, targets={"Lightning": target})
        )
    if torch.distributed.get_rank() == 0:
        Path(result).write_text(json.dumps([vars(row) for row in measured]))


if __name__ == "__main__":
    _on_each_rank(*sys.argv[1:])
