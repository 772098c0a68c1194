"""The fits whose checkpoints are stored. Add new ones; a change would orphan the stored files."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle.solver import (
    DeepEnsembleSupervisedSolver,
    FeedForward,
    SolverTrainer,
    SupervisedProblem,
    TorchOptimizer,
)

QUIET = {
    "accelerator": "cpu",
    "max_epochs": 3,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def points():
    x = torch.rand(48, 3, generator=torch.Generator().manual_seed(1)) * 2 - 1
    return x, (x[:, :1] - x[:, 1:2] * x[:, 2:]).sin()


class Regressor(treadle.Module):
    def __init__(self, hidden, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(3, hidden), nn.Tanh(), nn.Linear(hidden, 1))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        # Noise and not dropout, whose draws depend on the kind of CPU.
        loss = nn.functional.mse_loss(self(x + 0.1 * torch.rand_like(x)), y)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.mse_loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def _regression(batch_size, callbacks, ckpt_path, **options):
    model, data = Regressor(hidden=6, lr=0.02), TensorDataset(*points())
    loaders = DataLoader(data, batch_size, shuffle=True), DataLoader(data, 16)
    trainer = treadle.Trainer(callbacks=callbacks, **QUIET, **options)
    trainer.fit(model, *loaders, ckpt_path=ckpt_path)
    return model


def inside_an_epoch(callbacks=None, ckpt_path=None):
    return _regression(4, callbacks, ckpt_path, devices=1, accumulate_grad_batches=2)


def fsdp(callbacks=None, ckpt_path=None):
    return _regression(4, callbacks, ckpt_path, devices=2, strategy="fsdp")


def ensemble(callbacks=None, ckpt_path=None):
    solver = DeepEnsembleSupervisedSolver(
        problem=SupervisedProblem(*points()),
        models=[FeedForward(3, 1, inner_size=6) for _ in range(3)],
        optimizers=TorchOptimizer(torch.optim.Adam, lr=0.02),
    )
    shares = {"train_size": 0.75, "val_size": 0.25, "test_size": 0.0}
    trainer = SolverTrainer(solver, batch_size=6, callbacks=callbacks, **shares, **QUIET)
    trainer.train(ckpt_path=ckpt_path)
    return solver


# Each makes six updates in an epoch.
FITS = {fit.__name__: fit for fit in (inside_an_epoch, fsdp, ensemble)}
STORED_STEP = 8
