"""Images: a folder per class, idx files, or a torchvision data set."""

from pathlib import Path

import numpy as np

from treadle_tasks.data import Array, ArrayWriter, Json, Prepared
from treadle_tasks.data.images import Shape
from treadle_tasks.errors import DataError
from treadle_tasks.params import Data
from treadle_tasks.readers.images import downloads, folders, idx
from treadle_tasks.readers.images.collection import Collection
from treadle_tasks.readers.sources import Progress, Source, finish

_DEFAULT_SIDE = 64


def prepare(source: Path | None, options: Data, folder: Path) -> Prepared:
    """Decode labelled images once, all to one size."""
    assert source is not None
    collection = (
        downloads.collect(options.torchvision)
        if options.torchvision
        else _collect(source, labelled=True)
    )
    if len(collection.classes) < 2:
        raise DataError(
            f"{source} has the one class {collection.classes[0]!r}. At least two are needed."
        )
    shape = _common_shape(collection.shapes(), options)
    prepared = _write(collection, shape, folder)
    print(
        f"Prepared {len(prepared):,} images of {len(collection.classes)} classes, "
        f"{shape[1]} × {shape[0]} pixels, {'grey' if shape[2] == 1 else 'in colour'}."
    )
    return prepared


def prepare_inputs(source: Path, options: Data, preprocessing: Json, folder: Path) -> Prepared:
    """Decode images to a model's size."""
    return _write(_collect(source, labelled=False), tuple(preprocessing["shape"]), folder)


def _collect(path: Path, *, labelled: bool) -> Collection:
    source = Source(path)
    reader = idx if any(map(idx.holds_images, source.names)) else folders
    collection: Collection = reader.collect(source, labelled=labelled)
    return collection


def _common_shape(shapes: set[Shape], options: Data) -> Shape:
    channels = max(shape[2] for shape in shapes)
    if options.image_size != "auto":
        return options.image_size, options.image_size, channels
    height, width = (min(max(shape[axis] for shape in shapes), _DEFAULT_SIDE) for axis in (0, 1))
    return height, width, channels


def _write(collection: Collection, shape: Shape, folder: Path) -> Prepared:
    count = len(collection.arrays["role"])
    progress = Progress("Decoding images", count)
    identities: list[Array] = []
    with ArrayWriter(folder / "inputs.npy", np.uint8, (count, *shape)) as inputs:
        for pixels, identity in collection.decode(shape):
            inputs.append(pixels)
            identities.append(identity)
            progress.advance(len(pixels))
    manifest = {"recipe": "images", "task": "classification", "classes": collection.classes}
    identity = np.concatenate(identities)
    return finish(folder, manifest, collection.files, identity=identity, **collection.arrays)
