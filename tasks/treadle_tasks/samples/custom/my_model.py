"""Your own Module and DataModule. params.yaml names them, and gives their arguments."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle_tasks.splitting import stable_split


class Points(treadle.DataModule):
    """Rows of x, y and a class. Treadle passes the arguments; `batch_size` is this rank's."""

    def __init__(self, data_dir: str, batch_size: int, split_seed: int = 0) -> None:
        super().__init__()
        self.data_dir, self.batch_size, self.split_seed = Path(data_dir), batch_size, split_seed

    def setup(self, stage: str | None = None) -> None:
        files = sorted(self.data_dir.glob("*.csv"))
        tables = [np.loadtxt(file, "float32", delimiter=",", skiprows=1, ndmin=2) for file in files]
        self.rows = torch.from_numpy(np.concatenate(tables))
        if stage != "predict":
            points, classes = self.rows[:, :2], self.rows[:, 2].long()
            # Unlike random_split, this keeps each point in its split when more data arrives.
            self.train, self.val, self.test = stable_split(
                TensorDataset(points, classes),
                points.numpy(),
                validation=0.15,
                test=0.15,
                seed=self.split_seed,
            )

    def train_dataloader(self) -> Any:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> Any:
        return DataLoader(self.val, self.batch_size)

    def test_dataloader(self) -> Any:
        return DataLoader(self.test, self.batch_size)

    def predict_dataloader(self) -> Any:
        return DataLoader(TensorDataset(self.rows[:, :2]), self.batch_size)


class Classifier(treadle.Module):
    """Tells three spirals apart."""

    def __init__(self, hidden: int = 64, lr: float = 0.01) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.example_input_array = torch.zeros(1, 2)  # for `treadle export`
        self.layers = nn.Sequential(
            nn.Linear(2, hidden),
            nn.ReLU(),
            nn.Linear(hidden, hidden),
            nn.ReLU(),
            nn.Linear(hidden, 3),
        )

    def forward(self, points: Tensor) -> Any:
        return self.layers(points)

    def score(self, batch: list[Tensor], prefix: str) -> dict[str, Tensor]:
        points, classes = batch
        logits = self(points)
        loss = nn.functional.cross_entropy(logits, classes)
        accuracy = (logits.argmax(1) == classes).float().mean()
        values = {f"{prefix}_loss": loss, f"{prefix}_accuracy": accuracy}
        self.log_dict(values, on_step=False, on_epoch=True, prog_bar=True)
        return {"loss": loss, "prediction": logits, "target": classes}

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.score(batch, "train")["loss"]

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.score(batch, "val")

    def test_step(self, batch: list[Tensor], batch_idx: int) -> dict[str, Tensor]:
        # With each sample's prediction and target, the nightly gate can pair two models.
        return self.score(batch, "test")

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> dict[str, Tensor]:
        probabilities = self(batch[0]).softmax(1)
        return {"prediction": probabilities.argmax(1), "probability": probabilities}

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
