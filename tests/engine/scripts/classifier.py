"""A classifier with a data module, a scheduler, early stopping and a best checkpoint."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Quadrants(L.LightningDataModule):
    def __init__(self, batch_size=32):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        generator = torch.Generator().manual_seed(0)
        points = torch.randn(900, 2, generator=generator)
        labels = (points[:, 0] > 0) * 2 + (points[:, 1] > 0)
        self.parts = random_split(TensorDataset(points, labels), [600, 100, 200], generator)

    def train_dataloader(self):
        return DataLoader(self.parts[0], self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], self.hparams.batch_size)

    def test_dataloader(self):
        return DataLoader(self.parts[2], self.hparams.batch_size)


class Classifier(L.LightningModule):
    def __init__(self, width=32, rate=0.03):
        super().__init__()
        self.save_hyperparameters()
        hidden = (nn.Linear(2, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1))
        self.net = nn.Sequential(*hidden, nn.Linear(width, 4))

    def forward(self, points):
        return self.net(points)

    def scored(self, batch, stage):
        logits = self(batch[0])
        loss, right = F.cross_entropy(logits, batch[1]), logits.argmax(1) == batch[1]
        self.log_dict({f"{stage}_loss": loss, f"{stage}_acc": right.float().mean()}, prog_bar=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.scored(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.scored(batch, "val")

    def test_step(self, batch, batch_idx):
        self.scored(batch, "test")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        steps = self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.rate, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


L.seed_everything(0, workers=True)
best = ModelCheckpoint(monitor="val_loss", filename="{epoch}-{val_loss:.2f}")
trainer = L.Trainer(
    max_epochs=8,
    accelerator="cpu",
    logger=CSVLogger("logs", name="quadrants"),
    callbacks=[best, EarlyStopping("val_loss", patience=4), LearningRateMonitor("step")],
    gradient_clip_val=1.0,
    log_every_n_steps=10,
)
data = Quadrants()
trainer.fit(Classifier(width=24), datamodule=data)
error = 1 - trainer.test(datamodule=data, ckpt_path="best")[0]["test_acc"]
