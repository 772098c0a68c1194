"""Folders of .npy files with one JSON description, which carries the format's version."""

import json
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt

from treadle_tasks.errors import DataError

Array = npt.NDArray[Any]
Json = dict[str, Any]

FORMAT = 1


class Role(IntEnum):
    """A sample's split. In prepared data, TRAIN means that the source leaves it open."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    LEFT_OUT = 3


def write_json(path: Path, value: object, *, indent: int | None = 2) -> None:
    """Write standard JSON, the same bytes for the same value."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    """Read a file that a stage wrote."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise _damaged(path, error) from None


class ArrayWriter:
    """Fills an .npy file in pieces. Unlike a memory map, it reports a full disk as an error."""

    def __init__(self, path: Path, dtype: npt.DTypeLike, shape: tuple[int, ...]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._dtype = np.dtype(dtype)
        self._file = path.open("wb")
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(self._file, header)

    def append(self, rows: Array) -> None:
        """Write the next rows."""
        self._file.write(np.ascontiguousarray(rows, self._dtype).data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


def write_array(path: Path, array: Array) -> None:
    """Write a whole array."""
    with ArrayWriter(path, array.dtype, array.shape) as writer:
        writer.append(array)


class _ArrayFolder:
    _DESCRIPTION: ClassVar[str]

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder).resolve()
        self._description: Json = read_json(self.folder / self._DESCRIPTION)
        self._arrays: dict[str, Array] = {}
        if self._description["format"] > FORMAT:
            raise DataError(f"{folder} was written by a later Treadle. Upgrade to read it.")

    @classmethod
    def write(cls, folder: Path, description: Json, **arrays: Array) -> Self:
        """Add these arrays to the folder, and then its description."""
        for name, array in arrays.items():
            write_array(folder / f"{name}.npy", array)
        write_json(folder / cls._DESCRIPTION, {"format": FORMAT, **description})
        return cls(folder)

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            path = self.folder / f"{name}.npy"
            try:
                self._arrays[name] = np.asarray(np.load(path, mmap_mode="r"))
            except (FileNotFoundError, ValueError, EOFError) as error:
                raise _damaged(path, error) from None
        return self._arrays[name]

    def __reduce__(self) -> tuple[type[Self], tuple[Path]]:
        return type(self), (self.folder,)  # other ranks map the files themselves


class Prepared(_ArrayFolder):
    """Samples in the source's order.

    Every built-in recipe has the arrays `inputs`, `targets`, `role`, and `file` and `row`, which
    tell where each sample came from. Row 0 means that the file is the sample.
    """

    _DESCRIPTION = "manifest.json"

    @property
    def manifest(self) -> Json:
        """The recipe, task, classes and whatever else describes the arrays."""
        return self._description

    @cached_property
    def files(self) -> list[str]:
        """The source's files, relative to it."""
        return list(read_json(self.folder / "files.json"))

    @cached_property
    def options(self) -> Json:
        """The section `data` that it was prepared with."""
        return dict(read_json(self.folder / "options.json"))

    def __len__(self) -> int:
        return len(self["role"])

    def owners(self, rows: Array) -> Array:
        """For each of `items(rows)`, the sample that it belongs to."""
        return np.repeat(rows, self._sizes(rows)) if self._has_nodes else rows

    def items(self, rows: Array) -> Array:
        """These samples' places in `inputs` and `targets`, where a graph has one for each node."""
        if not self._has_nodes:
            return rows
        sizes = self._sizes(rows)
        shifts = self["offsets"][rows] - (np.cumsum(sizes) - sizes)
        places: Array = np.repeat(shifts, sizes) + np.arange(sizes.sum())
        return places

    @property
    def _has_nodes(self) -> bool:
        return bool(self.manifest["recipe"] == "graphs")

    def _sizes(self, rows: Array) -> Array:
        sizes: Array = self["offsets"][rows + 1] - self["offsets"][rows]
        return sizes

    def origin(self, sample: int) -> str:
        """The file and row that a sample came from."""
        name, row = self.files[self["file"][sample]], self["row"][sample]
        return f"{name}, row {row}" if row else name


class Splits(_ArrayFolder):
    """Which prepared samples are in which split, as ascending row numbers."""

    _DESCRIPTION = "summary.json"

    @property
    def summary(self) -> Json:
        """Sizes, class counts, columns, and the preprocessing that the training split gave."""
        return self._description

    @property
    def train(self) -> Array:
        """Rows to train on."""
        return self["train"]

    @property
    def validation(self) -> Array:
        """Rows that pick the best epoch."""
        return self["validation"]

    @property
    def test(self) -> Array:
        """Rows that only the stage `test` and the nightly gate see."""
        return self["test"]

    @property
    def identity(self) -> Array:
        """A 64-bit hash of each prepared sample's inputs, the same wherever it is stored."""
        return self["identity"]

    @property
    def group(self) -> Array:
        """A 64-bit hash of each sample's group key; its identity where there are no groups."""
        return self["group" if self.summary["split"]["group"] else "identity"]


def _damaged(path: Path, error: Exception) -> DataError:
    problem = "is missing" if isinstance(error, FileNotFoundError) else "is truncated or damaged"
    return DataError(f"{path} {problem}. `dvc repro` makes it again.")
