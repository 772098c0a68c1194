"""The recipe `images`: a small CNN or a torchvision backbone, with batched augmentation."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from treadle import Module
from treadle_tasks.data import Array, Prepared
from treadle_tasks.data.images import fit_images
from treadle_tasks.recipes import backbones
from treadle_tasks.recipes.base import BuiltInRecipe
from treadle_tasks.recipes.card import Card
from treadle_tasks.recipes.optimization import OneCycle, optimizer_choice

_IMAGENET = {"mean": [123.675, 116.28, 103.53], "deviation": [58.395, 57.12, 57.375]}


class ImageClassifier(Module):
    """Takes uint8 images of shape (N, height, width, channels), and gives logits."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, card: Card, total_steps: int) -> None:
        super().__init__()
        self.total_steps = total_steps
        self.options, self.optimizer_options = card.params["model"], card.params["optimizer"]
        shape = card.preprocessing["shape"]
        self.network = backbones.build(self.options, shape, len(card.classes))
        self.network.to(memory_format=torch.channels_last)
        moments = _IMAGENET if self.options["pretrained"] else card.preprocessing
        channels = shape[2] if self.options["backbone"] == "cnn" else 3
        for name in ("mean", "deviation"):
            values = torch.tensor(moments[name]).expand(channels).clone()
            self.register_buffer(name, values, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        # Grey broadcasts to three channels where the network needs them.
        normal = (images - self.mean) / self.deviation
        logits: Tensor = self.network(normal.permute(0, 3, 1, 2))
        return logits

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        images = augment(images, self.options["shift"], flip=self.options["flip"])
        loss = functional.cross_entropy(self(images), labels)
        self.log("train_loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        images, labels = batch
        logits = self(images)
        self.log("val_loss", functional.cross_entropy(logits, labels), prog_bar=True)
        self.log("val_accuracy", (logits.argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> Any:
        kind, arguments = optimizer_choice(self.optimizer_options)
        optimizer = kind(self.parameters(), **arguments)
        if self.optimizer_options["schedule"] == "constant":
            return optimizer
        scheduler = OneCycle(optimizer, self.total_steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def augment(images: Tensor, shift: float, *, flip: bool) -> Tensor:
    """Move and mirror each image by its own chance, with one gather. Edges are repeated."""
    count, height, width, _ = images.shape

    def moved(size: int) -> Tensor:
        reach = round(shift * size)
        offsets = torch.randint(-reach, reach + 1, (count, 1), device=images.device)
        return (torch.arange(size, device=images.device) + offsets).clamp_(0, size - 1)

    rows, columns = moved(height), moved(width)
    if flip:
        mirrored = torch.rand(count, 1, device=images.device) < 0.5
        columns = torch.where(mirrored, width - 1 - columns, columns)
    pixels = (rows[:, :, None] * width + columns[:, None, :]).view(count, -1, 1)
    flat = images.flatten(1, 2)
    return flat.gather(1, pixels.expand_as(flat)).view_as(images)


class _Probabilities(nn.Module):
    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.classifier(images).softmax(1),)


class ImagesRecipe(BuiltInRecipe):
    """Classifies images."""

    least_per_rank = 2  # for batch norm
    batch_size_range = (8, 128)
    epoch_range = (12, 60)
    wanted_steps = 600

    def module(self) -> Module:
        return ImageClassifier(self.card, self.total_steps)

    def load_pretrained(self, module: Module, weights: bool | str) -> None:
        assert isinstance(module, ImageClassifier)
        backbones.load_pretrained(module.network, self.model_options["backbone"], weights)

    def predictor(self, module: Module) -> nn.Module:
        return _Probabilities(module)

    def inputs(self, prepared: Prepared, rows: Array) -> tuple[Tensor, ...]:
        shape = tuple(self.card.preprocessing["shape"])
        return (torch.tensor(fit_images(prepared["inputs"][rows], shape)),)

    def batch(self, prepared: Prepared, rows: Array) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(prepared["inputs"][rows]), torch.from_numpy(
            prepared["targets"][rows]
        )

    def example_inputs(self) -> tuple[Tensor, ...]:
        return (torch.zeros(2, *self.card.preprocessing["shape"], dtype=torch.uint8),)

    def evaluation_batch_size(self, prepared: Prepared) -> int:
        return max(16, 100_000 // math.prod(self.card.preprocessing["shape"][:2]))
