"""An autoencoder with torchmetrics, TensorBoard and predictions."""

import lightning as L
import torch
import torchmetrics
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 2), nn.Linear(2, 8)
        self.train_mse = torchmetrics.MeanSquaredError()
        parts = {"mse": torchmetrics.MeanSquaredError(), "mae": torchmetrics.MeanAbsoluteError()}
        self.val_metrics = torchmetrics.MetricCollection(parts, prefix="val/")

    def forward(self, rows):
        return self.encoder(rows)

    def training_step(self, rows, batch_idx):
        rebuilt = self.decoder(self(rows))
        self.train_mse(rebuilt, rows)
        self.log("train/mse", self.train_mse, on_step=True, on_epoch=True)
        return {"loss": nn.functional.mse_loss(rebuilt, rows)}

    def validation_step(self, rows, batch_idx):
        self.val_metrics.update(self.decoder(self(rows)), rows)
        self.log_dict(self.val_metrics)

    def on_validation_epoch_end(self):
        self.logger.experiment.add_histogram("weights", self.encoder.weight, self.current_epoch)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.03)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return [optimizer], [{"scheduler": plateau, "monitor": "val/mse"}]


L.seed_everything(0)
rows = torch.randn(600, 2) @ torch.randn(2, 8)
model, held_out = Autoencoder(), DataLoader(rows[500:], 32)
trainer = L.Trainer(max_epochs=10, accelerator="cpu", logger=TensorBoardLogger("board"))
trainer.fit(model, DataLoader(rows[:500], 25, shuffle=True), held_out)
assert torch.cat(trainer.predict(model, held_out)).shape == (100, 2)
error = trainer.validate(model, held_out)[0]["val/mse"]
