"""torchvision's classification data sets, downloaded once into the project's working folder."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from treadle.errors import ConfigurationError
from treadle_tasks import layout
from treadle_tasks.data import Array, Role
from treadle_tasks.data.images import Shape
from treadle_tasks.errors import DataError, suggest
from treadle_tasks.readers.images import decoding
from treadle_tasks.readers.images.collection import CHUNK, Collection
from treadle_tasks.readers.sources import count_rows


def collect(name: str) -> Collection:
    """The training and test parts of the data set with this class name."""
    parts = [_download(name, part) for part in ("train", "test")]
    shapes, labels = set(), []
    for part in parts:
        for image, label in part:
            if not isinstance(image, Image.Image) or not isinstance(label, int | np.integer):
                raise ConfigurationError(f"data.torchvision: {name} has no class for each image.")
            shapes.add(decoding.shape_of(image))
            labels.append(int(label))
    arrays = count_rows(map(len, parts))
    arrays["role"] = np.array([Role.TRAIN, Role.TEST], np.int8)[arrays["file"]]
    values, arrays["targets"] = np.unique(labels, return_inverse=True)
    names = getattr(parts[0], "classes", range(values[-1] + 1))

    def decode(shape: Shape) -> Iterator[tuple[Array, Array]]:
        for part in parts:
            for start in range(0, len(part), CHUNK):
                rows = range(start, min(start + CHUNK, len(part)))
                done = [decoding.decode_image(part[row][0], shape) for row in rows]
                pixels, identities = zip(*done, strict=True)
                yield np.stack(pixels), np.array(identities, np.uint64)

    classes = [str(names[value]) for value in values]
    return Collection([f"{name}/train", f"{name}/test"], classes, arrays, lambda: shapes, decode)


def _download(name: str, part: str) -> Any:
    from torchvision import datasets

    usable = {}
    for known in datasets.__all__:
        if isinstance(cls := getattr(datasets, known), type):
            takes = inspect.signature(cls).parameters
            if "download" in takes and takes.keys() & {"train", "split"}:
                usable[known] = {"train": part == "train"} if "train" in takes else {"split": part}
    if name not in usable:
        raise ConfigurationError(
            f"data.torchvision: {name!r} is not a data set that torchvision downloads with a "
            f"training and a test part. {suggest(name, usable)}"
        )
    try:
        return getattr(datasets, name)(str(layout.DOWNLOADS), download=True, **usable[name])
    except (RuntimeError, OSError, ValueError) as error:
        raise DataError(
            f"torchvision could not get {name}: {' '.join(str(error).split())}. "
            "With no network, set data.source to a folder that holds the data."
        ) from None
