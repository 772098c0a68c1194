"""One piece of user code, run on Treadle, on Lightning and by hand."""

import gzip
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn

from benchmarks.harness import seconds

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
_SAMPLE = Path(__file__).parents[1] / "tasks/treadle_tasks/samples/images"
NO_EXTRAS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def sgd(parameters: Iterable[Tensor], **options: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.01, **options)


def adamw(parameters: Iterable[Tensor], **options: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-3, **options)


def cross_entropy(net: nn.Module, batch: Any) -> Tensor:
    inputs, labels = batch.values() if isinstance(batch, dict) else batch
    return nn.functional.cross_entropy(net(inputs), labels)


class Ready:
    """Batches that are made already. Lightning would take a bare list for several loaders."""

    def __init__(self, batches: list[Any]) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


@dataclass
class Job:
    """A model, its optimizer and its loss. Each timing covers the whole call, set-up included."""

    net: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    device: str = "cpu"
    logged: int = 0
    """Values logged for each step and epoch."""
    loss: Callable[[nn.Module, Any], Tensor] = cross_entropy
    seed: int = 0

    def module(self, library: Any, **optimizer_options: Any) -> Any:
        job, names = self, [f"value_{number}" for number in range(self.logged)]

        class Model(library.LightningModule):
            def __init__(self) -> None:
                super().__init__()
                self.net = job.net()

            def training_step(self, batch: Any, batch_idx: int) -> Tensor:
                loss = job.loss(self.net, batch)
                for name in names:
                    self.log(name, loss, on_step=True, on_epoch=True, prog_bar=True)
                return loss

            def validation_step(self, batch: Any, batch_idx: int) -> None:
                self.log("val_loss", job.loss(self.net, batch))

            def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
                return self.net(batch[0])

            def configure_optimizers(self) -> torch.optim.Optimizer:
                return job.optimizer(self.parameters(), **optimizer_options)

        torch.manual_seed(self.seed)
        return Model()

    def trainer(self, library: Any, **arguments: Any) -> Any:
        if library is lightning and "logger" not in arguments and "barebones" not in arguments:
            arguments["logger"] = CSVLogger(".")  # Its faster logger, and the same as ours.
        return library.Trainer(
            **{"accelerator": self.device, "devices": 1, "max_epochs": 1, **arguments}
        )

    def fit(self, library: Any, data: Any, *, fused: bool = False, **arguments: Any) -> float:
        """Seconds for each batch."""
        data = Ready(data) if isinstance(data, list) else data
        module = self.module(library, **({"fused": True} if fused else {}))
        trainer = self.trainer(library, **arguments)
        elapsed = seconds(lambda: trainer.fit(module, data), self.device)
        return elapsed / (len(data) * trainer.max_epochs)

    def by_hand(
        self,
        epoch: Callable[[], Iterable[Any]],
        *,
        epochs: int = 1,
        bf16: bool = False,
        **optimizer_options: Any,
    ) -> float:
        """Seconds for each batch of a bare loop, which logs, checks and saves nothing."""
        torch.manual_seed(self.seed)
        net, batches = self.net().to(self.device), 0
        loss = torch.autocast(self.device, torch.bfloat16)(self.loss) if bf16 else self.loss

        def train() -> None:
            nonlocal batches
            optimizer = self.optimizer(net.parameters(), **optimizer_options)
            for _ in range(epochs):
                for batch in epoch():
                    optimizer.zero_grad()
                    loss(net, batch).backward()
                    optimizer.step()
                    batches += 1

        return seconds(train, self.device) / batches


def shuffled(tensors: Iterable[Tensor], size: int, device: str) -> Callable[[], Iterable[Any]]:
    """Epochs as a careful person would write them: data on the device, one cut per batch."""
    resident = [tensor.to(device) for tensor in tensors]

    def epoch() -> Iterable[Any]:
        for index in torch.randperm(len(resident[0]), device=device).split(size):
            yield [tensor.index_select(0, index) for tensor in resident]

    return epoch


@cache
def fashion_mnist() -> tuple[Tensor, Tensor]:
    """60,000 training images: the full set, or else the shipped sample repeated to that size."""
    folder = FASHION_MNIST if FASHION_MNIST.is_dir() else _SAMPLE

    def read(name: str, header: int) -> Tensor:
        data = bytearray(gzip.decompress((folder / f"train-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    images, labels = read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8)
    rows = torch.arange(60_000) % len(labels)
    return (images[rows] / 255 - 0.286) / 0.353, labels[rows].long()
