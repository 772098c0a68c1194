"""A job with every kind of state and randomness. Run as a script, it resumes itself."""

import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.engine.models import Regressor, on, pairs, trainer
from treadle import checkpoint
from treadle.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, WeightAveraging

BATCHES, EPOCHS = 7, 3


class Augmented(Dataset):
    def __init__(self, count):
        self.data = pairs(count).dataset

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        inputs, targets = self.data[index]
        return inputs + (torch.randn(4) + np.random.rand() + random.random()) / 10, targets


class Restless(Regressor):
    def __init__(self):
        layers = (nn.Linear, 4, 8), (nn.BatchNorm1d, 8), (nn.Dropout, 0.3), (nn.Linear, 8, 2)
        super().__init__(net=lambda: nn.Sequential(*(cls(*sizes) for cls, *sizes in layers)))
        self.error = torchmetrics.MeanAbsoluteError()
        self.register_buffer("noise", torch.ones(()))

    def on_train_epoch_start(self):
        self.noise *= 0.5 + torch.rand(()).item() / 10
        self.factor = 1 + self.current_epoch
        if self.current_epoch == 1:
            self.net[3].bias.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        outputs = self(batch) + self.noise * np.random.rand()
        loss = nn.functional.mse_loss(outputs, batch[1]) * self.factor
        self.error.update(outputs, batch[1])
        self.log("train_loss", loss, on_epoch=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def training_epoch_end(self, outputs):
        self.log("worst", max(output["loss"] for output in outputs))

    def configure_optimizers(self):
        optimizer, schedules = super().configure_optimizers(), torch.optim.lr_scheduler
        return [optimizer], [
            {
                "scheduler": schedules.MultiplicativeLR(optimizer, lambda n: 0.97),
                "interval": "step",
            },
            schedules.ExponentialLR(optimizer, 0.9),
            {
                "scheduler": schedules.ReduceLROnPlateau(optimizer, "max", 0.5, 0),
                "monitor": "val_loss",
            },
        ]


def fit(root, *, workers=0, extra=(), ckpt_path=None, seed=0, every=1, interval=3, **arguments):
    """Returns the trainer. A resumed fit is given another seed, which must not matter."""
    torch.manual_seed(seed)
    ranks = arguments.get("devices", 1)
    callbacks = [
        *extra,
        WeightAveraging(decay=0.8),
        LearningRateMonitor(),
        EarlyStopping("val_loss", patience=50),
        ModelCheckpoint(monitor="val_loss", save_top_k=2),
        ModelCheckpoint(save_top_k=0, save_last=True, every_n_train_steps=every),
    ]
    fitted = trainer(
        **{"max_epochs": EPOCHS, "accumulate_grad_batches": 2, **arguments},
        val_check_interval=interval,
        num_sanity_val_steps=1,
        log_every_n_steps=1,
        callbacks=callbacks,
        default_root_dir=root,
    )
    data = Augmented((BATCHES * 4 - 1) * ranks)
    train = DataLoader(data, 4, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    fitted.fit(Restless(), train, DataLoader(Augmented(6), 4), ckpt_path=ckpt_path)
    return fitted


def outcome(root):
    """All that a finished fit leaves, as comparable data."""
    (folder,) = Path(root, "lightning_logs").iterdir()
    files = {}
    for path in sorted(folder.glob("checkpoints/*.ckpt")):
        saved = checkpoint.load(path)
        parts = ("state_dict", "current_model_state", "optimizer_states", "lr_schedulers")
        files[path.name] = [saved[part] for part in parts]
        files[path.name] += [s for key, s in saved["callbacks"].items() if "Checkpoint" not in key]
    text = json.dumps(files, default=torch.Tensor.tolist, indent=0)
    return text.splitlines(), (folder / "metrics.csv").read_text().splitlines()


if __name__ == "__main__":
    options = json.loads(sys.argv[2])
    pause = options.pop("pause", 0)

    def announce(t):
        print(f"step {t.global_step}", flush=True)
        time.sleep(pause)

    fit(sys.argv[1], extra=[on(on_train_batch_end=announce)], ckpt_path="last", **options)
