"""Noticing a DataModule that fits something to new input, such as a scaler in `setup`.

What a sample becomes must not depend on the samples beside it. So two small parts of the input,
one inside the other, must give the same samples.
"""

import contextlib
import io
import tempfile
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle import storage
from treadle.containers import map_tensors
from treadle_tasks.data import Array
from treadle_tasks.errors import DataError
from treadle_tasks.readers.sources import Source
from treadle_tasks.recipes import sample_ids

_LINE_BY_LINE = (".csv", ".tsv", ".txt", ".jsonl")
_MOST_LINES = 512
_MOST_FILES = 16


def check(source: Path, samples_of: Callable[[Path], Array]) -> None:
    """Stop if the samples follow the rest of the input. `samples_of` hashes those of a source."""
    listed, found = Source(source), []
    # Any failure only means that this input cannot be cut so simply.
    with (
        contextlib.suppress(Exception),
        contextlib.redirect_stdout(io.StringIO()),
        tempfile.TemporaryDirectory(prefix="treadle-") as scratch,
    ):
        for divisor in (2, 1):
            _cut(listed, Path(scratch, str(divisor)), divisor)
            found.append(samples_of(Path(scratch, str(divisor))))
    few, more = found if len(found) == 2 else (sample_ids.NONE, sample_ids.NONE)
    if 1 < len(few) < len(more) and np.isin(few, more).mean() < 0.5:
        raise DataError(
            "The DataModule turns a row into another sample when other rows come with it, so it "
            "fits something, such as a scaler or a vocabulary, to the new input. Fit that in "
            "prepare_data, write it into data_dir, list it in data.learnt and train again. If each "
            "input is meant to be scaled by itself, give `treadle predict --refit`."
        )


def hashes(batches: Iterable[Any]) -> Array:
    """A hash of each sample that leaves out rounding and padding, which follow the batch."""

    def roughly(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor.bfloat16()
        if tensor.ndim == 2:
            return torch.tensor([hash(frozenset(row)) % 2**50 for row in tensor.tolist()])
        return tensor

    columns = (sample_ids.column_hashes(map_tensors(batch, roughly)) for batch in batches)
    return np.concatenate([sample_ids.identities(one, None) for one in columns])


def _cut(source: Source, folder: Path, divisor: int) -> None:
    """The largest table's first lines and any files of other kinds, or else the first files."""
    sizes = {name: (source.root / name).stat().st_size for name in source.names[: _MOST_FILES + 1]}
    largest = max(sizes, key=sizes.__getitem__)
    names = source.names[: min(len(sizes), _MOST_FILES) // divisor]
    if largest.lower().endswith(_LINE_BY_LINE):
        with (source.root / largest).open("rb") as file:
            lines = list(islice(file, _MOST_LINES))
        storage.write_bytes(folder / largest, b"".join(lines[: len(lines) // divisor + 1]))
        names = [name for name in sizes if Path(name).suffix != Path(largest).suffix]
    elif len(sizes) == 1:
        raise DataError("One file of an unknown format has no parts.")
    for name in names:
        storage.copy(source.root / name, folder / name)
