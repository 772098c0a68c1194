"""Taking new input through a user's `prepare_data`, without fitting anything to it afresh."""

import shlex
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from treadle import storage
from treadle_tasks.data import Array, made_files
from treadle_tasks.data.made_files import TrainingFiles
from treadle_tasks.errors import DataError, listing
from treadle_tasks.readers.custom import fill
from treadle_tasks.scoring import TrainedModel

Columns = dict[str, Array]
Use = Callable[[Path], Columns]

# Files that gain or lose less than half a byte for each of so many samples do not hold them.
_TELLING_SAMPLES = 32


class UnclearFilesError(DataError):
    """It cannot be told whether files are learnt from the training data or converted input."""


def apply(
    model: TrainedModel,
    source: Path | None,
    use: Use,
    rows_in_training: int,
    learnt: Iterable[str] = (),
    converted: Iterable[str] = (),
) -> Columns:
    """What `use` gives for a `data_dir` with this source and the files that the model learnt.

    `rows_in_training` is how many rows it would give for the training data. The patterns add to
    those of params.yaml.
    """
    options = model.card.params["data"]
    learnt, converted = [*options.get("learnt", ()), *learnt], [*converted]
    converted += options.get("converted", ())
    training = model.training_files
    given = {name: training.path(name) for pattern in learnt for name in training.names(pattern)}
    with tempfile.TemporaryDirectory(prefix="treadle-") as scratch:
        files = Path(scratch, "files")
        _refuse_outside(model.seal.outside if model.seal else [], converted)
        _, changed, outside = fill(files, source, options, given)
        _refuse_outside(outside, converted)
        derived = sorted({*made_files.matching(changed, converted)} - {*given})
        others = {*changed, *training.made}
        now = made_files.hashes(
            files, others - {*made_files.matching(others, converted)} | {*given}
        )
        differing = sorted(name for name in now if now[name] != training.hash(name))
        refitted = [name for name in differing if name in given]
        if refitted and derived:
            raise UnclearFilesError(
                f"prepare_data fitted {listing(refitted, 5)} to the new input, and may have used "
                f"that for {listing(derived, 5)}. Let it skip the fitting where the file is in "
                "data_dir already, and train again."
            )
        _restore(training, refitted, files)
        if not (unclear := [name for name in differing if name not in given]):
            return use(files)
        with suppress(Exception):  # The user's code may well fail on the wrong files.
            found = None if derived else _try_both(training, unclear, files, use, rows_in_training)
            if found is not None:
                return found
    example = shlex.quote(unclear[0])
    raise UnclearFilesError(
        f"prepare_data writes {listing(unclear, 5)}, and Treadle cannot tell whether that is "
        "learnt from the training data, as a scaler is, or only the input in another form. Say "
        f"which, for each file: `treadle predict --learnt {example}` or `--converted {example}`, "
        "and for later models data.learnt or data.converted in params.yaml."
    )


def _refuse_outside(paths: list[str], converted: list[str]) -> None:
    if unclear := sorted({*paths} - {*made_files.matching(paths, converted)}):
        raise UnclearFilesError(
            f"prepare_data writes {listing(unclear, 5)} outside data_dir, where it would be made "
            "anew from new input. If it is learnt from the training data, write it into data_dir, "
            "list it in data.learnt and train again. If not, list it in data.converted, or give "
            f"`treadle predict --converted {shlex.quote(unclear[0])}`."
        )


def _try_both(
    training: TrainingFiles, names: list[str], files: Path, use: Use, rows: int
) -> Columns | None:
    """The result with the files of training, if they make no difference or are plainly learnt."""
    afresh, sizes = use(files), _sizes(files, names)
    others = {entry.name for entry in storage.walk(files)} - {*names}
    _restore(training, names, files)
    kept, kept_sizes = use(files), _sizes(files, names)
    if _are_equal(afresh, kept):
        return kept
    gap = abs(_rows(kept) - rows)
    if sizes.keys() != kept_sizes.keys() or _rows(kept) != _rows(afresh):
        return None
    growth = sum(abs(size - kept_sizes[name]) for name, size in sizes.items())
    if not (rows and training.is_listed) or gap < _TELLING_SAMPLES or growth >= gap / 2:
        return None
    # If the input is not even needed, the files hold samples after all.
    for name in others:
        (files / name).unlink()
    with suppress(Exception):
        if _are_equal(kept, use(files)):
            return None
    print(f"Using {listing(names, 5)} as learnt in training.")
    return kept


def _restore(training: TrainingFiles, names: list[str], files: Path) -> None:
    for name in names:
        (files / name).unlink(missing_ok=True)
        if training.hash(name):
            made_files.place(training.path(name), files / name)


def _sizes(files: Path, names: list[str]) -> dict[str, int]:
    return {name: (files / name).stat().st_size for name in names if (files / name).exists()}


def _rows(columns: Columns) -> int:
    return len(columns.get("id", next(iter(columns.values()))))


def _are_equal(one: Columns, other: Columns) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(one[k], other[k]) for k in one)
