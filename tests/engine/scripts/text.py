"""A character model on an endless stream, limited by steps."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

TEXT = torch.tensor(list(b"a treadle drives the wheel while both hands guide the cloth. " * 3))


class Windows(IterableDataset):
    def __iter__(self):
        while True:
            start = torch.randint(len(TEXT) - 17, ()).item()
            yield {"before": TEXT[start : start + 16], "after": TEXT[start + 1 : start + 17]}


class Characters(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(128, 32), nn.Linear(32, 128)
        self.recurrence = nn.GRU(32, 32, batch_first=True)

    def forward(self, letters):
        return self.head(self.recurrence(self.embedding(letters))[0])

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch["before"]).mT, batch["after"])

    def validation_step(self, batch, batch_idx):
        wrong = self(batch["before"])[:, -1].argmax(1) != batch["after"][:, -1]
        self.log("wrong", wrong.float().mean(), batch_size=len(wrong))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)

    def train_dataloader(self):
        return DataLoader(Windows(), 8)

    val_dataloader = train_dataloader


L.seed_everything(0)
trainer = L.Trainer(
    max_steps=80,
    accelerator="cpu",
    accumulate_grad_batches=2,
    val_check_interval=40,
    limit_val_batches=10,
)
trainer.fit(Characters())
error = trainer.callback_metrics["wrong"].item()
