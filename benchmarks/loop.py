"""The training loop: Step, MLP and CNN."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import treadle
from benchmarks.harness import OURS, Row, compare, seconds
from benchmarks.workloads import NO_EXTRAS, Job, adamw, fashion_mnist, sgd, shuffled


def rows(device: str) -> Iterator[Row]:
    yield from step(device)
    yield mlp(device)
    yield cnn(device)


def step(device: str) -> Iterator[Row]:
    batches = [
        [torch.randn(32, 32).to(device), torch.randint(2, (32,)).to(device)] for _ in range(100)
    ] * 40
    job = Job(lambda: nn.Linear(32, 2), sgd, device)
    contestants = {
        OURS: partial(job.fit, treadle, batches, **NO_EXTRAS),
        "Lightning": partial(job.fit, lightning, batches, **NO_EXTRAS),
        "Lightning, barebones": partial(job.fit, lightning, batches, barebones=True),
        "by hand": partial(job.by_hand, lambda: batches),
    }
    if find_spec("ignite"):
        contestants["Ignite"] = partial(_ignite, job, batches)
    yield compare("Step, nothing logged", "µs/step", contestants, targets={"Ignite": 1})

    logging = Job(job.net, sgd, device, logged=3)
    contestants = {
        OURS: partial(logging.fit, treadle, batches),
        "Lightning": partial(logging.fit, lightning, batches),
    }
    targets = {"Lightning": 12} if device == "cpu" else {}
    yield compare("Step, 3 values logged, all defaults on", "µs/step", contestants, targets=targets)


def _ignite(job: Job, batches: list[Any]) -> float:
    from ignite.engine import Engine

    net = job.net().to(job.device)
    optimizer = job.optimizer(net.parameters())

    def update(engine: Engine, batch: Any) -> None:
        optimizer.zero_grad()
        job.loss(net, batch).backward()
        optimizer.step()

    return seconds(lambda: Engine(update).run(batches), job.device) / len(batches)


class PerSample(Dataset[Any]):
    """As tutorials have it: each image is converted and normalised when it is read."""

    def __init__(self, count: int) -> None:
        from torchvision import transforms

        images, labels = (tensor[:count] for tensor in fashion_mnist())
        self.images = ((images[:, 0] * 0.353 + 0.286) * 255).round().byte().numpy()
        self.labels = labels.tolist()
        steps = [transforms.ToTensor(), transforms.Normalize(0.286, 0.353)]
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        from PIL import Image

        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def mlp_net() -> nn.Module:
    hidden = (nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU())
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


def mlp(device: str) -> Row:
    job = Job(mlp_net, adamw, device, logged=1)
    loader = DataLoader(TensorDataset(*fashion_mnist()), 128, shuffle=True)
    tutorial = DataLoader(PerSample(20_000), 128, shuffle=True)
    contestants = {
        OURS: partial(job.fit, treadle, loader, max_epochs=2),
        "Lightning, fused AdamW": partial(job.fit, lightning, loader, fused=True, max_epochs=2),
        "Lightning, tutorial style": partial(job.fit, lightning, tutorial),
        "by hand": partial(
            job.by_hand, shuffled(fashion_mnist(), 128, device), epochs=2, fused=True
        ),
    }
    targets = {"Lightning, fused AdamW": 2 if device == "cpu" else 3}
    return compare("MLP, batch 128", "µs/step", contestants, targets=targets)


def cnn_net() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in [(1, 32), (32, 64)]:
        convolution = nn.Conv2d(before, after, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn(device: str) -> Row:
    count = 128 * (100 if device == "cpu" else 460)
    tensors = [tensor[:count] for tensor in fashion_mnist()]
    loader = DataLoader(TensorDataset(*tensors), 128, shuffle=True)
    tuned = Job(lambda: cnn_net().to(memory_format=torch.channels_last), adamw, device, logged=1)
    tutorial = DataLoader(PerSample(count // 4), 128, shuffle=True)
    contestants = {
        OURS: partial(tuned.fit, treadle, loader, precision="bf16-mixed"),
        "Lightning, tuned": partial(
            tuned.fit, lightning, loader, fused=True, precision="bf16-mixed"
        ),
        "Lightning, tutorial style": partial(
            Job(cnn_net, adamw, device, 1).fit, lightning, tutorial
        ),
        "by hand": partial(tuned.by_hand, shuffled(tensors, 128, device), bf16=True, fused=True),
    }
    return compare(
        "CNN, batch 128, bf16, channels-last", "ms/step", contestants, targets={"by hand": 0.97}
    )
