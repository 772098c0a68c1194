"""Networks for images."""

import math
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from treadle.errors import CheckpointError, ConfigurationError
from treadle_tasks.data import Json
from treadle_tasks.errors import suggest

_GRID = 7
_MAX_DEPTH = 5


def build(options: Json, shape: Sequence[int], classes: int) -> nn.Module:
    """The network that the section `model` describes, with fresh weights."""
    name = options["backbone"]
    if name == "cnn":
        if options["pretrained"]:
            raise ConfigurationError(
                "The small CNN has no pretrained weights. Set model.backbone to a torchvision "
                "model such as resnet18, or start from a model of yours with model.init_from."
            )
        width = 32 if options["width"] == "auto" else options["width"]
        depth = None if options["depth"] == "auto" else options["depth"]
        return _small_cnn(shape, classes, width, depth)

    if sized := [key for key in ("width", "depth") if options[key] != "auto"]:
        raise ConfigurationError(
            f"model.{sized[0]} sizes the small CNN, and {name} has a fixed size. Set it to auto."
        )

    from torchvision import models

    if name not in (known := models.list_models(models)):
        raise ConfigurationError(
            f"model.backbone: {name!r} is not cnn or a torchvision classifier. "
            + suggest(name, known)
        )
    extra = {"aux_logits": False, "init_weights": True} if name.startswith(("goo", "ince")) else {}
    network: nn.Module = models.get_model(name, num_classes=classes, **extra)
    try:
        with torch.no_grad():
            network.eval()(torch.zeros(1, 3, *shape[:2]))
    except (RuntimeError, AssertionError):
        raise ConfigurationError(
            f"{name} cannot take images of {shape[1]} × {shape[0]} pixels. Set data.image_size to "
            f"{models.get_model_weights(name).DEFAULT.transforms().crop_size[0]}."
        ) from None
    return network.train()


def _small_cnn(shape: Sequence[int], classes: int, width: int, depth: int | None) -> nn.Module:
    """Blocks that halve the image and double the channels, by default until it fits the grid."""
    rows, columns, channels = shape
    layers: list[nn.Module] = []
    for block in range(depth or _MAX_DEPTH):
        if depth is None and block >= 2 and max(rows, columns) <= _GRID:
            break
        stride = 2 if block == 0 and min(rows, columns) >= 64 else 1
        size = 1 + 2 * stride
        layers.append(nn.Conv2d(channels, width << block, size, stride, size // 2, bias=False))
        rows, columns, channels = -(-rows // stride), -(-columns // stride), width << block
        if min(rows, columns) >= 4:
            layers.append(nn.MaxPool2d(2))  # first, so that the next two have less to do
            rows, columns = rows // 2, columns // 2
        layers += [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
    if max(rows, columns) > _GRID:
        rows, columns = min(rows, _GRID), min(columns, _GRID)
        layers.append(nn.AdaptiveAvgPool2d((rows, columns)))
    hidden = 4 * width
    layers += [nn.Flatten(), nn.Linear(channels * rows * columns, hidden, bias=False)]
    layers += [nn.BatchNorm1d(hidden), nn.ReLU(inplace=True), nn.Linear(hidden, classes)]
    _start_as_edge_detectors(layers[0].get_parameter("weight"))
    return nn.Sequential(*layers)


@torch.no_grad()
def _start_as_edge_detectors(filters: torch.Tensor) -> None:
    """Give some filters the slowest cosine waves of brightness, with both signs for ReLU's sake.

    They are near the principal components of image patches, which training would have to find.
    The other filters stay random, and so can tell colours apart.
    """
    size = filters.shape[-1]
    waves = torch.cos(math.pi * torch.arange(3.0)[:, None] * (torch.arange(size) + 0.5) / size)
    patterns = torch.kron(waves, waves).view(-1, 1, size, size)[: len(filters) // 3]
    paired = torch.cat([patterns, -patterns]).expand(-1, *filters.shape[1:]).flatten(1)
    length = filters.flatten(1).norm(dim=1).mean()
    filters.flatten(1)[: len(paired)] = nn.functional.normalize(paired) * length


def load_pretrained(network: nn.Module, name: str, source: bool | str) -> None:
    """Give a torchvision backbone its published weights, or those in a file, but for its head."""
    weights = _download(name) if source is True else _read(str(source))
    own = network.state_dict()
    head = next(reversed(own)).rpartition(".")[0]
    body = [key for key in own if key.rpartition(".")[0] != head and "num_batches" not in key]
    if unfit := [k for k in body if k not in weights or weights[k].shape != own[k].shape]:
        raise CheckpointError(f"model.pretrained: these are not {name}'s weights; see {unfit[0]}.")
    network.load_state_dict({key: weights[key] for key in body}, strict=False)


def _download(name: str) -> Any:
    from torchvision import models

    try:
        return models.get_model(name, weights="DEFAULT", progress=False).state_dict()
    except OSError as error:
        raise CheckpointError(
            f"Could not download the weights of {name}: {error}. With no network, set "
            "model.pretrained to a file that holds them."
        ) from None


def _read(path: str) -> Any:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, EOFError, TypeError):
        raise CheckpointError(
            f"model.pretrained: {path} is not a plain state dict. Write it with "
            "torch.save(network.state_dict(), path)."
        ) from None
