"""A tiny job for the tests of scheduling. Files in $TOY_CONTROL watch it and slow it down."""

import json
import os
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import treadle

CONTROL = Path(os.environ["TOY_CONTROL"])


class Data(treadle.DataModule):
    def __init__(self, batch_size=8):
        super().__init__()
        self.batch_size = batch_size

    def _loader(self, seed, size, **options):
        inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
        samples = TensorDataset(inputs, inputs.sum(1, keepdim=True))
        return DataLoader(samples, batch_size=self.batch_size, **options)

    def train_dataloader(self):
        return self._loader(0, 1600, shuffle=True)

    def val_dataloader(self):
        return self._loader(1, 16)

    def test_dataloader(self):
        return self._loader(2, 64)


class Model(treadle.Module):
    def __init__(self, tag="plain", fail=False):
        super().__init__()
        self.tag, self.fail = tag, fail
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1)
        )

    def _note(self, event):
        note = {
            "event": event,
            "tag": self.tag,
            "step": self.trainer.global_step,
            "time": time.time(),
            "pid": os.getpid(),
            "folder": str(Path.cwd()),
            "rank": self.trainer.global_rank,
            "ranks": self.trainer.world_size,
            "devices": os.environ.get("TREADLE_DEVICES"),
        }
        with (CONTROL / "notes").open("a") as file:
            file.write(json.dumps(note) + "\n")

    def on_train_start(self):
        self._note("start")

    def on_train_end(self):
        self._note("end")

    def on_test_start(self):
        self._note("test")

    def _loss(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        if self.fail:
            raise RuntimeError("The toy was told to fail")
        # From the second epoch on there is resume state, and a test may want time to act.
        if self.current_epoch and (CONTROL / f"slow-{self.tag}").exists():
            self._note("slow")
            time.sleep(0.5)
        return self._loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self._loss(batch))

    def test_step(self, batch):
        self.log("loss", self._loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)
