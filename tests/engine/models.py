"""Small modules, data and trainers that the engine's tests share."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from treadle import Callback, Module, Trainer

ROOT = Path(__file__).parents[2]


def trainer(**arguments):
    """A quiet trainer for one epoch on the CPU."""
    defaults = {
        "max_epochs": 1,
        "accelerator": "cpu",
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(**{**defaults, **arguments})


def values(numbers, batch_size=1, **options):
    return DataLoader(torch.tensor(list(numbers), dtype=torch.float32), batch_size, **options)


def batches(*groups):
    return [torch.tensor(group, dtype=torch.float32) for group in groups]


def pairs(count=24, batch_size=4, **options):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, 4, generator=generator)
    targets = inputs[:, :2] * 2 + torch.randn(count, 2, generator=generator) / 10
    return DataLoader(TensorDataset(inputs, targets), batch_size, **options)


class Stream(IterableDataset):
    def __init__(self, numbers):
        self.numbers = list(numbers)

    def __iter__(self):
        return (torch.tensor(float(number)) for number in self.numbers)


class Line(Module):
    """The loss is w × mean(batch), so each SGD step subtracts the batch's mean from w."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1))
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(batch.tolist())
        return self.w * batch.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


class Scored(Line):
    """Evaluation logs the mean of the batch."""

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("score", batch.mean())

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("test_score", batch.mean())

    def forward(self, batch):
        return batch


class Scripted(Line):
    """Validation in epoch E logs `scores[E]`."""

    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def validation_step(self, batch, batch_idx):
        self.log("score", self.scores[self.current_epoch])


class Regressor(Module):
    def __init__(self, optimizer=None, net=None):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(2)
            self.net = net() if net else nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        self.make_optimizer = optimizer or (lambda p: torch.optim.AdamW(p, lr=0.01))

    def forward(self, batch):
        return self.net(batch[0])

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def by_hand(model, loader, epochs=1, clip=None):
    optimizer = model.make_optimizer(model.parameters())
    for _ in range(epochs):
        for batch in loader:

            def closure(batch=batch):
                optimizer.zero_grad()
                loss = model.loss(batch)
                loss.backward()
                if clip:
                    clip(model.parameters())
                return loss

            optimizer.step(closure)
    return model


def assert_same_weights(one, other, exact=False):
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(one.state_dict(), other.state_dict(), **tolerance)


def on(**hooks):
    """A callback from functions of `(trainer, module, ...)`."""
    callback = Callback()
    vars(callback).update(hooks)
    return callback


class Crash(Exception):
    pass


def crash_after(batches_done):
    def check(trainer, module, outputs, batch, batch_idx):
        if trainer.current_run.progress.total_batches == batches_done:
            raise Crash

    return on(on_train_batch_end=check)


def rows(fitted):
    with Path(fitted.logger.log_dir, "metrics.csv").open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def start_python(*arguments, env=None, **options):
    """A new interpreter that can import these tests."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "engine")])
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def run_python(*arguments, **options):
    process = start_python(*arguments, **options)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output
