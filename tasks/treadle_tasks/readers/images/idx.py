"""MNIST's idx format, plain or gzipped, with class names from an optional classes.txt."""

import gzip
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from treadle_tasks.data import Array
from treadle_tasks.data.images import Shape, fit_images
from treadle_tasks.errors import DataError
from treadle_tasks.readers.images.collection import CHUNK, Collection, pixel_identity
from treadle_tasks.readers.sources import Source, count_rows, roles_of_files

_IMAGES = re.compile(r"images([-.])idx[34]-ubyte(\.gz)?$", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


def holds_images(name: str) -> bool:
    """Whether a file's name is that of idx images."""
    return bool(_IMAGES.search(name))


def collect(source: Source, *, labelled: bool) -> Collection:
    """All idx images of a source. An archive beside its unpacked file counts once."""
    present = set(source.names)
    names = [
        name
        for name in source.names
        if holds_images(name) and not (name.endswith(".gz") and name[:-3] in present)
    ]
    parts = [_read(source.root / name, dimensions=(3, 4)) for name in names]
    parts = [part if part.ndim == 4 else part[..., None] for part in parts]
    arrays = count_rows(map(len, parts))
    arrays["role"] = roles_of_files([Path(name).name for name in names])[arrays["file"]]
    classes: list[str] = []
    if labelled:
        labels = [_labels(source.root / n, len(p)) for n, p in zip(names, parts, strict=True)]
        values, arrays["targets"] = np.unique(np.concatenate(labels), return_inverse=True)
        classes = _class_names(source.root / "classes.txt", values.tolist())

    def decode(shape: Shape) -> Iterator[tuple[Array, Array]]:
        for part in parts:
            for start in range(0, len(part), CHUNK):
                chunk = part[start : start + CHUNK]
                yield fit_images(chunk, shape), np.fromiter(map(pixel_identity, chunk), np.uint64)

    return Collection(names, classes, arrays, lambda: {part.shape[1:] for part in parts}, decode)


def _labels(images: Path, count: int) -> Array:
    plain = images.with_name(_IMAGES.sub(r"labels\1idx1-ubyte", images.name))
    path = plain if plain.exists() else plain.with_name(f"{plain.name}.gz")
    if not path.exists():
        raise DataError(f"{images} has no labels. Put {plain.name} or {path.name} beside it.")
    labels = _read(path, dimensions=(1,))
    if len(labels) != count:
        raise DataError(f"{path} has {len(labels):,} labels for {count:,} images in {images.name}.")
    return labels


def _class_names(path: Path, values: list[int]) -> list[str]:
    if not path.exists():
        return [str(value) for value in values]
    lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    names = [line.strip() for line in lines if line.strip()]
    if max(values) >= len(names):
        raise DataError(f"{path} names {len(names)} classes, but a label is {max(values)}.")
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise DataError(f"{path} has {twice!r} twice. Give each class a name of its own.")
    return [names[value] for value in values]


def _read(path: Path, dimensions: tuple[int, ...]) -> Array:
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is truncated or damaged ({error}). Fetch it again.") from None
    if len(data) < 4 or data[:3] != _UNSIGNED_BYTES or data[3] not in dimensions:
        raise DataError(f"{path} is not an idx file of unsigned bytes. Fetch it again.")
    start = 4 + 4 * data[3]
    shape = [int.from_bytes(data[at : at + 4]) for at in range(4, start, 4)]
    if len(data) != start + math.prod(shape):
        raise DataError(
            f"{path} is truncated or damaged: it holds {len(data):,} bytes, and its header "
            f"promises {start + math.prod(shape):,}. Fetch it again."
        )
    if 0 in shape or shape[3:] not in ([], [1], [3]):
        raise DataError(f"{path} has the shape {shape}, which is not that of images or labels.")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
