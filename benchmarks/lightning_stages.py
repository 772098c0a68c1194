"""The five stages as a Lightning project has them, with the same network, data and outputs.

`python lightning_stages.py STAGE DEVICE`; fashion.py runs it under DVC. It writes no real report.
"""

import gzip
import json
import sys
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset


def read(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    def values(name: str, header: int) -> Tensor:
        data = bytearray(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    return values("images-idx3", 16).view(-1, 1, 28, 28), values("labels-idx1", 8).long()


def fresh(name: str) -> Path:
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


class Fashion(lightning.LightningDataModule):
    def prepare_data(self) -> None:
        for part in ("train", "t10k"):
            torch.save(read(Path("data/sample"), part), fresh(f"data/prepared/{part}.pt"))

    def setup(self, stage: str | None = None) -> None:
        order = torch.randperm(5000)
        torch.save({"fit": order[500:], "validate": order[:500]}, fresh("data/splits/rows.pt"))

    def loader(self, stage: str) -> DataLoader[Any]:
        part = "t10k" if stage == "test" else "train"
        samples: Any = TensorDataset(*torch.load(f"data/prepared/{part}.pt"))
        if stage != "test":
            samples = Subset(samples, torch.load("data/splits/rows.pt")[stage].tolist())
        return DataLoader(samples, 128, shuffle=stage == "fit")


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential()
        for before, after in ((1, 32), (32, 64)):
            self.net.append(nn.Conv2d(before, after, 3, padding=1, bias=False))
            self.net.extend([nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()])
        self.net.extend([nn.Flatten(), nn.Linear(3136, 128, bias=False), nn.BatchNorm1d(128)])
        self.net.extend([nn.ReLU(), nn.Linear(128, 10)]).to(memory_format=torch.channels_last)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        logits = self.net((batch[0] - 73.0) / 90)
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.log_dict({"loss": loss, "accuracy": (logits.argmax(1) == batch[1]).float().mean()})
        return loss

    validation_step = test_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-3, fused=True)


def main(stage: str, device: str) -> None:
    data = Fashion()
    if stage in ("prepare_data", "setup"):
        getattr(data, stage)()
        return
    precision: Any = "bf16-mixed" if stage == "fit" else "32-true"
    trainer = lightning.Trainer(
        accelerator=device, devices=1, max_epochs=1, precision=precision, logger=False
    )
    if stage == "fit":
        trainer.fit(Classifier(), data.loader("fit"), data.loader("validate"))
        trainer.save_checkpoint(fresh("models/model.ckpt"), weights_only=True)
    else:
        getattr(trainer, stage)(Classifier(), data.loader(stage), ckpt_path="models/model.ckpt")
    text = json.dumps({name: float(value) for name, value in trainer.callback_metrics.items()})
    for name in (f"{stage}.json", f"plots/{stage}/values.json"):
        fresh(f"reports/{name}").write_text(text)
    if stage == "test":
        fresh("reports/report.html").write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
