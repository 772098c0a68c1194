"""Image files in a folder per class, with or without train, val and test folders above them."""

import multiprocessing
import os
import unicodedata
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from treadle_tasks import lifetime
from treadle_tasks.data import Array, Role
from treadle_tasks.data.images import Shape
from treadle_tasks.errors import DataError, listing
from treadle_tasks.readers.images import decoding
from treadle_tasks.readers.images.collection import CHUNK, Collection
from treadle_tasks.readers.sources import Progress, Source, role_of_path, role_of_word

T = TypeVar("T")

_UNREADABLE = (".heic", ".heif", ".avif", ".jxl", ".dng", ".cr2", ".nef", ".arw")
_FILES_WORTH_PROCESSES = 4000


def collect(source: Source, *, labelled: bool) -> Collection:
    """All image files of a source."""
    if photos := [name for name in source.names if name.lower().endswith(_UNREADABLE)]:
        raise DataError(
            f"In {source.path}, these are in a format that Treadle does not read: "
            f"{listing(photos, 5)}. Convert them to JPEG, PNG or WebP."
        )
    names = source.select(decoding.ENDINGS, "images")
    paths = [source.root / name for name in names]
    arrays: dict[str, Array] = {
        "file": np.arange(len(names), dtype=np.int32),
        "row": np.zeros(len(names), np.int32),
        "role": np.zeros(len(names), np.int8),
    }
    classes: list[str] = []
    if labelled:
        classes, arrays["targets"], arrays["role"] = _labels(source, names)

    def shapes() -> set[Shape]:
        found, progress = set(), Progress("Checking images", len(paths))
        for chunk in _in_parallel(decoding.read_shapes, paths):
            found.update(chunk)
            progress.advance(len(chunk))
        return found

    def decode(shape: Shape) -> Iterator[tuple[Array, Array]]:
        return _in_parallel(partial(decoding.decode_files, shape=shape), paths)

    return Collection(names, classes, arrays, shapes, decode)


def _labels(source: Source, names: list[str]) -> tuple[list[str], Array, Array]:
    tops = sorted({name.split("/")[0] for name in names if "/" in name})
    is_flat = all(name.count("/") < 2 for name in names)
    top_roles = {top: role_of_path(top) for top in tops}
    if is_flat or None in top_roles.values() or len(set(top_roles.values())) < 2:
        top_roles = {top: role_of_word(top) for top in tops}  # train_station is then a class
    has_splits = Role.TRAIN in top_roles.values()
    others = [top for top, role in top_roles.items() if role is None]
    if others and is_flat:
        has_splits = False  # bus, car, train
    if has_splits and others:
        raise DataError(
            f"{source.path} has a train folder, so {listing(others)} should be inside it, "
            "or be named val or test."
        )
    depth = int(has_splits)
    spelling: dict[str, str] = {}
    keys, roles = [], []
    for name in names:
        parts = name.split("/")
        if len(parts) < depth + 2:
            raise DataError(
                f"{source.root / name} is in no class's folder. Move it into one, "
                f"as in {'train/' * depth}cats/{parts[-1]}, or out of the source."
            )
        label = unicodedata.normalize("NFC", parts[depth])
        # train/Cats and test/cats are one class, but A and a side by side are two.
        keys.append(label)
        roles.append(top_roles[parts[0]] if has_splits else Role.TRAIN)
        if roles[-1] == Role.TRAIN:
            spelling[label] = label
    classes = sorted(spelling)
    spelling = {label.casefold(): label for label in classes} | spelling
    index = {label: position for position, label in enumerate(classes)}
    targets = []
    for name, key in zip(names, keys, strict=True):
        known = key if key in index else spelling.get(key.casefold())
        if known is None:
            raise DataError(
                f"{source.root / name} is of the class {key!r}, which has no training images. "
                "Add some, or remove the class."
            )
        targets.append(index[known])
    _check_no_empty_class(source, classes, depth)
    return classes, np.array(targets, np.int64), np.array(roles, np.int8)


def _check_no_empty_class(source: Source, classes: list[str], depth: int) -> None:
    known = {label.casefold() for label in classes}
    for folder in sorted(source.folders):
        parts = unicodedata.normalize("NFC", folder).split("/")
        if len(parts) == depth + 1 and parts[depth].casefold() not in known:
            raise DataError(
                f"The class {source.root / folder} has no images. Add some, or remove the folder."
            )


def _in_parallel(work: Callable[[list[Path]], T], paths: list[Path]) -> Iterator[T]:
    """`work` on chunks of the files, in order."""
    workers = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4
    size = min(CHUNK, -(-len(paths) // (4 * workers)))
    pool: Executor = ThreadPoolExecutor(workers)
    if len(paths) >= _FILES_WORTH_PROCESSES:  # small images spend their time under the GIL
        context = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(workers, context, lifetime.end_with_parent)
    try:
        yield from pool.map(work, (paths[at : at + size] for at in range(0, len(paths), size)))
    finally:
        pool.shutdown(cancel_futures=True)
