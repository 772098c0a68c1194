"""Work that nothing was tuned to. Treadle may be behind Lightning on none of it."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import treadle
from benchmarks.harness import OURS, Row, compare, seconds
from benchmarks.loop import PerSample, mlp_net
from benchmarks.workloads import Job, adamw, fashion_mnist, sgd


def rows(device: str) -> Iterator[Row]:
    for name, unit, measure in _workloads(device):
        contestants = {OURS: partial(measure, treadle), "Lightning": partial(measure, lightning)}
        yield compare(name, unit, contestants, targets={"Lightning": 1}, rounds=3)


def _workloads(device: str) -> Iterator[tuple[str, str, Callable[[Any], float]]]:
    images, labels = (tensor[:12_800] for tensor in fashion_mnist())
    tensors = DataLoader(TensorDataset(images, labels), 128)
    job = Job(mlp_net, adamw, device, logged=1)
    fit = partial(job.fit, fused=True)
    tiny = [[torch.randn(32, 32), torch.randint(2, (32,))]] * 300
    tiny_job = partial(Job, lambda: nn.Linear(32, 2), sgd, device)

    for entry in ("validate", "predict"):
        yield f"MLP, {entry}", "µs/batch", partial(_evaluate, job, entry, tensors)
    stacked = StackDataset(image=images, label=labels)
    for kind, dicts in (("tensors", stacked), ("a list", list(stacked))):
        loader = DataLoader(dicts, 128, shuffle=True)
        yield f"MLP, dict batches from {kind}", "µs/step", partial(fit, data=loader)
    for workers in (0, 2):
        loader = DataLoader(PerSample(6400), 128, shuffle=True, num_workers=workers)
        yield f"MLP, per-sample transforms, {workers} workers", "µs/step", partial(fit, data=loader)
    yield "MLP, accumulating 4", "µs/batch", partial(fit, data=tensors, accumulate_grad_batches=4)
    yield "Step, 50 values logged", "µs/step", partial(tiny_job(50).fit, data=tiny[:100])
    yield "Step, 10 callbacks", "µs/step", partial(_with_callbacks, tiny_job(1), tiny)
    yield (
        "Step, 100 one-batch epochs",
        "µs/step",
        partial(tiny_job(1).fit, data=tiny[:1], max_epochs=100),
    )

    batches, size, side = (20, 32, 32) if device == "cpu" else (40, 128, 128)
    pictures = TensorDataset(torch.randn(batches * size, 3, side, side), labels[: batches * size])
    large = {"fused": True, "precision": "bf16-mixed", "enable_checkpointing": False}
    yield (
        "ResNet-18",
        "ms/step",
        partial(Job(_resnet, adamw, device, 1).fit, data=DataLoader(pictures, size), **large),
    )
    tokens = TensorDataset(torch.randint(1000, (batches * 32, 64)), labels[: batches * 32])
    yield (
        "Small transformer",
        "ms/step",
        partial(Job(_Transformer, adamw, device, 1).fit, data=DataLoader(tokens, 32), **large),
    )
    yield "Resuming at batch 9,000 of 9,010", "ms", _LateResume(tiny_job(1))


def _evaluate(job: Job, entry: str, loader: DataLoader[Any], library: Any) -> float:
    work = partial(getattr(job.trainer(library), entry), job.module(library), loader)
    return seconds(work, job.device) / len(loader)


def _with_callbacks(job: Job, data: Any, library: Any) -> float:
    class Counting(library.Callback):
        count = 0

        def on_train_batch_start(self, *arguments: Any) -> None:
            self.count += 1

        on_train_batch_end = on_train_batch_start

    return job.fit(library, data, callbacks=[Counting() for _ in range(10)])


def _resnet() -> nn.Module:
    from torchvision.models import resnet18

    return resnet18(num_classes=10).to(memory_format=torch.channels_last)


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
        self.embedding, self.encoder = nn.Embedding(1000, 128), nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(128, 10)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.embedding(tokens)).mean(1))


class _LateResume:
    """The time to finish the epoch. Lightning restarts its loader, so it trains on other rows."""

    def __init__(self, job: Job) -> None:
        self._job, self._saved = job, dict[Any, bytes]()
        rows = StackDataset(torch.randn(9010 * 8, 32), [0, 1] * (9010 * 4))
        self._loader = DataLoader(rows, 8, shuffle=True)

    def __call__(self, library: Any) -> float:
        job, path = self._job, Path("late.ckpt")
        if library not in self._saved:
            saver = library.pytorch if library is lightning else library
            callback = saver.callbacks.ModelCheckpoint(".", path.stem, every_n_train_steps=9000)
            job.fit(library, self._loader, callbacks=[callback])
            self._saved[library] = path.read_bytes()
        path.write_bytes(self._saved[library])
        trainer, module = job.trainer(library), job.module(library)
        return seconds(lambda: trainer.fit(module, self._loader, ckpt_path=path), job.device)
