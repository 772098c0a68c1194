"""Costs outside the step: a checkpoint's pause, importing, and memory."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import nn

import treadle
from benchmarks.harness import OURS, Row, compare, seconds
from benchmarks.workloads import Job, adamw

_WIDTH = 5000  # 100 MB of weights, and twice that in AdamW's state.
_MEMORY_JOB = """
import sys, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
who, epochs, width = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
net = nn.Linear(width, width)
data = DataLoader(TensorDataset(torch.randn(64, width)), 16, shuffle=True)
if who == "by hand":
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    for _ in range(epochs):
        for (inputs,) in data:
            optimizer.zero_grad(); net(inputs).square().mean().backward(); optimizer.step()
else:
    class Model(__import__(who.lower()).LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := self.net(batch[0]).square().mean(), on_epoch=True)
            return loss
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)
    model = Model(); model.net = net
    __import__(who.lower()).Trainer(max_epochs=epochs, accelerator="cpu").fit(model, data)
print("\\n", open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def rows(device: str) -> Iterator[Row]:
    pauses = {
        name: partial(_pause, library, device)
        for name, library in [(OURS, treadle), ("Lightning", lightning)]
    }
    yield compare(
        "Pause for a 300 MB checkpoint",
        "ms",
        pauses,
        targets={"Lightning": 20},
        rounds=3,
        warm_up=False,
    )
    if device == "cpu":
        yield _imports()
        if Path("/proc/self/status").exists():
            yield from _memory()


def _pause(library: Any, device: str) -> float:
    """The mean time that the loop stands still for each of six saves, the first included."""
    gaps, ended = [], [0.0]

    class Watch(library.Callback):
        def on_train_batch_end(self, *arguments: Any) -> None:
            seconds(lambda: None, device)
            ended[0] = time.perf_counter()

        def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
            gaps.append(time.perf_counter() - ended[0])

        def on_train_batch_start(self, *arguments: Any) -> None:
            time.sleep(0.7)  # Stands for an epoch's work, which outlasts a write.

    job = Job(lambda: nn.Linear(_WIDTH, _WIDTH), adamw, device)
    batch = [torch.randn(2, _WIDTH), torch.zeros(2, dtype=torch.long)]
    job.fit(library, [batch] * 2, fused=True, max_epochs=7, callbacks=[Watch()])
    return sum(gaps[1:]) / len(gaps[1:])


def _python(*arguments: object) -> str:
    command = [sys.executable, "-c", *map(str, arguments)]
    # An installed package has its bytecode, as the peers' have.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.run(command, capture_output=True, text=True, check=True, env=env).stdout


def _imports() -> Row:
    lines = {
        OURS: "from treadle import Trainer, Module, DataModule, Callback",
        "Lightning": "import lightning",
        "torch alone": "import torch",
    }
    contestants = {name: partial(seconds, partial(_python, line)) for name, line in lines.items()}
    return compare("Importing", "s", contestants, targets={"torch alone": 0.87}, rounds=11)


def _peak(who: str, epochs: int, width: int) -> float:
    return float(_python(_MEMORY_JOB, who, epochs, width).split()[-1]) * 1024


def _memory() -> Iterator[Row]:
    contestants = {
        OURS: partial(_peak, OURS, 3, _WIDTH),
        "Lightning": partial(_peak, "Lightning", 3, _WIDTH),
        "by hand, plus one checkpoint": lambda: _peak("by hand", 3, _WIDTH) + 12 * _WIDTH**2,
    }
    targets = {"by hand, plus one checkpoint": 0.98}
    yield compare(
        "Peak memory, 300 MB checkpoints",
        "MB",
        contestants,
        targets=targets,
        rounds=2,
        warm_up=False,
    )
    contestants = {
        OURS: partial(_peak, OURS, 200, 500),
        "itself over 10 epochs": partial(_peak, OURS, 10, 500),
    }
    targets = {"itself over 10 epochs": 0.98}
    yield compare(
        "Peak memory over 200 epochs", "MB", contestants, targets=targets, rounds=2, warm_up=False
    )
